//! Checking configs with the plugins' own parsers, before any pod uses them.

pub mod addressing;
pub mod capacity;
mod chain;
mod file;
mod network;
mod node_file;
pub mod plugin;
pub mod review;

use std::collections::HashSet;
use std::path::PathBuf;
use std::slice;

use addresses::config::RangeSource;
use addresses::store::{Location, Query};
use anyhow::Result;

use self::addressing::{IpamConfig, entries_at, outside_ranges};
use self::capacity::ResourceNetwork;
use self::review::Review;
use crate::cluster;
use crate::cluster::leases::{LeaseClient, LeaseEntry};
use crate::cluster::range_usage::TakenAddresses;
use crate::report::finding::{Finding, Topic, some_of};

/// Checks the networks in these files, and the free addresses of their ranges. Without `cluster` no API server is asked.
pub async fn check_files(
    files: &[PathBuf],
    cluster: Option<&cluster::Options>,
) -> Result<Vec<Finding>> {
    let review = Review::from_files(files)?;
    let mut findings = review.findings;
    let (on_files, in_cluster): (Vec<_>, _) = review
        .ipams
        .into_iter()
        .partition(|ipam| matches!(ipam.settings.store, Location::Directory(_)));
    for ipam in &on_files {
        match entries_at(&ipam.settings.store).await {
            Ok(entries) => findings.extend(check_against_leases(slice::from_ref(ipam), &entries)),
            Err(error) => {
                findings.push(Topic::new(&ipam.network, "room").warning(error, "run this as root"))
            }
        }
    }
    if let Some(cluster) = cluster
        && !in_cluster.is_empty()
    {
        findings.extend(usage_in_cluster(cluster, &in_cluster).await);
    }
    Ok(findings)
}

async fn usage_in_cluster(cluster: &cluster::Options, ipams: &[IpamConfig]) -> Vec<Finding> {
    let topic = Topic::new("cluster", "room");
    let Ok(lease_client) = LeaseClient::connect(cluster).await else {
        return vec![topic.note(
            "not checked: there is no cluster to ask",
            "set KUBECONFIG, or pass --kubeconfig",
        )];
    };
    let checked = async {
        let entries = lease_client.list(&Query::All).await?;
        let networks = ipams.iter().filter_map(|ipam| {
            Some(ResourceNetwork {
                label: &ipam.network,
                resource: ipam.resource.as_ref()?,
                addressing: &ipam.addressing,
            })
        });
        let mut findings = check_against_leases(ipams, &entries);
        findings.extend(capacity::check(&lease_client.client, networks.collect(), &entries).await?);
        anyhow::Ok(findings)
    };
    match checked.await {
        Ok(findings) => findings,
        Err(error) => vec![topic.warning(
            format!("not checked: {error:#}"),
            "try again, or pass --no-cluster",
        )],
    }
}

/// The usage of each range, and the Leases that are outside every range.
fn check_against_leases(ipams: &[IpamConfig], entries: &[LeaseEntry]) -> Vec<Finding> {
    let taken_addresses = TakenAddresses::from_leases(entries);
    let outside = taken_addresses.outside(
        &Vec::from_iter(ipams.iter().map(|ipam| (&*ipam.name, &ipam.addressing))),
        entries,
    );
    let label_of = |name: &str| {
        some_of(
            ipams
                .iter()
                .filter(|ipam| ipam.name == name)
                .map(|ipam| &ipam.network),
        )
    };
    ipams
        .iter()
        .flat_map(|ipam| usage(ipam, &taken_addresses))
        .chain(outside_ranges(&outside, label_of))
        .collect()
}

fn usage(ipam: &IpamConfig, taken_addresses: &TakenAddresses) -> Vec<Finding> {
    let topic = Topic::new(&ipam.network, "room");
    let pools = taken_addresses.pools(&ipam.addressing);
    if pools.is_empty() && matches!(ipam.addressing.source, RangeSource::PfSubnets(_)) {
        let message = "its ranges are the PFs' own subnets, which no agent has published";
        return vec![topic.note(message, "run `railyard doctor --config FILE` on a node")];
    }
    // The PFs of one rack share a subnet.
    let mut seen = HashSet::new();
    let distinct = pools
        .iter()
        .filter(|pool| seen.insert((pool.subnet, &pool.tor, pool.usable.extent())));
    distinct
        .map(|pool| ipam.usage(&topic, pool, taken_addresses))
        .collect()
}
