//! Whether the NADs, the device config, the nodes' PFs and the Leases fit together. Each may be sound alone.

use std::collections::{BTreeMap, BTreeSet};

use addresses::config::{RangeSource, Tor};
use addresses::store::Query;
use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;

use super::offers::Offers;
use crate::check::addressing::outside_ranges;
use crate::cluster::leases::{LeaseClient, LeaseEntry};
use crate::cluster::nad::Nad;
use crate::cluster::nad::networks::{self, NadNetworks, Network};
use crate::cluster::range_usage::{Taken, TakenAddresses};
use crate::report::finding::{Finding, Topic, some_of};
use crate::resources::config::Config;
use crate::resources::config::selectors::Selector;
use addresses::lease::PfAddress;

const CONFIG_MAP: &str = "railyard-devices";
const DEVICE_CONFIG: &str = "device config";
const EDIT_IT: &str = "the chart's devicePlugin.config";

/// `given` is the device config, if the caller has one. Else it is the chart's, if there is such a ConfigMap.
pub async fn check(
    lease_client: &LeaseClient,
    objects: &[Nad],
    given: Option<&Config>,
) -> Result<Vec<Finding>> {
    let nads = objects.iter().filter_map(NadNetworks::from_nad);
    let networks: Vec<Network> = nads.flat_map(|nad| nad.networks).collect();
    let (entries, offers) = (
        lease_client.list(&Query::All).await?,
        Offers::list(&lease_client.client).await?,
    );
    let mut findings = Vec::new();
    let of_chart = if given.is_some() {
        Ok(None)
    } else {
        config_of_chart(lease_client).await
    };
    let unread =
        |error| Topic::new(DEVICE_CONFIG, "config").fault(error, format!("correct {EDIT_IT}"));
    findings.extend(of_chart.as_ref().err().map(unread));
    let config = given.or(of_chart.as_ref().ok().and_then(Option::as_ref));

    findings.extend(
        objects
            .iter()
            .filter_map(|object| offers.check(object, config)),
    );
    findings.extend(offers.unhealthy());
    let (tors, pfs) = (
        tors_in(&networks),
        Vec::from_iter(entries.iter().filter_map(LeaseEntry::pf)),
    );
    findings.extend(
        config
            .map(|config| selection(config, &tors, &pfs))
            .unwrap_or_default(),
    );
    findings.extend(without_tor(&tors, &pfs));
    let taken_addresses: TakenAddresses = entries.iter().map(Taken::from).collect();
    let nad_of = |name: &str| {
        some_of(
            networks
                .iter()
                .filter(|it| it.name == name)
                .map(|it| &it.definition),
        )
    };
    findings.extend(outside_ranges(
        &taken_addresses.outside(&networks::named(&networks), &entries),
        nad_of,
    ));
    findings.extend(orphans(&entries));
    let compared = format!(
        "{} NADs, {} Nodes and {} Leases are compared",
        objects.len(),
        offers.nodes,
        entries.len()
    );
    findings.push(Topic::new("cluster", "whole").ok(compared));
    Ok(findings)
}

/// None too for a caller who may not read it, as an agent of another device plugin's node.
async fn config_of_chart(lease_client: &LeaseClient) -> Result<Option<Config>> {
    let found = Api::<ConfigMap>::default_namespaced(lease_client.client.clone())
        .get_opt(CONFIG_MAP)
        .await;
    let text = found
        .ok()
        .flatten()
        .and_then(|map| map.data?.remove("devices.json"));
    text.map(|text| Config::parse(&text, CONFIG_MAP.as_ref()))
        .transpose()
}

/// Each ToR, with the first NAD that has it.
fn tors_in(networks: &[Network]) -> Vec<(&Tor, &str)> {
    let mut tors = BTreeMap::new();
    for Network {
        addressing,
        definition,
        ..
    } in networks::distinct(networks)
    {
        let RangeSource::Tors(own) = &addressing.source else {
            continue;
        };
        for tor in own {
            tors.entry((&tor.name, &tor.rail))
                .or_insert((tor, definition.as_str()));
        }
    }
    tors.into_values().collect()
}

fn has(tor: &Tor, pf: &PfAddress) -> bool {
    tor.pf_addresses
        .iter()
        .any(|span| span.contains(pf.address.ip()))
}

fn named(pf: &PfAddress) -> String {
    format!("{} of {} ({})", pf.pf, pf.node, pf.address)
}

