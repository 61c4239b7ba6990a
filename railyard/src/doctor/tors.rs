//! Which ToR each PF hangs from, by the networks that the node would be asked for.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use addresses::config::{Addressing, RangeSource};
use addresses::plan::{ObservedNode, Pool};
use anyhow::{Context, Error, Result};
use sandbox::record;

use tokio::time::timeout;

use crate::check::addressing::{IpamConfig, TIMEOUT, taken_addresses_at};
use crate::check::file;
use crate::check::network::Review;
use crate::cluster;
use crate::cluster::nad::{self, Nad};

use crate::host::inventory::Nic;
use crate::report::finding::{Finding, Status, Topic};

const FIX_TORS: &str =
    "give the PF its address in the ToR's subnet, or correct the network's ipam section";
const NAME_THEM: &str =
    "pass --config FILE, or pipe `kubectl get net-attach-def -A -o yaml` into `--config -`";

/// The configs in a node's folder.
pub fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    Ok([
        record::list(directory, "conflist")?,
        record::list(directory, "conf")?,
    ]
    .concat())
}

/// The networks in `files` and `nads`. Only their flaws are kept.
pub fn networks(files: &[PathBuf], nads: &Result<Vec<Nad>>) -> Result<Review> {
    let mut review = Review::default();
    for path in files {
        review.add_file(&path.to_string_lossy(), &file::read(path)?);
    }
    nads.iter().flatten().for_each(|nad| review.add_nad(nad));
    review
        .findings
        .retain(|finding| matches!(finding.status, Status::Warning | Status::Fault));
    let topic = Topic::new("node", "networks");
    match nads {
        Err(error) => review.findings.push(topic.note(
            format!("the cluster's NADs are not read: {error:#}"),
            NAME_THEM,
        )),
        Ok(_) if review.ipams.is_empty() => review
            .findings
            .push(topic.note("none uses Railyard's IPAM", NAME_THEM)),
        Ok(_) => {}
    }
    Ok(review)
}

pub async fn nads(cluster: &cluster::Options) -> Result<Vec<Nad>> {
    let client = cluster
        .client()
        .await
        .ok()
        .context("KUBECONFIG leads to no cluster")?;
    timeout(TIMEOUT, nad::list(&client, Some))
        .await
        .context("the API server does not answer")?
}

/// For each PF with VFs: the ranges that each network gives it, and their room.
pub async fn check(nics: &[Nic<'_>], ipams: &[IpamConfig]) -> Vec<Finding> {
    let mut taken_by_store = HashMap::new();
    for store in ipams.iter().map(|ipam| &ipam.settings.store) {
        if !taken_by_store.contains_key(store) {
            // A store that cannot be read is the credential's finding.
            taken_by_store.insert(store, taken_addresses_at(store).await.ok());
        }
    }
    let mut findings = Vec::new();
    for nic in nics {
        let (topic, earlier) = (Topic::new(nic.pf.name(), "tor"), findings.len());
        let mut misses = Vec::new();
        for ipam in ipams {
            let of_network = |finding: Finding| Finding {
                message: format!("{}: {}", ipam.network, finding.message),
                ..finding
            };
            match choice(ipam, nic).await {
                Ok(Choice::Pools(pools)) => findings.extend(pools.iter().map(|pool| {
                    of_network(match &taken_by_store[&ipam.settings.store] {
                        Some(taken_addresses) => ipam.usage(&topic, pool, taken_addresses),
                        None => topic.ok(pool),
                    })
                })),
                Ok(Choice::NoMatch(error)) => misses.push(of_network(topic.fault(error, FIX_TORS))),
                Err(error) => findings.push(of_network(topic.fault(error, FIX_TORS))),
            }
        }
        // A network of one rail need not know the others.
        if findings.len() == earlier {
            findings.extend(misses);
        }
    }
    findings
}

enum Choice {
    Pools(Vec<Pool>),
    NoMatch(Error),
}

async fn choice(ipam: &IpamConfig, Nic { pf, vfs }: &Nic<'_>) -> Result<Choice> {
    let Some(vf) = vfs.first() else {
        return Ok(Choice::Pools(Vec::new()));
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
            Ok(Choice::Pools(pools.into_iter().filter(holds_pf).collect()))
        }
        (Ok(pools), _) => Ok(Choice::Pools(pools)),
        (Err(error), _) if has_rivals(&ipam.addressing, &host) => Err(error),
        (Err(error), _) => Ok(Choice::NoMatch(error)),
    }
}

/// Whether a choice that failed did so because several ToRs match: then one of them alone would do.
fn has_rivals(addressing: &Addressing, host: &ObservedNode) -> bool {
    let RangeSource::Tors(tors) = &addressing.source else {
        return false;
    };
    let mut alone = addressing.clone();
    tors.iter().any(|tor| {
        alone.source = RangeSource::Tors(vec![tor.clone()]);
        alone.pools(host).is_ok()
    })
}
