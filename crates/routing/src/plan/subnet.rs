//! Groups an interface's addresses by table, and chooses each group's gateway.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use ipnetwork::IpNetwork;
use model::subnet_of;

use super::rail::Rail;
use crate::owned::OwnedRules;

/// The addresses that share a table: all those of one subnet, or a single address in upstream's mode.
#[derive(Clone, Debug)]
pub struct Subnet {
    pub prefix: IpNetwork,
    pub addresses: Vec<IpAddr>,
    pub table: u32,
    pub gateway: Option<IpAddr>,
    /// Whether the gateway is from the config, and so overrides the result's.
    pub is_gateway_configured: bool,
    /// Whether the table's default route leads straight onto the link, as upstream's does for a gateway of zeros.
    pub has_direct_default: bool,
}

/// Groups the interface's addresses, and gives each group a table and a gateway.
pub fn group_addresses(rail: &Rail<'_>, owned: &OwnedRules<'_>) -> Result<Vec<Subnet>> {
    let config = &rail.request.config;
    let mut subnets: Vec<Subnet> = Vec::new();
    for ip in &rail.ips {
        let prefix = subnet_of(ip.address);
        let address = ip.address.ip();
        let shared = subnets.iter_mut().find(|subnet| {
            subnet.addresses.contains(&address) || (rail.is_railyard && subnet.prefix == prefix)
        });
        if let Some(subnet) = shared {
            subnet.addresses.push(address);
            subnet.gateway = subnet.gateway.or(ip.gateway);
        } else {
            subnets.push(Subnet {
                prefix,
                addresses: vec![address],
                table: config.table.unwrap_or_default(),
                gateway: ip.gateway,
                is_gateway_configured: false,
                has_direct_default: false,
            });
        }
    }
    if config.table.is_none() {
        let tables = owned.tables(subnets.len(), config.compat_mode);
        for (subnet, table) in subnets.iter_mut().zip(tables) {
            subnet.table = table;
            choose_gateway(rail, subnet)?;
        }
    }
    Ok(subnets)
}

/// Prefers the config's gateway, then the address's, then that of one of the link's routes.
fn choose_gateway(rail: &Rail<'_>, subnet: &mut Subnet) -> Result<()> {
    let configured = configured_gateway(rail, subnet.prefix);
    let routed = routed_gateway(rail, subnet.prefix);
    // Upstream takes no gateway from the routes.
    let fallback = if rail.is_railyard { routed } else { None };
    subnet.is_gateway_configured = configured.is_some();
    subnet.gateway = match configured.or(subnet.gateway) {
        Some(gateway) if gateway.is_unspecified() => {
            subnet.has_direct_default = !rail.is_railyard;
            fallback
        }
        Some(gateway) if subnet.is_gateway_configured => {
            ensure_usable(rail, subnet, gateway, "gateways has")?;
            Some(gateway)
        }
        // If the result's gateway cannot be a router, the link's own routes may name a usable gateway.
        Some(gateway) => {
            match ensure_usable(rail, subnet, gateway, "prevResult.ips has the gateway") {
                Ok(()) => Some(gateway),
                Err(error) => Some(routed.filter(|routed| *routed != gateway).ok_or(error)?),
            }
        }
        None => fallback,
    };
    Ok(())
}

/// The gateway of the link's widest route, among those that can serve this subnet.
fn routed_gateway(rail: &Rail<'_>, prefix: IpNetwork) -> Option<IpAddr> {
    let serves = |gateway: IpAddr| {
        gateway.is_ipv4() == prefix.is_ipv4()
            && (prefix.contains(gateway) || !rail.has_subnet_of(gateway))
    };
    let routed = rail
        .routes
        .iter()
        .filter(|route| route.gateway.is_some_and(serves));
    routed
        .min_by_key(|route| {
            (
                route.destination.prefix(),
                route.identity().priority,
                route.gateway,
            )
        })?
        .gateway
}

/// One list can serve every rail, so a gateway of some other subnet is a mistake only if this subnet has none.
fn configured_gateway(rail: &Rail<'_>, prefix: IpNetwork) -> Option<IpAddr> {
    let gateways = rail.request.config.gateways.iter().copied();
    let mut listed = gateways.filter(|gateway| gateway.is_ipv4() == prefix.is_ipv4());
    if !rail.is_railyard {
        return listed.next();
    }
    let mut outside = listed
        .clone()
        .filter(|&gateway| !rail.has_subnet_of(gateway));
    listed
        .find(|&gateway| prefix.contains(gateway))
        .or_else(|| outside.clone().find(|&gateway| rail.reaches(gateway)))
        .or_else(|| outside.next())
}

fn ensure_usable(rail: &Rail<'_>, subnet: &Subnet, gateway: IpAddr, origin: &str) -> Result<()> {
    let name = rail.name;
    let prefix = subnet.prefix;
    ensure!(
        gateway.is_ipv4() == prefix.is_ipv4() && rail.reaches(gateway),
        "{origin} {gateway}, which is outside {name}'s subnet {prefix}: name the router in that subnet"
    );
    ensure!(
        !rail.ips.iter().any(|ip| ip.address.ip() == gateway),
        "{origin} {gateway}, which is {name}'s own address: name the router of {prefix}, and exclude it from the range"
    );
    // The kernel refuses a broadcast gateway only in `main`.
    ensure!(
        prefix.is_ipv6() || prefix.prefix() >= 31 || gateway != prefix.broadcast(),
        "{origin} {gateway}, which is the broadcast address of {prefix}: name its router"
    );
    Ok(())
}
