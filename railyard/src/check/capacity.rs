//! Whether each range that reserves for devices has an address for every device of the cluster that draws from it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::ptr;

use addresses::config::{Addressing, RangeSource, Reserve};
use addresses::node::Labels;
use addresses::plan::Pool;
use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use kube::api::ListParams;

use crate::cluster::leases::LeaseEntry;
use crate::cluster::pages;
use crate::cluster::range_usage::TakenAddresses;
use crate::report::finding::{Finding, Topic};
use crate::resources::tors;

pub const REMEDY: &str = "widen the range, offer fewer VFs, or remove ipam.reserve";

/// A network whose pods get their devices from a resource.
pub struct ResourceNetwork<'a> {
    /// The network's name in findings.
    pub label: &'a str,
    pub resource: &'a str,
    pub addressing: &'a Addressing,
}

/// What the cluster knows of a node's devices.
struct NodeDevices {
    tor_labels: Labels,
    pf_addresses: Vec<IpAddr>,
    /// The number of each resource's devices.
    counts: BTreeMap<String, u128>,
}

impl NodeDevices {
    /// How many devices of the network's resource draw from each of its `pools`.
    ///
    /// Unless a label names the resource's ToR, the devices are taken to be spread evenly over the PFs in those pools.
    fn counts_for(
        &self,
        network: &ResourceNetwork,
        pools: &[(Pool, Option<(String, String)>)],
    ) -> Vec<u128> {
        let Some(&count) = self.counts.get(network.resource) else {
            return Vec::new();
        };
        if matches!(network.addressing.source, RangeSource::Ranges(_)) {
            return vec![count; pools.len()];
        }
        let mut labels = pools.iter().filter_map(|(_, label)| label.as_ref());
        if let Some(tor) = labels.next().and_then(|(key, _)| self.tor_labels.get(key)) {
            let is_own = |label: &Option<(String, String)>| {
                label.as_ref().is_some_and(|(_, value)| value == tor)
            };
            return pools
                .iter()
                .map(|(_, label)| if is_own(label) { count } else { 0 })
                .collect();
        }
        let pfs_in = |pool: &Pool| {
            self.pf_addresses
                .iter()
                .filter(|&&pf| pool.subnet.contains(pf))
                .count() as u128
        };
        let [ipv6, ipv4] = [false, true].map(|is_ipv4| {
            let of_family = pools
                .iter()
                .filter(|(pool, _)| pool.subnet.is_ipv4() == is_ipv4);
            of_family.map(|(pool, _)| pfs_in(pool)).sum::<u128>().max(1)
        });
        let share =
            |pool: &Pool| count * pfs_in(pool) / if pool.subnet.is_ipv4() { ipv4 } else { ipv6 };
        pools.iter().map(|(pool, _)| share(pool)).collect()
    }
}

/// The devices that draw from one range.
struct Demand<'a> {
    pool: Pool,
    /// Each resource's number of devices, and the first network that names the resource.
    by_resource: BTreeMap<&'a str, (u128, &'a str)>,
}

/// A fault for each range that is too small. The Nodes are listed only if some network reserves for devices.
pub async fn check(
    client: &Client,
    mut networks: Vec<ResourceNetwork<'_>>,
    entries: &[LeaseEntry],
) -> Result<Vec<Finding>> {
    let mut seen = HashSet::new();
    networks.retain(|network| {
        network.addressing.reserve == Reserve::Device
            && seen.insert((network.resource, ptr::from_ref(network.addressing)))
    });
    if networks.is_empty() {
        return Ok(Vec::new());
    }
    let nodes = list_nodes(client, entries).await?;
    let taken_addresses = TakenAddresses::from_leases(entries);
    // Several networks may draw from one range, each with its own resource.
    let mut ranges = BTreeMap::new();
    for network in &networks {
        for (pool, count) in devices_by_pool(network, &taken_addresses, &nodes) {
            let key = (&network.addressing.space, pool.subnet, pool.usable.extent());
            let by_resource = BTreeMap::new();
            let demand = ranges.entry(key).or_insert(Demand { pool, by_resource });
            demand
                .by_resource
                .entry(network.resource)
                .or_insert((count, network.label));
        }
    }
    let mut findings = Vec::new();
    for ((space, ..), Demand { pool, by_resource }) in ranges {
        let usage = taken_addresses.usage(space, &pool);
        let available = usage.size - usage.excluded;
        let devices = by_resource.values().map(|(count, _)| count).sum();
        if available < devices
            && let Some((_, label)) = by_resource.values().max()
        {
            findings.push(
                Topic::new(label, "room").fault(too_small(&pool, available, devices), REMEDY),
            );
        }
    }
    Ok(findings)
}