/// The selectors that name no ToR of any NAD, and the ToRs that no selector takes.
fn selection(config: &Config, tors: &[(&Tor, &str)], pfs: &[&PfAddress]) -> Vec<Finding> {
    let topic = Topic::new(DEVICE_CONFIG, "selectors");
    let mut findings = Vec::from_iter(
        config
            .warnings()
            .map(|text| topic.warning(text, format!("correct {EDIT_IT}"))),
    );
    for (name, listed) in &config.listed {
        let takes_none = |it: &&_| {
            tors.iter()
                .all(|(tor, _)| !Selector::takes_tor(it, Some(&tor.name), tor.rail.as_ref()))
        };
        findings.extend(
            listed
                .selectors
                .iter()
                .filter(|it| it.needs_tors())
                .filter(takes_none)
                .map(|it| {
                    let message = format!(
                        "{name} selects {}, and no NAD has such a ToR",
                        some_of(it.rails.iter().chain(&it.tors))
                    );
                    topic.warning(
                        message,
                        format!("correct {EDIT_IT}, or the ToRs' name and rail in the NADs"),
                    )
                }),
        );
    }
    let selectors: Vec<&Selector> = config
        .listed
        .iter()
        .flat_map(|(_, listed)| &listed.selectors)
        .collect();
    // Any other kind of selector may take the PF, which only its node can tell.
    if config.name_by.is_some()
        || selectors.is_empty()
        || !selectors.iter().all(|it| it.needs_tors())
    {
        return findings;
    }
    for (tor, nad) in tors.iter().filter(|(tor, _)| {
        !selectors
            .iter()
            .any(|it| it.takes_tor(Some(&tor.name), tor.rail.as_ref()))
    }) {
        let (topic, name) = (Topic::new(nad, "resource"), &tor.name);
        let remedy = format!("give {name} its rail in NAD {nad}, or select {name} in {EDIT_IT}");
        let hanging: Vec<String> = pfs
            .iter()
            .filter(|pf| has(tor, pf))
            .map(|pf| named(pf))
            .collect();
        findings.push(match hanging[..] {
            [] => topic.warning(
                format!("no resource takes the VFs under ToR {name}"),
                remedy,
            ),
            _ => topic.fault(
                format!(
                    "no resource takes the VFs under ToR {name}: {}",
                    some_of(hanging)
                ),
                remedy,
            ),
        });
    }
    findings
}

/// A PF is taken for a rail if one of its name is a rail on another node.
fn without_tor(tors: &[(&Tor, &str)], pfs: &[&PfAddress]) -> Option<Finding> {
    let nad_of = |pf: &PfAddress| {
        tors.iter()
            .find(|(tor, _)| has(tor, pf))
            .map(|(_, nad)| *nad)
    };
    let placed: BTreeMap<_, _> = pfs
        .iter()
        .filter_map(|pf| Some(((&pf.pf, &pf.node), nad_of(pf)?)))
        .collect();
    let rails: BTreeMap<_, _> = placed
        .iter()
        .map(|((name, _), nad)| (*name, *nad))
        .collect();
    let is_lost =
        |pf: &&&PfAddress| rails.contains_key(&pf.pf) && !placed.contains_key(&(&pf.pf, &pf.node));
    let lost: Vec<&&PfAddress> = pfs.iter().filter(is_lost).collect();
    let nad = rails[&lost.first()?.pf];
    let message = format!(
        "no ToR has the address of PF {}",
        some_of(BTreeSet::from_iter(lost.iter().map(|pf| named(pf))))
    );
    Some(Topic::new(nad, "tor").warning(
        message,
        format!("add its ToR to NAD {nad}, or correct the PF's address"),
    ))
}

fn orphans(entries: &[LeaseEntry]) -> Option<Finding> {
    let marked = || {
        entries
            .iter()
            .filter(|entry| entry.orphaned_since.is_some())
    };
    let nodes = BTreeSet::from_iter(marked().filter_map(LeaseEntry::node));
    (!nodes.is_empty()).then(|| {
        Topic::new("cluster", "leases").warning(
            format!("{} addresses are held for nodes that are gone: {}", marked().count(), some_of(&nodes)),
            "the agents free them an hour later; if such a node is off, `railyard ip release --node NAME --yes` does it now",
        )
    })
}
