//! Decides where each of an interface's routes belongs: in the interface's tables, in `main`, or in both.

use anyhow::{Result, bail};
use ipnetwork::IpNetwork;
use netlink::{DEFAULT_IPV6_PRIORITY, Protocol, Route, RouteKind};

use super::rail::{Rail, default_destination, link_local_route};
use super::subnet::Subnet;
use super::{copy_into, pod_network};
use crate::config::Unbound;
use crate::observe::ObservedPod;

/// Every route that the interface should have, in `main` and in its tables.
pub fn wanted(rail: &Rail<'_>, subnets: &[Subnet], observed: &ObservedPod) -> Result<Vec<Route>> {
    let config = &rail.request.config;
    let pod_defaults = pod_network::default_routes(observed);
    let (kept, moved): (Vec<&Route>, Vec<&Route>) = rail
        .routes
        .iter()
        .partition(|route| stays_in_main(rail, subnets, &pod_defaults, route));
    let mark = |route: &Route| {
        if route.protocol.is_ours() {
            route.protocol
        } else {
            Protocol::RAILYARD_MOVED
        }
    };
    let marked: Vec<(&Route, Protocol)> = (kept.iter().map(|&route| (route, Protocol::RAILYARD)))
        .chain(moved.iter().map(|&route| (route, mark(route))))
        .collect();

    let mut routes: Vec<Route> = kept.into_iter().cloned().collect();
    for subnet in subnets {
        routes.extend(table_routes(rail, subnet, &marked));
    }
    if config.adds_source_hints {
        routes.extend(source_hints(rail, subnets));
    }
    if config.unbound == Unbound::Rail {
        routes.extend(remote_routes(rail, subnets)?);
    }
    Ok(routes)
}

fn stays_in_main(
    rail: &Rail<'_>,
    subnets: &[Subnet],
    pod_defaults: &[&Route],
    route: &Route,
) -> bool {
    let config = &rail.request.config;
    let is_same_family = |other: IpNetwork| other.is_ipv4() == route.destination.is_ipv4();
    if rail.is_railyard && !subnets.iter().any(|subnet| is_same_family(subnet.prefix)) {
        return true;
    }
    if config.adds_source_hints
        && subnets
            .iter()
            .any(|subnet| subnet.prefix == route.destination)
    {
        return false;
    }
    match config.unbound {
        Unbound::Rail => {
            !route.is_default()
                || !pod_defaults
                    .iter()
                    .any(|pod| is_same_family(pod.destination))
        }
        // Upstream keeps what has link scope, which no IPv6 route has.
        Unbound::Eth0 => {
            config.adds_source_hints && route.is_direct() && route.destination.is_ipv4()
        }
    }
}

fn table_routes(rail: &Rail<'_>, subnet: &Subnet, marked: &[(&Route, Protocol)]) -> Vec<Route> {
    let table = subnet.table;
    let own = marked
        .iter()
        .filter(|(route, _)| belongs(rail, subnet, route));
    let mut routes: Vec<Route> = own
        .map(|&(route, mark)| with_result_mtu(rail, copy_into(table, mark, route)))
        .collect();

    let everywhere = default_destination(subnet.prefix);
    let default = Route {
        table,
        ..rail.route_to(everywhere, subnet.gateway)
    };
    if rail.is_railyard && subnet.is_gateway_configured && subnet.gateway.is_some() {
        for route in &mut routes {
            if route.is_default() && route.gateway.is_some() {
                route.gateway = subnet.gateway;
            }
        }
    }
    // Upstream lets a moved default route replace its own only if their metrics are equal.
    let replaces = |route: &Route| {
        rail.is_railyard || route.identity().priority == default.identity().priority
    };
    if (subnet.gateway.is_some() || subnet.has_direct_default)
        && !routes
            .iter()
            .any(|route| route.is_default() && replaces(route))
    {
        routes.push(default);
    }
    if subnet.prefix.is_ipv6() {
        routes.push(link_local_route(rail.link, table));
    }
    // Needed even with a gateway: when the link goes down, the kernel removes every other route of the table.
    if rail.is_railyard {
        routes.push(Route {
            table,
            priority: Some(u32::MAX),
            kind: RouteKind::UNREACHABLE,
            link: None,
            ..rail.route_to(everywhere, None)
        });
    }
    routes
}

fn belongs(rail: &Rail<'_>, subnet: &Subnet, route: &Route) -> bool {
    if route.destination.is_ipv4() != subnet.prefix.is_ipv4() {
        return false;
    }
    let inside = |ip| subnet.prefix.contains(ip);
    if rail.is_railyard {
        return route
            .gateway
            .is_none_or(|ip| inside(ip) || !rail.has_subnet_of(ip));
    }
    match (route.source, route.gateway) {
        (None, None) => true,
        (source, gateway) => source.is_some_and(inside) || gateway.is_some_and(inside),
    }
}

/// The kernel hides the MTU of an IPv6 route that is joined with another link's, so the MTU comes from the result.
fn with_result_mtu(rail: &Rail<'_>, mut route: Route) -> Route {
    let mut listed = rail.request.routes.iter();
    if route.destination.is_ipv6()
        && let Some(listed) =
            listed.find(|listed| listed.dst == route.destination && listed.gw == route.gateway)
    {
        route.mtu = route.mtu.or(listed.mtu);
        route.advmss = route.advmss.or(listed.advmss);
    }
    route
}

/// The last address of a subnet wins: in IPv4 because its route is prepended, in IPv6 by the lower metric of a later table.
fn source_hints(rail: &Rail<'_>, subnets: &[Subnet]) -> Vec<Route> {
    let hint = |subnet: &Subnet| {
        let priority = DEFAULT_IPV6_PRIORITY.saturating_sub(subnet.table).max(1);
        Route {
            source: subnet.addresses.last().copied(),
            priority: subnet.prefix.is_ipv6().then_some(priority),
            ..rail.route_to(subnet.prefix, None)
        }
    };
    subnets.iter().map(hint).collect()
}

/// The table's number is the metric, so that rails which list the same prefix neither clash nor share its traffic.
fn remote_routes(rail: &Rail<'_>, subnets: &[Subnet]) -> Result<Vec<Route>> {
    let mut routes = Vec::new();
    for &prefix in &rail.request.config.remote_prefixes {
        let family = || {
            subnets
                .iter()
                .filter(|subnet| subnet.prefix.is_ipv4() == prefix.is_ipv4())
        };
        // One list serves every rack, so it may hold the pod's own subnet.
        let is_local = |subnet: &Subnet| {
            subnet.prefix.contains(prefix.ip()) && subnet.prefix.prefix() <= prefix.prefix()
        };
        if family().next().is_none() || family().any(is_local) {
            continue;
        }
        let Some(subnet) = family().find(|subnet| subnet.gateway.is_some()) else {
            bail!(
                "remotePrefixes has {prefix}, but {} has no gateway to it: add one to gateways or the ipam",
                rail.name
            );
        };
        routes.push(Route {
            priority: Some(subnet.table),
            ..rail.route_to(prefix, subnet.gateway)
        });
    }
    Ok(routes)
}
