//! The routing socket of one namespace. The modules for links, addresses, routes and rules add their methods.

use anyhow::{Context, Result};
use netlink_packet_route::RouteNetlinkMessage;
use rtnetlink::packet_core::Parseable;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use crate::Namespace;
use crate::channel::Channel;

/// A connection to the links, addresses, routes and rules of one network namespace.
#[derive(Debug)]
pub struct Netlink {
    pub(crate) channel: Channel,
}

impl Netlink {
    /// Connects to the calling thread's namespace.
    pub fn open() -> Result<Self> {
        Ok(Self {
            channel: Channel::open(NETLINK_ROUTE).context("cannot open a netlink socket")?,
        })
    }

    /// Connects to another namespace, which then lives at least as long as the connection.
    pub fn open_in(namespace: &Namespace) -> Result<Self> {
        namespace.visit(Self::open)
    }

    pub(crate) fn change(&self, request: RouteNetlinkMessage, flags: u16) -> Result<()> {
        self.channel.request(request, flags).map(drop)
    }
}

pub(crate) fn decode<T: Parseable<[u8]>>(payload: &[u8]) -> Result<T> {
    T::parse(payload).context("cannot decode the kernel's reply")
}
