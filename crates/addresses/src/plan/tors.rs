//! Which ToR a PF is connected to.

use anyhow::{Result, bail};
use ipnetwork::IpNetwork;

use super::ObservedNode;
use crate::config::Tor;
use crate::some_of;

pub fn fits_but_for_labels(tor: &Tor, host: &ObservedNode) -> bool {
    fits_node_and_pf(tor, host) && (is_unheard(host) || has_switch(tor, host))
}

fn fits_node_and_pf(tor: &Tor, host: &ObservedNode) -> bool {
    let mut addresses = host.pf.iter().flat_map(|pf| &pf.addresses);
    let mut names = host.pf.iter().flat_map(|pf| &pf.names);
    (tor.pf_addresses.is_empty()
        || addresses.any(|own| tor.pf_addresses.iter().any(|span| span.contains(own.ip()))))
        && (tor.pfs.is_empty() || names.any(|name| tor.pfs.contains(name)))
        && (tor.nodes.is_empty()
            || tor
                .nodes
                .iter()
                .any(|node| node.eq_ignore_ascii_case(&host.node)))
}

fn is_unheard(host: &ObservedNode) -> bool {
    host.pf.as_ref().is_some_and(|pf| pf.switches.is_empty())
}

fn has_switch(tor: &Tor, host: &ObservedNode) -> bool {
    let is_named = |heard: &String| {
        tor.switches
            .iter()
            .any(|name| name.eq_ignore_ascii_case(heard))
    };
    tor.switches.is_empty()
        || (!is_unheard(host) && host.pf.iter().flat_map(|pf| &pf.switches).all(is_named))
}

/// The ToRs that match, or would match if the PF were on their switch.
fn candidates<'a>(tors: &'a [Tor], host: &ObservedNode) -> impl Iterator<Item = &'a Tor> {
    let has_labels = |tor: &Tor| {
        tor.node_labels
            .iter()
            .all(|(key, value)| host.labels.get(key) == Some(value))
    };
    tors.iter()
        .filter(move |tor| fits_node_and_pf(tor, host) && has_labels(tor))
}

fn has_family(tor: &Tor, is_ipv4: bool) -> bool {
    tor.ranges
        .iter()
        .any(|range| range.subnet.is_ipv4() == is_ipv4)
}

/// Whether the PF's switch is unknown, and could give the PF a range of a family in which it has none so far.
pub fn await_switch(tors: &[Tor], host: &ObservedNode) -> bool {
    let awaits_in = |is_ipv4| {
        let of_family = || candidates(tors, host).filter(move |tor| has_family(tor, is_ipv4));
        of_family().next().is_some() && of_family().all(|tor| !tor.switches.is_empty())
    };
    is_unheard(host) && (awaits_in(true) || awaits_in(false))
}

/// The matching ToR, or one for each address family.
pub fn choose<'a>(tors: &'a [Tor], host: &ObservedNode) -> Result<Vec<&'a Tor>> {
    let chosen: Vec<&Tor> = candidates(tors, host)
        .filter(|tor| has_switch(tor, host))
        .collect();
    if chosen.is_empty() {
        let spans = || tors.iter().flat_map(|tor| &tor.pf_addresses);
        let is_of_a_wanted_family =
            |own: &IpNetwork| spans().any(|span| span.first().is_ipv4() == own.is_ipv4());
        let lacks_address = spans().next().is_some()
            && host
                .pf
                .as_ref()
                .is_some_and(|pf| !pf.addresses.iter().any(is_of_a_wanted_family));
        let remedy = if candidates(tors, host).next().is_some() {
            "Correct its cable, or add its switch to the switches of one of ipam.tors"
        } else if lacks_address {
            "Give the PF its address in its ToR's subnet"
        } else {
            "Add one to ipam.tors for its subnet, or with pfs, nodes or node_labels"
        };
        bail!("no ToR matches {host}; tried {}. {remedy}", names(tors));
    }
    for is_ipv4 in [true, false] {
        let mut matching = chosen.clone();
        matching.retain(|tor| has_family(tor, is_ipv4));
        if matching.len() > 1 {
            bail!(
                "more than one ToR matches {host}: {}. Narrow them in ipam.tors with pf_addresses, pfs, switches, \
                 nodes or node_labels",
                names(matching)
            );
        }
    }
    Ok(chosen)
}

fn names<'a>(tors: impl IntoIterator<Item = &'a Tor>) -> String {
    some_of(tors.into_iter().map(|tor| {
        format!(
            "{} ({})",
            tor.name,
            some_of(tor.ranges.iter().map(|range| range.subnet))
        )
    }))
}
