//! Which ToR a PF is connected to.

use anyhow::{Result, bail};
use ipnetwork::IpNetwork;

use super::ObservedNode;
use crate::config::Tor;
use crate::some_of;

pub fn fits_but_for_labels(tor: &Tor, host: &ObservedNode) -> bool {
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

/// The matching ToR, or one for each address family.
pub fn choose<'a>(tors: &'a [Tor], host: &ObservedNode) -> Result<Vec<&'a Tor>> {
    let has_labels = |tor: &Tor| {
        tor.node_labels
            .iter()
            .all(|(key, value)| host.labels.get(key) == Some(value))
    };
    let chosen: Vec<&Tor> = tors
        .iter()
        .filter(|tor| fits_but_for_labels(tor, host) && has_labels(tor))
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
        let remedy = if lacks_address {
            "Give the PF its address in its ToR's subnet"
        } else {
            "Add one to ipam.tors for its subnet, or with pfs, nodes or node_labels"
        };
        bail!("no ToR matches {host}; tried {}. {remedy}", names(tors));
    }
    for is_ipv4 in [true, false] {
        let mut matching = chosen.clone();
        matching.retain(|tor| {
            tor.ranges
                .iter()
                .any(|range| range.subnet.is_ipv4() == is_ipv4)
        });
        if matching.len() > 1 {
            bail!(
                "more than one ToR matches {host}: {}. Narrow them in ipam.tors with pf_addresses, pfs, nodes or \
                 node_labels",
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
