//! Ranges and ToRs, with their keys checked against each other.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnetwork::IpNetwork;
use model::{Dns, IpConfig, Route};

use super::keys::{Keys, OffsetKeys, PfSubnetKeys, PrefixLength, RangeKeys, TorKeys};
use super::syntax::{AddressText, Excluded};
use super::{CompatMode, Leniency, Reserve, parse_address};
use crate::node::Labels;
use crate::set::{AddressSet, Span};

/// Each range gets a copy of its ToR's lists, so a small config could ask for much memory.
const MAX_COPIED_ENTRIES: usize = 1 << 18;

/// Everything that a config says about the addresses to give.
#[derive(Clone, Debug)]
pub struct Addressing {
    /// The plugin name that the config was read under.
    pub compat_mode: CompatMode,
    /// `network_name`.
    pub space: String,
    /// `reserve`.
    pub reserve: Reserve,
    /// Where the ranges come from.
    pub source: RangeSource,
    /// What no range gives.
    pub exclude: AddressSet,
    /// The gateway for the ranges of the same family that name no gateway.
    pub gateway: Option<IpAddr>,
    /// Routes for every pod.
    pub routes: Vec<Route>,
    /// Every gateway and next hop that the config names, for any range. No pod gets one.
    pub routers: BTreeSet<IpAddr>,
    /// `dns`.
    pub dns: Dns,
    /// `addresses`: given to every pod, with no Lease.
    pub statics: Vec<IpConfig>,
    /// Whether a pod may request an address that lies in no range.
    pub allows_unmanaged: bool,
    /// The keys and values that were ignored, as whereabouts ignores them, each with its remedy.
    pub ignored: Vec<String>,
}

impl Addressing {
    pub(super) fn from_keys(mut keys: Keys, leniency: Leniency) -> Result<Self> {
        let ranges = plain_ranges(&mut keys, &leniency)?;
        let source = match (ranges.is_empty(), keys.tors.0.is_empty(), keys.pf_subnet) {
            (true, true, None)
                if keys.addresses.0.is_empty() && keys.allow_unmanaged_ips != Some(true) =>
            {
                bail!(
                    "ipam.range is missing: add a range such as \"192.168.8.0/24\", or ipRanges, tors or pf_subnet"
                )
            }
            (_, true, None) => RangeSource::Ranges(ranges),
            (true, false, None) => RangeSource::Tors(tors(keys.tors.0)?),
            (true, true, Some(families)) => RangeSource::PfSubnets(pf_subnets(families)?),
            _ => {
                bail!("ipam has more than one of range (or ipRanges), tors and pf_subnet: keep one")
            }
        };
        let statics = keys.addresses.0.iter().map(|entry| IpConfig {
            address: entry.address.0,
            gateway: entry.gateway.map(|gateway| gateway.0),
            interface: None,
        });
        let mut addressing = Self {
            compat_mode: leniency.compat_mode,
            space: keys.network_name.unwrap_or_default(),
            reserve: keys.reserve.unwrap_or_default(),
            source,
            exclude: keys.exclude.0.iter().map(|entry| entry.0).collect(),
            gateway: keys.gateway.map(|gateway| gateway.0),
            routes: keys.routes.0,
            routers: BTreeSet::new(),
            dns: keys.dns,
            statics: statics.collect(),
            allows_unmanaged: keys.allow_unmanaged_ips.unwrap_or_default(),
            ignored: Vec::new(),
        };
        addressing.routers = addressing.named_routers();
        ensure!(
            !(addressing.allows_unmanaged
                && matches!(addressing.source, RangeSource::PfSubnets(_))),
            "ipam.allow_unmanaged_ips is true, but with pf_subnet the other rails' subnets are unknown, so a pod could \
             take their addresses: remove it, or list the subnets in tors"
        );
        leniency.tolerate(check_gateway(
            "ipam",
            addressing.gateway,
            addressing.ranges(),
        ))?;
        addressing.ignored = leniency.ignored.into_inner();
        Ok(addressing)
    }

    fn named_routers(&self) -> BTreeSet<IpAddr> {
        let ranges = self.ranges();
        let routes = self
            .routes
            .iter()
            .chain(ranges.iter().flat_map(|range| &range.routes));
        let gateways = ranges
            .iter()
            .map(|range| range.gateway)
            .chain(self.statics.iter().map(|ip| ip.gateway));
        routes
            .map(|route| route.gw)
            .chain(gateways)
            .chain([self.gateway])
            .flatten()
            .collect()
    }

    /// Every range that the config spells out, whichever node it is for.
    pub fn ranges(&self) -> Vec<&Range> {
        match &self.source {
            RangeSource::Ranges(ranges) => ranges.iter().collect(),
            RangeSource::Tors(tors) => tors.iter().flat_map(|tor| &tor.ranges).collect(),
            RangeSource::PfSubnets(_) => Vec::new(),
        }
    }
}

