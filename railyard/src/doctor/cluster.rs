//! Whether the NADs, the device config, the nodes' PFs and the Leases fit together. Each may be sound alone.

use std::collections::{BTreeMap, BTreeSet};

use addresses::config::{RangeSource, Tor};
use addresses::lease::PfAddress;
use addresses::store::Query;
use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;

use super::offers::Offers;
use crate::check::addressing::outside_ranges;
use crate::check::capacity::{self, ResourceNetwork};
use crate::cluster::leases::{LeaseClient, LeaseEntry};
use crate::cluster::nad::Nad;
use crate::cluster::nad::networks::{self, NadNetworks, Network};
use crate::cluster::range_usage::TakenAddresses;
use crate::report::finding::{Finding, Topic, some_of};
use crate::resources::config::DeviceConfig;
use crate::resources::config::selectors::Selector;

const CONFIG_MAP: &str = "railyard-devices";
const DEVICE_CONFIG: &str = "device config";
const CHART_CONFIG: &str = "the chart's devicePlugin.config";

/// Without a `given` device config, the chart's ConfigMap is used if it exists.
pub async fn check(
    lease_client: &LeaseClient,
    nads: &[Nad],
    given: Option<&DeviceConfig>,
) -> Result<Vec<Finding>> {
    let parsed: Vec<NadNetworks> = nads.iter().filter_map(NadNetworks::from_nad).collect();
    let networks: Vec<Network> = parsed.iter().flat_map(|nad| nad.networks.clone()).collect();
    let entries = lease_client.list(&Query::All).await?;
    let offers = Offers::list(&lease_client.client).await?;
    let mut findings = Vec::new();
    let mut from_chart = None;
    if given.is_none() {
        match chart_config(lease_client).await {
            Ok(config) => from_chart = config,
            Err(error) => findings.push(
                Topic::new(DEVICE_CONFIG, "config").fault(error, format!("correct {CHART_CONFIG}")),
            ),
        }
    }
    let config = given.or(from_chart.as_ref());

    findings.extend(nads.iter().filter_map(|nad| offers.check(nad, config)));
    findings.extend(offers.unhealthy());
    let tors = tors_in(&networks);
    let pfs = Vec::from_iter(entries.iter().filter_map(LeaseEntry::pf));
    if let Some(config) = config {
        findings.extend(check_selectors(config, &tors, &pfs));
    }
    findings.extend(without_tor(&tors, &pfs));
    let taken_addresses = TakenAddresses::from_leases(&entries);
    let nad_of = |name: &str| {
        some_of(
            networks
                .iter()
                .filter(|network| network.name == name)
                .map(|network| &network.definition),
        )
    };
    findings.extend(outside_ranges(
        &taken_addresses.outside(&networks::named(&networks), &entries),
        nad_of,
    ));
    findings
        .extend(capacity::check(&lease_client.client, with_resources(&parsed), &entries).await?);
    findings.extend(orphans(&entries));
    let compared = format!(
        "{} NADs, {} Nodes and {} Leases are compared",
        nads.len(),
        offers.nodes,
        entries.len()
    );
    findings.push(Topic::new("cluster", "whole").ok(compared));
    Ok(findings)
}

fn with_resources(nads: &[NadNetworks]) -> Vec<ResourceNetwork<'_>> {
    let mut networks = Vec::new();
    for nad in nads {
        let Some(resource) = &nad.resource else {
            continue;
        };
        networks.extend(nad.networks.iter().map(|network| ResourceNetwork {
            label: &nad.definition,
            resource,
            addressing: &network.addressing,
        }));
    }
    networks
}

/// Also none if the caller may not read the ConfigMap, as on a node with another device plugin.
async fn chart_config(lease_client: &LeaseClient) -> Result<Option<DeviceConfig>> {
    let found = Api::<ConfigMap>::default_namespaced(lease_client.client.clone())
        .get_opt(CONFIG_MAP)
        .await;
    let text = found
        .ok()
        .flatten()
        .and_then(|map| map.data?.remove("devices.json"));
    text.map(|text| DeviceConfig::parse(&text, CONFIG_MAP.as_ref()))
        .transpose()
}

/// Each ToR, with the first NAD that lists the ToR.
fn tors_in(networks: &[Network]) -> Vec<(&Tor, &str)> {
    let mut tors = BTreeMap::new();
    for network in networks::distinct(networks) {
        let RangeSource::Tors(own) = &network.addressing.source else {
            continue;
        };
        for tor in own {
            tors.entry((&tor.name, &tor.rail))
                .or_insert((tor, network.definition.as_str()));
        }
    }
    tors.into_values().collect()
}

