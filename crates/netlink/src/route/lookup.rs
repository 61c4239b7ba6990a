//! Asking the kernel which way a packet would take.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use netlink_packet_route::RouteNetlinkMessage::GetRoute;
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use nix::errno::Errno;

use super::{Route, message};
use crate::{Netlink, errno_of};

/// What the kernel answers for no route, and for one that is `unreachable`, `prohibit` or `blackhole`.
const REFUSALS: [Errno; 4] = [
    Errno::ENETUNREACH,
    Errno::EHOSTUNREACH,
    Errno::EACCES,
    Errno::EINVAL,
];

impl Netlink {
    /// The route of a sender that has this address and may be bound to a link; none if unroutable. Sends nothing.
    pub fn route_for(
        &self,
        source: IpAddr,
        link: Option<u32>,
        destination: IpAddr,
    ) -> Result<Option<Route>> {
        let mut query = RouteMessage::default();
        query.header.address_family = message::family_of(source);
        query.header.source_prefix_length = IpNetwork::from(source).prefix();
        query.header.destination_prefix_length = IpNetwork::from(destination).prefix();
        query.attributes = vec![
            RouteAttribute::Source(source.into()),
            RouteAttribute::Destination(destination.into()),
        ];
        query.attributes.extend(link.map(RouteAttribute::Oif));
        let mut routes = Vec::new();
        match self.channel.get(GetRoute(query)) {
            Err(error) if errno_of(&error).is_some_and(|errno| REFUSALS.contains(&errno)) => {}
            reply => message::decode(
                &reply.with_context(|| format!("cannot look {destination} up"))?,
                &mut routes,
            )?,
        }
        Ok(routes.pop())
    }
}
