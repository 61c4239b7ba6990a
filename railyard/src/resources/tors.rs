//! Which ToR each PF is connected to, as the IPAM would find for the cluster's networks.
//!
//! The agent keeps what it last found, so that neither a mistake in a NAD nor a lost address takes a rail off the node.

use std::path::{Path, PathBuf};

use addresses::config::{Addressing, RangeSource};
use addresses::node::Labels;
use addresses::plan::{ObservedNode, ObservedPf, Pool};
use anyhow::Result;
use ipnetwork::IpNetwork;
use model::Route;
use sandbox::record::{self, Record};
use serde::{Deserialize, Serialize};

use super::config::Name;
use crate::cluster::nad::networks::{self, NadNetworks, Network};
use crate::host::inventory::{HeardSwitches, Inventory};
use crate::host::placement::{BySwitch, Placement, Placements, RoutedSubnet};

/// The start of the Node's labels that name its ToRs.
pub const LABEL_PREFIX: &str = "tor.railyard.cni/";

/// The label that says which ToR a node's rail is cabled to.
pub fn label(rail: &str, tor: &str) -> Option<(String, String)> {
    Some((
        format!("{LABEL_PREFIX}{}", Name::nearest_to(rail)?.0),
        Name::nearest_to(tor)?.0,
    ))
}

#[derive(Serialize, Deserialize)]
struct LastFound {
    pfs: Placements,
}

impl Record for LastFound {
    const VERSION: u32 = 1;
    const IS_DURABLE: bool = true;
}

fn file(data_dir: &Path) -> PathBuf {
    data_dir.join("resources/tors.json")
}

/// What the agent last found; nothing if the file cannot be read.
pub fn last_found(data_dir: &Path) -> Placements {
    record::read_if_whole(&file(data_dir)).map_or_else(Placements::new, |LastFound { pfs }| pfs)
}

/// Writes nothing if the file already holds the same.
pub fn keep(data_dir: &Path, tors: &Placements) -> Result<()> {
    let [found, earlier] = [tors.clone(), last_found(data_dir)].map(|pfs| LastFound { pfs });
    if record::encode(&found)? == record::encode(&earlier)? {
        return Ok(());
    }
    record::write(&file(data_dir), &found)
}

/// The oldest network that knows a PF decides, so that no one can rename a node's resources by adding a NAD.
pub fn find(
    inventory: &Inventory,
    node: &str,
    labels: &Labels,
    switches: &HeardSwitches,
    nads: &[NadNetworks],
    earlier: &Placements,
) -> Placements {
    let mut networks: Vec<&Network> = nads.iter().flat_map(|nad| &nad.networks).collect();
    networks.sort_by_key(|&network| {
        let has_tors = matches!(network.addressing.source, RangeSource::Tors(_));
        (!has_tors, &network.created, &network.definition)
    });
    let networks = networks::distinct(networks);
    let is_unread = |name: &str| {
        nads.iter()
            .any(|nad| nad.definition == name && nad.is_unread())
    };
    let mut tors = Placements::new();
    for pf in inventory.pfs.values() {
        let host_with = |addresses: &[IpNetwork]| ObservedNode {
            node: node.into(),
            pf: Some(ObservedPf {
                addresses: addresses.to_vec(),
                switches: switches.get(&pf.address).cloned().unwrap_or_default(),
                vf_index: Some(0),
                names: pf.last_known.names.clone(),
            }),
            labels: labels.clone(),
            ..ObservedNode::default()
        };
        let locate = |addresses: &[IpNetwork]| {
            let host = host_with(addresses);
            networks
                .iter()
                .find_map(|network| in_network(network, &host))
        };
        let awaits_switch = |nad: &str| {
            let mut own = networks.iter().filter(|network| network.definition == nad);
            own.any(|network| network.addressing.awaits_switch(&host_with(&pf.addresses)))
        };
        let placement = match earlier.get(&pf.address) {
            Some(old) if is_unread(&old.nad) => Some(old.clone()),
            Some(old) if !old.is_lost_among(&pf.addresses) && awaits_switch(&old.nad) => {
                Some(Placement {
                    by_switch: BySwitch::Awaited,
                    ..old.clone()
                })
            }
            Some(old) if old.is_lost_among(&pf.addresses) => {
                with_required_addresses(locate, &pf.addresses)
                    .or_else(|| with_required_addresses(locate, &old.required_addresses))
            }
            _ => with_required_addresses(locate, &pf.addresses),
        };
        if let Some(placement) = placement {
            tors.insert(pf.address, placement);
        }
    }
    tors
}

