//! Which ToR each PF hangs from, as the IPAM would find for the cluster's networks.

use std::collections::BTreeMap;

use addresses::config::{Source, Tor};
use addresses::node::Labels;
use addresses::plan::Host;
use topology::PciAddress;

use super::survey::{Pf, Survey};
use crate::ip::networks::Network;

/// The name of each PF's ToR.
pub type Tors = BTreeMap<PciAddress, String>;

/// The oldest network that knows a PF decides, so that no one can rename a node's resources by adding a NAD.
pub fn of(survey: &Survey, node: &str, labels: &Labels, mut networks: Vec<Network>) -> Tors {
    networks.sort_by(|one, other| (&one.created, &one.definition).cmp(&(&other.created, &other.definition)));
    let tor_of = |pf: &Pf| {
        let host = Host { node: node.into(), pf: Some(pf.wiring.clone()), labels: labels.clone(), ..Host::default() };
        networks.iter().find_map(|network| in_network(network, &host))
    };
    survey.pfs.values().filter_map(|pf| Some((pf.address, tor_of(pf)?))).collect()
}

fn in_network(Network { addressing, .. }: &Network, host: &Host) -> Option<String> {
    let Source::Tors(tors) = &addressing.source else { return None };
    // One that matches by the node alone is the ToR of that network's rail, whichever PF that is.
    let tells_pfs_apart = |tor: &Tor| !tor.pf_addresses.is_empty() || !tor.pfs.is_empty();
    let mut chosen = addressing.pools(host).ok()?.into_iter().filter_map(|pool| pool.tor);
    chosen.find(|name| tors.iter().any(|tor| tor.name == *name && tells_pfs_apart(tor)))
}
