//! The numbers by which one namespace knows others (`ip netns list-id`).
//!
//! The kernel withdraws a number at the moment that its namespace dies, whatever had kept the namespace alive.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use netlink_packet_route::RouteNetlinkMessage::{GetNsId, NewNsId};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::channel::none_on_errno;
use crate::socket::decode;
use crate::{Namespace, Netlink};

const UNASSIGNED: i32 = -1;

/// The number by which one namespace knows another. The kernel may reuse the number once the other is dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PeerId(pub i32);

impl Netlink {
    /// The number of `peer`, if it has one here.
    pub fn peer_id(&self, peer: &Namespace) -> Result<Option<PeerId>> {
        let reply: NsidMessage = decode(&self.channel.get(GetNsId(message([descriptor(peer)])))?)?;
        Ok(reply
            .attributes
            .iter()
            .find_map(|attribute| match attribute {
                NsidAttribute::Id(id) if *id != UNASSIGNED => Some(PeerId(*id)),
                _ => None,
            }))
    }

    /// The number of `peer`. A peer without a number gets `wanted` if that is free, else the lowest free number.
    pub fn assign_peer_id(&self, peer: &Namespace, wanted: PeerId) -> Result<PeerId> {
        for id in [wanted.0, UNASSIGNED] {
            if let Some(id) = self.peer_id(peer)? {
                return Ok(id);
            }
            let request = NewNsId(message([descriptor(peer), NsidAttribute::Id(id)]));
            none_on_errno(Errno::EEXIST, self.change(request, 0))?;
        }
        self.peer_id(peer)?
            .context("the kernel gave the namespace no ID")
    }

    /// Whether a live namespace has this number.
    pub fn has_peer(&self, id: PeerId) -> Result<bool> {
        let reply = self
            .channel
            .get(GetNsId(message([NsidAttribute::Id(id.0)])));
        Ok(none_on_errno(Errno::ENOENT, reply)?.is_some())
    }
}

fn descriptor(namespace: &Namespace) -> NsidAttribute {
    NsidAttribute::Fd(namespace.as_fd().as_raw_fd().cast_unsigned())
}

fn message(attributes: impl Into<Vec<NsidAttribute>>) -> NsidMessage {
    let mut message = NsidMessage::default();
    message.attributes = attributes.into();
    message
}
