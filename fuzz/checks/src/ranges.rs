//! Ranges, bounds, exclusions and offsets, from their spelling to the address that a pod gets.

use std::net::IpAddr;

use addresses::config::{
    AddressRequest, Addressing, CompatMode, IpamSection, parse_address, parse_cidr,
};
use addresses::plan::{ObservedNode, ObservedPf, Pool};
use addresses::set::{above, below, number_of};
use cni::Call;
use ipnetwork::IpNetwork;
use serde_json::json;

use crate::accepted;

/// The input's lines: a range, its start, its end, its gateway, a requested address, then exclusions.
///
/// If the first is `@` and an address of the PF, the bounds, the gateway and the exclusions are offsets in its subnet.
pub fn check(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else {
        return false;
    };
    let lines: Vec<&str> = text.split('\n').collect();
    let [range, start, end, gateway, requested, ref exclude @ ..] = lines[..] else {
        return false;
    };
    let exclude: Vec<&str> = exclude
        .iter()
        .copied()
        .filter(|line| !line.is_empty())
        .collect();
    let given = |text: &str| json!((!text.is_empty()).then_some(text));
    let mut ipam = json!({"range_start": given(start), "range_end": given(end), "gateway": given(gateway), "exclude": exclude});
    let pf = range.strip_prefix('@').and_then(|own| parse_cidr(own).ok());
    match pf {
        Some(own) => {
            ipam = json!({"pf_subnet": {if own.is_ipv4() { "ipv4" } else { "ipv6" }: ipam}})
        }
        None => ipam["range"] = json!(range),
    }
    let config =
        json!({"name": "rail", "ipam": ipam, "runtimeConfig": {"ips": [given(requested)]}});
    let Some(call) = accepted(Call::from_config("", config.to_string().into())) else {
        return false;
    };
    let Some(addressing) = accepted(
        IpamSection::read(&call.config, CompatMode::Railyard).and_then(IpamSection::addressing),
    ) else {
        return false;
    };
    let host = host(Vec::from_iter(pf));
    let Some(pools) = accepted(addressing.pools(&host)) else {
        return false;
    };

    let written = Written::read(pf, [range, start, end, gateway], &exclude);
    for address in written.edges() {
        assert_eq!(
            pools[0].usable.contains(address),
            written.leaves(address),
            "{address}"
        );
    }
    let Some(request) = accepted(ipam_whereabouts_rs::parse_request(&call)) else {
        return false;
    };
    let wanted = request.addresses.first().map(|requested| requested.address);
    let chosen = planned(&addressing, &request, &host);
    assert_eq!(
        chosen.is_some(),
        wanted.is_none_or(|address| written.leaves(address))
    );
    for &(_, address) in chosen.iter().flatten() {
        assert!(
            written.leaves(address) && wanted.is_none_or(|wanted| wanted == address),
            "{address}"
        );
    }
    chosen.is_some()
}

/// A node whose one PF has these addresses.
pub(crate) fn host(addresses: Vec<IpNetwork>) -> ObservedNode {
    let own = addresses.iter().map(IpNetwork::ip).collect();
    let pf = ObservedPf {
        names: vec!["rail0".into()],
        addresses,
        vf_index: Some(1),
        switches: vec!["leaf-a".into()],
    };
    ObservedNode {
        node: "node-a".into(),
        addresses: own,
        pf: Some(pf),
        labels: [("rack".into(), "7".into())].into(),
    }
}

/// The addresses that an ADD could give: the one requested, or the first, middle and last of a pool.
pub(crate) fn planned(
    addressing: &Addressing,
    request: &AddressRequest,
    host: &ObservedNode,
) -> Option<Vec<(Pool, IpAddr)>> {
    let plan = accepted(addressing.plan(accepted(addressing.pools(host))?, request, host))?;
    let mut chosen = Vec::new();
    for want in plan.wants {
        let size = want.pool.usable.size();
        let drawn = [0, size / 2, size.wrapping_sub(1)]
            .map(|position| want.requested.or(want.pool.usable.pick(position)));
        assert!(drawn.iter().all(|address| address.is_some() == (size > 0)));
        chosen.extend(
            drawn
                .into_iter()
                .flatten()
                .map(|address| (want.pool.clone(), address)),
        );
    }
    Some(chosen)
}

/// A range that the plugin has accepted, read again in the plainest way.
struct Written {
    subnet: (IpAddr, IpAddr),
    bounds: (IpAddr, IpAddr),
    holes: Vec<(IpAddr, IpAddr)>,
}

fn ends_of(subnet: IpNetwork) -> (IpAddr, IpAddr) {
    let host_bits = if subnet.is_ipv4() { 32 } else { 128 } - u32::from(subnet.prefix());
    let mask = u128::MAX.checked_shr(128 - host_bits).unwrap_or(0);
    let first = below(subnet.ip(), number_of(subnet.ip()) & mask).unwrap();
    (first, above(first, mask).unwrap())
}

impl Written {
    fn read(
        pf: Option<IpNetwork>,
        [range, start, end, gateway]: [&str; 4],
        exclude: &[&str],
    ) -> Self {
        let (start, end, cidr) = match range.split_once('-').filter(|_| pf.is_none()) {
            Some((first, cidr)) => (first, cidr.split_once('/').unwrap().0, cidr),
            None => (start, end, range),
        };
        let subnet @ (first, last) = ends_of(pf.unwrap_or_else(|| parse_cidr(cidr).unwrap()));
        let at = |text: &str| match (pf, text.trim().parse::<i128>()) {
            (None, _) => parse_address(text).ok(),
            (Some(_), Ok(offset @ 0..)) => above(first, offset.unsigned_abs()),
            (Some(_), Ok(offset)) => below(last, offset.unsigned_abs() - 1),
            (Some(_), Err(_)) => None,
        };
        let hole = |text: &&str| match text.split_once(if pf.is_some() { ".." } else { "-" }) {
            Some((first, last)) => (at(first).unwrap(), at(last).unwrap()),
            None => {
                at(text).map_or_else(|| ends_of(parse_cidr(text).unwrap()), |only| (only, only))
            }
        };
        let in_use = at(gateway)
            .into_iter()
            .chain(pf.map(|own| own.ip()))
            .map(|address| (address, address));
        let bounds = (at(start).unwrap_or(first), at(end).unwrap_or(last));
        Self {
            subnet,
            bounds,
            holes: exclude.iter().map(hole).chain(in_use).collect(),
        }
    }

    fn leaves(&self, address: IpAddr) -> bool {
        let (first, last) = self.subnet;
        let is_in = |(first, last): (IpAddr, IpAddr)| first <= address && address <= last;
        let is_an_end =
            (address == first || address == last) && number_of(last) - number_of(first) > 1;
        is_in(self.subnet)
            && is_in(self.bounds)
            && !is_an_end
            && !self.holes.iter().copied().any(is_in)
    }

    /// Each address at which the answer can change, with its neighbours.
    fn edges(&self) -> impl Iterator<Item = IpAddr> {
        let ends = self
            .holes
            .iter()
            .chain([&self.subnet, &self.bounds])
            .flat_map(|&(first, last)| [first, last]);
        ends.flat_map(|end| [below(end, 1), Some(end), above(end, 1)])
            .flatten()
    }
}
