//! Which ToR each PF is cabled to, according to the networks that the node serves.

use std::collections::HashMap;

use addresses::config::{Addressing, RangeSource, Reserve};
use addresses::plan::{ObservedNode, Pool};
use anyhow::{Error, Result};

use crate::check::addressing::{IpamConfig, entries_at};
use crate::check::capacity;
use crate::cluster::range_usage::TakenAddresses;
use crate::host::inventory::Nic;
use crate::report::finding::{Finding, Topic};

const FIX_TORS: &str =
    "give the PF its address in the ToR's subnet, or correct the network's ipam section";

/// For each PF with VFs: the ranges that each network gives the PF, and their usage.
pub async fn check(nics: &[Nic<'_>], ipams: &[IpamConfig]) -> Vec<Finding> {
    let mut taken_by_store = HashMap::new();
    for store in ipams.iter().map(|ipam| &ipam.settings.store) {
        if !taken_by_store.contains_key(store) {
            // A store that cannot be read is the credential's finding.
            let entries = entries_at(store).await.ok();
            let taken = entries.map(|entries| TakenAddresses::from_leases(&entries));
            taken_by_store.insert(store, taken);
        }
    }
    let mut findings = Vec::new();
    for nic in nics {
        let topic = Topic::new(nic.pf.name(), "tor");
        let earlier = findings.len();
        let mut misses = Vec::new();
        for ipam in ipams {
            let with_network = |finding: Finding| Finding {
                message: format!("{}: {}", ipam.network, finding.message),
                ..finding
            };
            match choose_pools(ipam, nic).await {
                Ok(PoolChoice::Pools(pools)) => findings.extend(pools.iter().map(|pool| {
                    with_network(match &taken_by_store[&ipam.settings.store] {
                        _ if is_too_small(ipam, pool, nic) => topic.fault(
                            capacity::too_small(pool, pool.usable.size(), nic.vfs.len() as u128),
                            capacity::REMEDY,
                        ),
                        Some(taken_addresses) => ipam.usage(&topic, pool, taken_addresses),
                        None => topic.ok(pool),
                    })
                })),
                Ok(PoolChoice::NoMatch(error)) => {
                    misses.push(with_network(topic.fault(error, FIX_TORS)))
                }
                Err(error) => findings.push(with_network(topic.fault(error, FIX_TORS))),
            }
        }
        // A network of one rail need not know the others.
        if findings.len() == earlier {
            findings.extend(misses);
        }
    }
    findings
}

/// The check of the cluster counts all nodes' VFs. With `vf_prefix`, each VF has a pool of its own.
fn is_too_small(ipam: &IpamConfig, pool: &Pool, nic: &Nic) -> bool {
    ipam.addressing.reserve == Reserve::Device
        && !matches!(ipam.addressing.source, RangeSource::PfSubnets(_))
        && pool.usable.size() < nic.vfs.len() as u128
}

enum PoolChoice {
    Pools(Vec<Pool>),
    NoMatch(Error),
}

async fn choose_pools(ipam: &IpamConfig, Nic { pf, vfs }: &Nic<'_>) -> Result<PoolChoice> {
    let Some(vf) = vfs.first() else {
        return Ok(PoolChoice::Pools(Vec::new()));
    };
    let host = ipam.host_for(&vf.id).await?;
    match (ipam.addressing.pools(&host), &ipam.addressing.source) {
        // A plain range says nothing of its rail, unless the PF is in it.
        (Ok(pools), RangeSource::Ranges(_)) => {
            let netlink = netlink::Netlink::open()?;
            let own = pf
                .link
                .as_ref()
                .map_or(Ok(Vec::new()), |link| netlink.addresses_of(link.index))?;
            let holds_pf =
                |pool: &Pool| own.iter().any(|own| pool.subnet.contains(own.address.ip()));
            Ok(PoolChoice::Pools(
                pools.into_iter().filter(holds_pf).collect(),
            ))
        }
        (Ok(pools), _) => Ok(PoolChoice::Pools(pools)),
        (Err(error), _) if several_tors_match(&ipam.addressing, &host) => Err(error),
        (Err(error), _) => Ok(PoolChoice::NoMatch(error)),
    }
}

/// Whether a failed choice failed because several ToRs match, in which case one ToR alone would do.
fn several_tors_match(addressing: &Addressing, host: &ObservedNode) -> bool {
    let RangeSource::Tors(tors) = &addressing.source else {
        return false;
    };
    let mut alone = addressing.clone();
    tors.iter().any(|tor| {
        alone.source = RangeSource::Tors(vec![tor.clone()]);
        alone.pools(host).is_ok()
    })
}
