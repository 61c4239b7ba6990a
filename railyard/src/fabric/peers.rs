//! Which ports probe each other.
//!
//! Each port is in two rings: one of its leaf's ports, and one of all ports of its network, in an order that looks random
//! and so crosses between leaves. A port probes its neighbours in both, and they probe it. So it has at most four peers
//! in a cluster of any size, and a node that comes or goes changes only its own neighbours' peers.

use std::collections::BTreeMap;

use super::report::{Assignment, NodePort};
use crate::report::group_by;

/// The peers of each node's ports. A node without any is missing.
pub fn assign<'a>(ports: &[NodePort<'a>]) -> BTreeMap<&'a str, Assignment> {
    let mut rings = Vec::new();
    for mut ring in group_by(ports, |port| port.network().zip(port.leaf())).into_values() {
        // By PF first, so that the two ports of a bond are no neighbours.
        ring.sort_by_key(|port| (&port.port.pf, port.node()));
        rings.push(ring);
    }
    for mut ring in group_by(ports, NodePort::network).into_values() {
        // In the same order on every rail, so that an agent's restart concerns only a few other nodes.
        ring.sort_by_cached_key(|port| (&port.port.pf, sandbox::digest(&[port.node()])));
        rings.push(ring);
    }
    let mut assignments = BTreeMap::<&str, Assignment>::new();
    for ring in rings {
        for (one, next) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            for (from, to) in [(one, next), (next, one)] {
                let Some(peer) = from.peer(to) else { continue };
                let of_node = &mut assignments.entry(from.node()).or_default().peers;
                let peers = of_node.entry(from.port.pf.clone()).or_default();
                if let Err(place) = peers.binary_search_by(|known| known.id.cmp(&peer.id)) {
                    peers.insert(place, peer);
                }
            }
        }
    }
    assignments
}