/// The three ways to name ranges.
#[derive(Clone, Debug)]
pub enum RangeSource {
    /// `range` and `ipRanges`: one address from each. Empty if there are only static addresses.
    Ranges(Vec<Range>),
    /// `tors`: one address from each range of the PF's ToR.
    Tors(Vec<Tor>),
    /// `pf_subnet`: one address from the PF's own subnet, in each of these families.
    PfSubnets(Vec<PfSubnet>),
}

/// A subnet, and the pods' part of it.
#[derive(Clone, Debug)]
pub struct Range {
    /// The subnet.
    pub subnet: IpNetwork,
    /// From the lowest address that a pod may get to the highest.
    pub bounds: Span,
    /// Addresses that pods do not get.
    pub exclude: Vec<Span>,
    /// The subnet's router.
    pub gateway: Option<IpAddr>,
    /// Routes for the range's pods.
    pub routes: Vec<Route>,
}

/// A top-of-rack switch: its ranges, and the conditions that must all hold for the ToR to be a PF's.
#[derive(Clone, Debug)]
pub struct Tor {
    /// The ToR's name in messages.
    pub name: String,
    /// The rail that the ToR serves, together with other racks' ToRs.
    pub rail: Option<String>,
    /// One or more ranges.
    pub ranges: Vec<Range>,
    /// The PF has one of these addresses. The default is the ToR's subnets, if the config gives no condition.
    pub pf_addresses: Vec<Span>,
    /// The PF has one of these names.
    pub pfs: Vec<String>,
    /// Every switch that the agent hears on the PF has one of these names, and the agent hears one.
    pub switches: Vec<String>,
    /// The node has one of these names.
    pub nodes: Vec<String>,
    /// The Node has all of these labels.
    pub node_labels: Labels,
}

impl Tor {
    /// Whether the ToR's conditions can tell a node's PFs apart.
    pub fn depends_on_pf(&self) -> bool {
        !(self.pf_addresses.is_empty() && self.pfs.is_empty() && self.switches.is_empty())
    }
}

/// How one family's range is found in a PF's own subnet.
#[derive(Clone, Debug)]
pub struct PfSubnet {
    /// The family.
    pub is_ipv4: bool,
    pub(crate) keys: OffsetKeys,
}

impl PfSubnet {
    pub(crate) fn path(&self) -> &'static str {
        if self.is_ipv4 {
            "ipam.pf_subnet.ipv4"
        } else {
            "ipam.pf_subnet.ipv6"
        }
    }

    pub(crate) fn bits(&self) -> u8 {
        if self.is_ipv4 { 32 } else { 128 }
    }
}

/// The gateway, unless its family differs from the subnet's.
pub(crate) fn in_family(gateway: Option<IpAddr>, subnet: IpNetwork) -> Option<IpAddr> {
    gateway.filter(|gateway| gateway.is_ipv4() == subnet.is_ipv4())
}

fn spans(list: &[Excluded]) -> Vec<Span> {
    list.iter().map(|entry| entry.0).collect()
}

fn plain_ranges(keys: &mut Keys, leniency: &Leniency) -> Result<Vec<Range>> {
    let bound = |key: &str, text: &Option<String>| {
        let Some(text) = text else {
            return Ok(None);
        };
        let parsed = match keys.range {
            Some(_) => parse_address(text).with_context(|| format!("ipam.{key} is {text:?}")),
            None => Err(anyhow!(
                "ipam.{key} is {text:?}, and ipam.range is missing: put it beside its range"
            )),
        };
        leniency.tolerate(parsed.map(AddressText))
    };
    let range_start = bound("range_start", &keys.range_start)?;
    let range_end = bound("range_end", &keys.range_end)?;
    let first = keys
        .range
        .map(|range| RangeKeys::bare(range, range_start, range_end));
    ranges(
        "ipam",
        first,
        std::mem::take(&mut keys.ip_ranges.0),
        leniency,
    )
}

fn ranges(
    path: &str,
    first: Option<RangeKeys>,
    more: Vec<RangeKeys>,
    leniency: &Leniency,
) -> Result<Vec<Range>> {
    let first = first.map(|keys| range(path, keys, leniency));
    let more = more
        .into_iter()
        .enumerate()
        .map(|(at, keys)| range(&format!("{path}.ipRanges[{at}]"), keys, leniency));
    first.into_iter().chain(more).collect()
}

fn range(path: &str, keys: RangeKeys, leniency: &Leniency) -> Result<Range> {
    let subnet = keys.range.subnet;
    let hosts = Span::hosts_of(subnet);
    let (start, end) = match keys.range.bounds {
        Some((start, end)) => (Some(("range", start)), Some(("range", end))),
        None => (
            keys.range_start.map(|start| ("range_start", start.0)),
            keys.range_end.map(|end| ("range_end", end.0)),
        ),
    };
    // A bound on the subnet's own first or last address stands for the nearest one that a host may have.
    let bound = |given: Option<(&str, IpAddr)>, lowest: IpAddr, highest: IpAddr| {
        let Some((key, address)) = given else {
            return Ok(None);
        };
        let allowed = (lowest..=highest)
            .contains(&address)
            .then(|| address.clamp(hosts.first(), hosts.last()));
        let remedy = || {
            format!(
                "{path}.{key} is \"{address}\": use an address of {subnet}, from {lowest} to {highest}"
            )
        };
        leniency.tolerate(allowed.with_context(remedy))
    };
    let first = bound(start, subnet.network(), hosts.last())?.unwrap_or(hosts.first());
    let last = bound(end, first, Span::from(subnet).last())?.unwrap_or(hosts.last());
    let mut range = Range {
        subnet,
        bounds: Span::new(first, last).unwrap_or(hosts),
        exclude: spans(&keys.exclude.0),
        gateway: keys.gateway.map(|gateway| gateway.0),
        routes: keys.routes.0,
    };
    leniency.tolerate(check_gateway(path, range.gateway, vec![&range]))?;
    range.gateway = in_family(range.gateway, subnet);
    Ok(range)
}

