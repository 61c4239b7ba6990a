//! The IPAM's addresses and routes, on the pod's link.

use anyhow::{Context, Result, ensure};
use cni::{Code, Ipam, NetworkResult};
use netlink::{Errno, Link, MAIN_TABLE, Netlink, Route, Sysctl, errno_of};
use vf::Failures;

const LINK_SCOPE: u8 = 253;

/// Asks the IPAM, if there is one.
pub async fn take(ipam: Option<&Ipam>) -> Result<NetworkResult> {
    let Some(ipam) = ipam else { return Ok(NetworkResult::default()) };
    let granted = ipam.add().await?;
    if granted.ips.is_empty() {
        let message =
            format!("{} gave no address: give it a range, or remove ipam for a link without one", ipam.name());
        return Err(Code::INVALID_CONFIG.error(message));
    }
    Ok(NetworkResult { interfaces: Vec::new(), ..granted })
}

/// Sets the link's sysctls. It must run in the pod's namespace.
pub fn tune(link: &str, granted: &NetworkResult, ignores_advertisements: bool) -> Result<()> {
    // With these the kernel announces the addresses again whenever carrier returns.
    Sysctl::Ipv4("arp_notify").write(link, 1)?;
    // The kernel may lack IPv6, or optimistic duplicate detection.
    for name in ["ndisc_notify", "optimistic_dad"] {
        _ = Sysctl::Ipv6(name).write(link, 1);
    }
    // A ToR's advertisement would add an address that no rule covers, and could take the pod's default route.
    if ignores_advertisements && !granted.ips.is_empty() {
        _ = Sysctl::Ipv6("accept_ra").write(link, 0);
    }
    if granted.ips.iter().any(|ip| ip.address.is_ipv6()) {
        Sysctl::Ipv6("disable_ipv6").write(link, 0)?;
        Sysctl::Ipv6("keep_addr_on_down").write(link, 1)?;
    }
    Ok(())
}

pub fn apply(pod: &Netlink, link: &Link, granted: &NetworkResult) -> Result<()> {
    for ip in &granted.ips {
        pod.add_address(link.index, ip.address)?;
    }
    for route in &granted.routes {
        let is_direct = route.scope.is_some_and(|scope| scope >= LINK_SCOPE);
        let route = Route {
            gateway: route.gw.or(granted.gateway_for(route.dst).filter(|_| !is_direct)),
            table: route.table.unwrap_or(MAIN_TABLE),
            priority: route.priority,
            scope: route.scope,
            mtu: route.mtu,
            advmss: route.advmss,
            ..Route::new(route.dst, link.index)
        };
        match pod.add_route(&route) {
            Err(error) if errno_of(&error) == Some(Errno::EEXIST) => {}
            added => added.context("the IPAM's routes do not fit its addresses")?,
        }
    }
    Ok(())
}

/// Fails for each address and route of the chain's result that the link has lost.
///
/// A later plugin may have moved a route to another table, and one through another subnet's gateway is not this link's.
pub fn verify(pod: &Netlink, link: &Link, result: &NetworkResult, ips: &[cni::IpConfig]) -> Result<()> {
    let (addresses, routes) = (pod.addresses_of(link.index)?, pod.routes()?);
    let has_address = |ip: &cni::IpConfig| {
        ensure!(addresses.iter().any(|held| held.address == ip.address), "{} has lost {}", link.name, ip.address);
        Ok(())
    };
    let has_route = |wanted: &cni::Route| {
        let is_it = |route: &Route| {
            route.link == Some(link.index)
                && (route.destination.network(), route.destination.prefix())
                    == (wanted.dst.network(), wanted.dst.prefix())
        };
        ensure!(routes.iter().any(is_it), "{} has lost its route to {}", link.name, wanted.dst);
        Ok(())
    };
    let is_ours = |route: &&cni::Route| match route.gw.or(result.gateway_for(route.dst)) {
        Some(gateway) => ips.iter().any(|ip| ip.address.contains(gateway)),
        None => ips.len() == result.ips.len(),
    };
    let mut failures = Failures::default();
    for outcome in ips.iter().map(has_address).chain(result.routes.iter().filter(is_ours).map(has_route)) {
        failures.note(outcome);
    }
    failures.finish()
}