fn is_under(tor: &Tor, pf: &PfAddress) -> bool {
    tor.pf_addresses
        .iter()
        .any(|span| span.contains(pf.address.ip()))
}

fn describe(pf: &PfAddress) -> String {
    format!("{} of {} ({})", pf.pf, pf.node, pf.address)
}

/// The selectors that name no ToR of any NAD, and the ToRs that no selector takes.
fn check_selectors(
    config: &DeviceConfig,
    tors: &[(&Tor, &str)],
    pfs: &[&PfAddress],
) -> Vec<Finding> {
    let topic = Topic::new(DEVICE_CONFIG, "selectors");
    let takes =
        |selector: &Selector, tor: &Tor| selector.takes_tor(Some(&tor.name), tor.rail.as_ref());
    let mut findings = Vec::new();
    for warning in config.warnings() {
        findings.push(topic.warning(warning, format!("correct {CHART_CONFIG}")));
    }
    let mut selectors = Vec::new();
    for (name, listed) in &config.listed {
        for selector in &listed.selectors {
            selectors.push(selector);
            if selector.needs_tors() && !tors.iter().any(|(tor, _)| takes(selector, tor)) {
                let selected = some_of(selector.rails.iter().chain(&selector.tors));
                findings.push(topic.warning(
                    format!("{name} selects {selected}, and no NAD has such a ToR"),
                    format!("correct {CHART_CONFIG}, or the ToRs' name and rail in the NADs"),
                ));
            }
        }
    }
    // Any other kind of selector may take the PF, which only the PF's node can tell.
    if config.name_by.is_some()
        || selectors.is_empty()
        || !selectors.iter().all(|selector| selector.needs_tors())
    {
        return findings;
    }
    for (tor, nad) in tors {
        if selectors.iter().any(|selector| takes(selector, tor)) {
            continue;
        }
        let topic = Topic::new(nad, "resource");
        let name = &tor.name;
        let message = format!("no resource takes the VFs under ToR {name}");
        let remedy =
            format!("give {name} its rail in NAD {nad}, or select {name} in {CHART_CONFIG}");
        let cabled: Vec<String> = pfs
            .iter()
            .filter(|pf| is_under(tor, pf))
            .map(|pf| describe(pf))
            .collect();
        findings.push(if cabled.is_empty() {
            topic.warning(message, remedy)
        } else {
            topic.fault(format!("{message}: {}", some_of(cabled)), remedy)
        });
    }
    findings
}

/// The rails that are under no ToR. A PF counts as a rail if a PF of the same name is under a ToR on another node.
fn without_tor(tors: &[(&Tor, &str)], pfs: &[&PfAddress]) -> Option<Finding> {
    let mut placed = BTreeMap::new();
    for pf in pfs {
        if let Some((_, nad)) = tors.iter().find(|(tor, _)| is_under(tor, pf)) {
            placed.insert((&pf.pf, &pf.node), nad);
        }
    }
    let rails: BTreeMap<_, _> = placed.iter().map(|((name, _), nad)| (*name, nad)).collect();
    let mut unplaced = pfs.to_vec();
    unplaced.retain(|pf| rails.contains_key(&pf.pf) && !placed.contains_key(&(&pf.pf, &pf.node)));
    let nad = rails[&unplaced.first()?.pf];
    let described = some_of(BTreeSet::from_iter(unplaced.into_iter().map(describe)));
    Some(Topic::new(nad, "tor").warning(
        format!("no ToR has the address of PF {described}"),
        format!("add its ToR to NAD {nad}, or correct the PF's address"),
    ))
}

fn orphans(entries: &[LeaseEntry]) -> Option<Finding> {
    const REMEDY: &str = "the controller frees them an hour later; if such a node is off, \
                          `railyard ip release --node NAME --yes` does it now";
    let orphaned = entries
        .iter()
        .filter(|entry| entry.orphaned_since.is_some());
    let count = orphaned.clone().count();
    let nodes = BTreeSet::from_iter(orphaned.filter_map(LeaseEntry::node));
    let message = format!(
        "{count} addresses are held for nodes that are gone: {}",
        some_of(&nodes)
    );
    (!nodes.is_empty()).then(|| Topic::new("cluster", "leases").warning(message, REMEDY))
}