/// Says that a pool cannot give each of its devices an address.
pub fn too_small(pool: &Pool, available: u128, devices: u128) -> String {
    format!(
        "{pool} has {available} addresses for {devices} VFs, which each keep one, so pods on some VFs cannot start"
    )
}

async fn list_nodes(client: &Client, entries: &[LeaseEntry]) -> Result<Vec<NodeDevices>> {
    let mut pf_addresses = HashMap::<&str, Vec<IpAddr>>::new();
    // Every PF's address is excluded in the default address space, and may be in others too.
    let in_default_space = entries
        .iter()
        .filter(|entry| entry.stored.lease.address_key.space.is_empty());
    for pf in in_default_space.filter_map(LeaseEntry::pf) {
        pf_addresses
            .entry(&pf.node)
            .or_default()
            .push(pf.address.ip());
    }
    let summarize = |node: Node| {
        let mut tor_labels = node.metadata.labels.unwrap_or_default();
        tor_labels.retain(|key, _| key.starts_with(tors::LABEL_PREFIX));
        let capacity = node.status?.capacity?.into_iter();
        Some(NodeDevices {
            tor_labels,
            pf_addresses: pf_addresses
                .remove(node.metadata.name?.as_str())
                .unwrap_or_default(),
            counts: capacity
                .filter_map(|(resource, count)| Some((resource, count.0.parse().ok()?)))
                .collect(),
        })
    };
    pages::list(client, "/api/v1/nodes", ListParams::default(), summarize).await
}

/// Each of the network's pools, with the number of the cluster's devices that draw from it.
fn devices_by_pool(
    network: &ResourceNetwork,
    taken_addresses: &TakenAddresses,
    nodes: &[NodeDevices],
) -> Vec<(Pool, u128)> {
    let rail = network.resource.rsplit('/').next().unwrap_or_default();
    let mut seen = HashSet::new();
    let mut pools = Vec::new();
    for pool in taken_addresses.pools(network.addressing) {
        // The PFs of one rack share a subnet.
        if seen.insert((pool.subnet, pool.usable.extent())) {
            let label = pool.tor.as_ref().and_then(|tor| tors::label(rail, tor));
            pools.push((pool, label));
        }
    }
    let mut totals = vec![0; pools.len()];
    for node in nodes {
        for (total, count) in totals.iter_mut().zip(node.counts_for(network, &pools)) {
            *total += count;
        }
    }
    pools
        .into_iter()
        .map(|(pool, _)| pool)
        .zip(totals)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::nad::networks::tests::networks_of_nad;

    fn counts(labels: &[(&str, &str)], pf_addresses: &[&str]) -> Vec<u128> {
        let config = r#"{"ipam": {"type": "ipam-whereabouts-rs", "reserve": "device", "tors": [
            {"name": "a", "range": "10.0.0.0/24"}, {"name": "b", "range": "10.0.1.0/24"}]}}"#;
        let networks = networks_of_nad("rails", config);
        let network = ResourceNetwork {
            label: "rails",
            resource: "example.com/rails",
            addressing: &networks[0].addressing,
        };
        let node = NodeDevices {
            tor_labels: labels
                .iter()
                .filter_map(|(rail, tor)| tors::label(rail, tor))
                .collect(),
            pf_addresses: pf_addresses
                .iter()
                .map(|address| address.parse().unwrap())
                .collect(),
            counts: BTreeMap::from([(network.resource.into(), 8)]),
        };
        let by_pool = devices_by_pool(&network, &TakenAddresses::from_iter([]), &[node]);
        by_pool.into_iter().map(|(_, count)| count).collect()
    }

    #[test]
    fn a_resources_devices_count_under_its_labelled_tor_or_else_evenly_under_its_nodes_pfs() {
        let pfs = ["10.0.0.1", "10.0.1.1", "10.9.9.1"];
        assert_eq!(counts(&[("rails", "b")], &pfs), [0, 8]);
        assert_eq!(counts(&[("ens1", "a")], &pfs), [4, 4]);
        assert_eq!(counts(&[], &pfs[..1]), [8, 0]);
        assert_eq!(counts(&[], &[]), [0, 0]);
    }
}