fn check_gateway(path: &str, gateway: Option<IpAddr>, ranges: Vec<&Range>) -> Result<()> {
    let (Some(gateway), Some(first)) = (gateway, ranges.first()) else {
        return Ok(());
    };
    ensure!(
        ranges
            .iter()
            .any(|range| range.subnet.is_ipv4() == gateway.is_ipv4()),
        "{path}.gateway is \"{gateway}\": use an address of the same family as {}",
        first.subnet
    );
    Ok(())
}

fn tors(list: Vec<TorKeys>) -> Result<Vec<Tor>> {
    let range_count = |keys: &TorKeys| usize::from(keys.range.is_some()) + keys.ip_ranges.0.len();
    let copied: usize = list
        .iter()
        .map(|keys| range_count(keys) * (keys.exclude.0.len() + keys.routes.0.len()))
        .sum();
    ensure!(
        copied <= MAX_COPIED_ENTRIES,
        "ipam.tors has {copied} exclusions and routes, counted once for each range of their ToR: use at most \
         {MAX_COPIED_ENTRIES}, by moving each to the range that it concerns"
    );
    list.into_iter().enumerate().map(tor).collect()
}

fn tor((index, keys): (usize, TorKeys)) -> Result<Tor> {
    let path = format!("ipam.tors[{index}]");
    let has_bounds = keys.range_start.is_some() || keys.range_end.is_some();
    let first = keys
        .range
        .map(|range| RangeKeys::bare(range, keys.range_start, keys.range_end));
    ensure!(
        first.is_some() || !(has_bounds || keys.ip_ranges.0.is_empty()),
        "{path}.range is missing: add the ToR's subnet, such as \"192.168.8.0/24\""
    );
    let mut ranges = ranges(
        &path,
        first,
        keys.ip_ranges.0,
        &Leniency::new(CompatMode::Railyard),
    )?;
    let gateway = keys.gateway.map(|gateway| gateway.0);
    check_gateway(&path, gateway, ranges.iter().collect())?;
    for range in &mut ranges {
        range.exclude.extend(spans(&keys.exclude.0));
        range.gateway = range.gateway.or(in_family(gateway, range.subnet));
        range.routes.extend(&keys.routes.0);
    }
    let mut pf_addresses = spans(&keys.pf_addresses);
    if pf_addresses.is_empty()
        && keys.pfs.is_empty()
        && keys.switches.is_empty()
        && keys.nodes.is_empty()
        && keys.node_labels.is_empty()
    {
        pf_addresses = ranges.iter().map(|range| range.subnet.into()).collect();
    }
    let switches = Vec::from_iter(keys.switches.iter().map(|name| name.trim().to_owned()));
    ensure!(
        !switches.contains(&String::new()),
        "{path}.switches has an empty name: write the switch's name as `railyard fabric` shows it"
    );
    let name = keys.name.unwrap_or(format!("tors[{index}]"));
    let rail = keys
        .rail
        .map(|rail| rail.trim().to_lowercase())
        .filter(|rail| !rail.is_empty());
    Ok(Tor {
        name,
        rail,
        ranges,
        pf_addresses,
        pfs: keys.pfs,
        switches,
        nodes: keys.nodes,
        node_labels: keys.node_labels,
    })
}

fn pf_subnets(keys: PfSubnetKeys) -> Result<Vec<PfSubnet>> {
    let mut families = Vec::new();
    for (is_ipv4, keys) in [(true, keys.ipv4), (false, keys.ipv6)] {
        let Some(keys) = keys else { continue };
        let family = PfSubnet { is_ipv4, keys };
        let keys = &family.keys;
        for (key, length) in [
            ("vf_prefix", keys.vf_prefix),
            ("rail_prefix", keys.rail_prefix),
        ] {
            if let Some(PrefixLength(prefix)) = length {
                ensure!(
                    prefix <= family.bits(),
                    "{}.{key} is {prefix}: write 1 to {}",
                    family.path(),
                    family.bits()
                );
            }
        }
        ensure!(
            keys.rail_prefix.is_none() || keys.gateway.is_some(),
            "{} has rail_prefix, and no router to the rail's other ports: add gateway",
            family.path()
        );
        families.push(family);
    }
    ensure!(
        !families.is_empty(),
        "ipam.pf_subnet names no family: add \"ipv4\": {{}}, \"ipv6\": {{}} or both"
    );
    Ok(families)
}
