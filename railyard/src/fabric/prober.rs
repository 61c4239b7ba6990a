//! Sending a port's probes, and finding its gateway.

use std::time::Duration;

use anyhow::Result;
use netlink::{FrameSocket, HardwareAddress, Link, Mac, NeighbourSocket, Probe};

use super::report::{Endpoint, Peer};

const GATEWAY_TIMEOUT: Duration = Duration::from_secs(1);
/// Probes take turns among this many source ports, and so among the paths between two leaves.
const SOURCE_PORTS: u64 = 7;
const FIRST_SOURCE_PORT: u16 = 61000;
/// Holds the largest IP packet, with its Ethernet header.
pub const MAX_FRAME: usize = (1 << 16) + 14;

/// A first ID that is far from those of the node's other probes, and that leaves room to count up.
pub fn first_id() -> u64 {
    fastrand::u64(..u64::MAX / 2)
}

/// None if the gateway does not answer. Blocks while it waits.
pub fn find_gateway(link: &Link, endpoint: &Endpoint) -> Result<Option<Mac>> {
    let (Some(gateway), Some(socket)) = (endpoint.gateway, NeighbourSocket::open(link)?) else {
        return Ok(None);
    };
    let answers = socket.ask(&[gateway], &[endpoint.address], GATEWAY_TIMEOUT)?;
    Ok(match answers.get(&gateway) {
        Some(HardwareAddress::Ethernet(mac)) => Some(*mac),
        _ => None,
    })
}

/// A port, as the sender of probes.
pub struct Prober<'a> {
    pub socket: &'a FrameSocket,
    pub endpoint: &'a Endpoint,
    pub mtu: u32,
    pub gateway: Option<Mac>,
}

impl Prober<'_> {
    /// Sends a small probe with `id`, and with the next ID the largest that both ends take.
    ///
    /// A probe that cannot be sent is lost like any other: a pod's packet would meet the same full queue or mute gateway.
    pub fn send_round(&self, peer: &Peer, id: u64) {
        let Some(next_hop) = peer.mac.or(self.gateway) else {
            return;
        };
        let full = u16::try_from(self.mtu.min(peer.mtu)).unwrap_or(u16::MAX);
        let source_port = FIRST_SOURCE_PORT + (id % SOURCE_PORTS) as u16;
        for (size, id) in [(Probe::SMALL, id), (full, id + 1)] {
            let probe = Probe {
                source: (self.endpoint.mac, self.endpoint.address),
                destination: (next_hop, peer.address),
                source_port,
                size,
                id,
                responder: 0,
            };
            _ = self.socket.send(&probe.to_frame());
        }
    }
}