/// The placement of a PF with these addresses, and the fewest of them that lead to the same ToR.
fn with_required_addresses(
    locate: impl Fn(&[IpNetwork]) -> Option<Placement>,
    addresses: &[IpNetwork],
) -> Option<Placement> {
    let mut placement = locate(addresses)?;
    let (ipv4, ipv6) = addresses.iter().partition(|address| address.is_ipv4());
    placement.required_addresses = [Vec::new(), ipv4, ipv6]
        .into_iter()
        .find(|fewer| locate(fewer).is_some_and(|found| found.tor == placement.tor))
        .unwrap_or(addresses.to_vec());
    Some(placement)
}

fn in_network(network: &Network, host: &ObservedNode) -> Option<Placement> {
    let addressing = &network.addressing;
    let pools = addressing.pools(host).ok()?;
    let tor = match addressing.source {
        RangeSource::PfSubnets(_) if network.master.is_none() => None,
        // A ToR that matches by the node alone belongs to that network's rail, whichever PF that is.
        _ => Some(
            pools
                .iter()
                .filter_map(|pool| addressing.tor_of(pool))
                .find(|tor| tor.depends_on_pf())?,
        ),
    };
    Some(Placement {
        nad: network.definition.clone(),
        tor: tor.map(|tor| tor.name.clone()),
        rail: tor.and_then(|tor| tor.rail.clone()),
        required_addresses: Vec::new(),
        by_switch: match tor {
            Some(tor) if !tor.switches.is_empty() => BySwitch::Heard,
            _ => BySwitch::No,
        },
        routed_subnets: pools
            .iter()
            .filter_map(|pool| routed_subnet(addressing, pool, host))
            .collect(),
        has_vlan: network.has_vlan,
    })
}

fn routed_subnet(
    addressing: &Addressing,
    pool: &Pool,
    host: &ObservedNode,
) -> Option<RoutedSubnet> {
    // Two fabrics that are not connected may both have a rail0, so its lowest subnet is part of its name.
    let along_rail = || {
        let route = addressing
            .routes_along_rail(pool)
            .into_iter()
            .min_by_key(|route| route.dst)?;
        Some((
            format!("{} {}", addressing.tor_of(pool)?.rail.as_ref()?, route.dst),
            route.gw?,
        ))
    };
    // One route may cover all rails, though they are not connected. PFs of one name are on one rail.
    let by_route = || {
        let is_wider = |route: &&Route| {
            (1..pool.subnet.prefix()).contains(&route.dst.prefix())
                && route.dst.contains(pool.subnet.ip())
        };
        let route = pool
            .routes
            .iter()
            .filter(is_wider)
            .max_by_key(|route| route.dst.prefix())?;
        Some((
            format!("{} {}", host.pf.as_ref()?.names.first()?, route.dst),
            route.gw.or(pool.gateway)?,
        ))
    };
    let (network, gateway) = along_rail().or_else(by_route)?;
    Some(RoutedSubnet {
        subnet: pool.subnet,
        gateway,
        network,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_is_what_is_written() {
        let text = include_str!("tors-1.json");
        let found: LastFound = serde_json::from_str(text).unwrap();
        assert_eq!(
            found.pfs[&"0000:3b:00.0".parse().unwrap()].tor.as_deref(),
            Some("tor-a")
        );
        assert_eq!(record::encode(&found).unwrap(), text.trim().as_bytes());
    }
}
