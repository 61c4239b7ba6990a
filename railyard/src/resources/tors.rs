//! Which ToR each PF hangs from, as the IPAM would find for the cluster's networks.
//!
//! The agent keeps what it last found, so that neither a slip in a NAD nor a lost address takes a rail off the node.

use std::path::{Path, PathBuf};

use addresses::config::{RangeSource, Tor};
use addresses::node::Labels;
use addresses::plan::{ObservedNode, ObservedPf};
use anyhow::Result;
use ipnetwork::IpNetwork;
use sandbox::record::{self, Found, Record};
use serde::{Deserialize, Serialize};

use crate::cluster::nad::networks::{self, NadNetworks, Network};
use crate::host::inventory::{Inventory, Pf};
use crate::host::placement::{Placement, Tors};

#[derive(Serialize, Deserialize)]
struct LastFound {
    pfs: Tors,
}

impl Record for LastFound {
    const VERSION: u32 = 1;
    const IS_DURABLE: bool = true;
}

fn file(data_dir: &Path) -> PathBuf {
    data_dir.join("resources/tors.json")
}

/// What the agent last found; nothing if that cannot be read.
pub fn last_found(data_dir: &Path) -> Tors {
    match record::read(&file(data_dir)) {
        Ok(Found::Whole(LastFound { pfs })) => pfs,
        _ => Tors::new(),
    }
}

pub fn keep(data_dir: &Path, tors: &Tors) -> Result<()> {
    record::write(&file(data_dir), &LastFound { pfs: tors.clone() })
}

/// The oldest network that knows a PF decides, so that no one can rename a node's resources by adding a NAD.
pub fn find(
    inventory: &Inventory,
    node: &str,
    labels: &Labels,
    nads: &[NadNetworks],
    earlier: &Tors,
) -> Tors {
    let mut networks: Vec<&Network> = nads.iter().flat_map(|nad| &nad.networks).collect();
    networks.sort_by_key(|&it| {
        (
            !matches!(it.addressing.source, RangeSource::Tors(_)),
            &it.created,
            &it.definition,
        )
    });
    let networks = networks::distinct(networks);
    let is_unread = |name: &str| {
        nads.iter()
            .any(|nad| nad.definition == name && nad.is_unread())
    };
    let place = |pf: &Pf| {
        let with = |addresses: &[IpNetwork]| {
            let last_known = ObservedPf {
                addresses: addresses.to_vec(),
                vf_index: Some(0),
                names: pf.last_known.names.clone(),
            };
            let host = ObservedNode {
                node: node.into(),
                pf: Some(last_known),
                labels: labels.clone(),
                ..ObservedNode::default()
            };
            networks
                .iter()
                .find_map(|network| in_network(network, &host))
        };
        let earlier = earlier.get(&pf.address);
        let by = |addresses: &[IpNetwork]| {
            let family = |is_ipv4| {
                Vec::from_iter(
                    addresses
                        .iter()
                        .copied()
                        .filter(|own| own.is_ipv4() == is_ipv4),
                )
            };
            let (placement, fewest) = (with(addresses)?, [Vec::new(), family(true), family(false)]);
            let needs = fewest
                .into_iter()
                .find(|some| with(some).is_some_and(|it| it.tor == placement.tor));
            Some(Placement {
                needs: needs.unwrap_or(addresses.to_vec()),
                ..placement
            })
        };
        let kept = earlier
            .filter(|placement| is_unread(&placement.nad))
            .cloned();
        kept.or_else(|| by(&pf.addresses))
            .or_else(|| by(&earlier.filter(|it| it.is_lost_among(&pf.addresses))?.needs))
    };
    inventory
        .pfs
        .values()
        .filter_map(|pf| Some((pf.address, place(pf)?)))
        .collect()
}

fn in_network(
    Network {
        definition,
        addressing,
        master,
        ..
    }: &Network,
    host: &ObservedNode,
) -> Option<Placement> {
    // One that matches by the node alone is the ToR of that network's rail, whichever PF that is.
    let tells_pfs_apart = |tor: &&Tor| !tor.pf_addresses.is_empty() || !tor.pfs.is_empty();
    let pools = addressing.pools(host).ok()?;
    let (tor, rail) = match addressing.source {
        RangeSource::PfSubnets(_) if master.is_none() => (None, None),
        _ => {
            let tor = pools
                .iter()
                .filter_map(|pool| addressing.tor_of(pool))
                .find(tells_pfs_apart)?;
            (Some(tor.name.clone()), tor.rail.clone())
        }
    };
    Some(Placement {
        nad: definition.clone(),
        tor,
        rail,
        needs: Vec::new(),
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
