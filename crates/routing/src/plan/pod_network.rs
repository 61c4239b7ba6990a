//! Keeps traffic from `eth0`'s addresses on `eth0`, although `main` has routes through the rails.
//!
//! One table per pod holds a copy of `eth0`'s routes. Each ADD updates the table, and the last DEL removes it.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink::{Protocol, Route, Rule};

use super::copy_into;
use super::rail::{default_destination, link_local_route};
use crate::change::{self, Change};
use crate::config::RoutingConfig;
use crate::observe::{ObservedLink, ObservedPod, RulesAndRoutes, is_link_local};
use crate::owned::{POD_NETWORK_PRIORITY, is_pod_network_rule};

/// Far from the rails' tables, so that their numbers do not shift.
const USUAL_TABLE: u32 = 32765;
/// The metric that marks a default route as inferred rather than copied, because `eth0` had none left in `main`.
const INFERRED_PRIORITY: u32 = u32::MAX - 1;

pub fn guard(observed: &ObservedPod, config: &RoutingConfig) -> Vec<Change> {
    let Some(link) = &observed.pod_link else {
        return Vec::new();
    };
    let table = table_in_use(observed).unwrap_or_else(|| free_table(observed, config.table));
    let originals = observed
        .main_routes_of(link)
        .filter(|route| !route.is_default())
        .chain(default_routes(observed));
    let inferred = without_default(observed)
        .filter_map(|address| inferred_default(observed, config, link, address));
    let copies: Vec<Route> = originals
        .cloned()
        .chain(inferred)
        .map(|route| copy_into(table, Protocol::RAILYARD, &route))
        .collect();

    let mut wanted = RulesAndRoutes::default();
    for address in link
        .addresses
        .iter()
        .filter(|address| address.is_global)
        .map(|address| address.address.ip())
    {
        let routes: Vec<&Route> = copies
            .iter()
            .filter(|route| route.destination.is_ipv6() == address.is_ipv6())
            .collect();
        if !routes.is_empty() {
            let rule = Rule::new(address.is_ipv6(), POD_NETWORK_PRIORITY, table);
            wanted.rules.push(Rule {
                source: Some(address.into()),
                ..rule
            });
            wanted.routes.extend(routes.into_iter().cloned());
            wanted.routes.extend(
                address
                    .is_ipv6()
                    .then(|| link_local_route(link.index, table)),
            );
        }
    }
    change::between(&present(observed, table), &wanted)
}

/// One address of `eth0` for each family in which `eth0` has no default route. Multus removes that route before the
/// rails are added, if the pod asks for its default route on a rail.
fn without_default(observed: &ObservedPod) -> impl Iterator<Item = IpNetwork> {
    let own = observed.pod_link.iter().flat_map(|link| &link.addresses);
    let defaults = default_routes(observed);
    let first_of = move |is_ipv4| {
        own.clone()
            .find(|own| own.is_global && own.address.is_ipv4() == is_ipv4)
    };
    let firsts = [true, false]
        .into_iter()
        .filter_map(first_of)
        .map(|own| own.address);
    firsts.filter(move |address| {
        defaults
            .iter()
            .all(|route| route.destination.is_ipv4() != address.is_ipv4())
    })
}

/// A default route for `eth0` in the family of `address`. The gateway is the config's, else that of `eth0`'s widest
/// route, else the only host to which `eth0` has a route, as on Calico.
fn inferred_default(
    observed: &ObservedPod,
    config: &RoutingConfig,
    link: &ObservedLink,
    address: IpNetwork,
) -> Option<Route> {
    let routes: Vec<&Route> = observed
        .main_routes_of(link)
        .filter(|route| route.destination.is_ipv4() == address.is_ipv4())
        .collect();
    let is_reached = |gateway: &IpAddr| {
        gateway.is_ipv4() == address.is_ipv4()
            && (is_link_local(*gateway)
                || routes
                    .iter()
                    .any(|route| route.is_direct() && route.destination.contains(*gateway)))
    };
    let widest = routes
        .iter()
        .filter(|route| route.gateway.is_some())
        .min_by_key(|route| route.destination.prefix());
    let is_to_a_host = |route: &&&Route| {
        route.is_direct()
            && route.destination == route.destination.ip().into()
            && !link.has(route.destination.ip())
    };
    let hosts: Vec<IpAddr> = routes
        .iter()
        .filter(is_to_a_host)
        .map(|route| route.destination.ip())
        .collect();
    let (gateway, is_onlink) = match (
        config.pod_gateways.iter().copied().find(is_reached),
        widest,
        &hosts[..],
    ) {
        (Some(gateway), ..) | (None, None, &[gateway]) => (Some(gateway), false),
        (None, widest, _) => (widest?.gateway, widest?.is_onlink),
    };
    Some(Route {
        gateway,
        is_onlink,
        priority: Some(INFERRED_PRIORITY),
        ..Route::new(default_destination(address), link.index)
    })
}

/// Warns of each address of `eth0` whose replies to other subnets follow `main`, because no router is known.
pub fn warnings(observed: &ObservedPod, config: &RoutingConfig) -> Vec<String> {
    let Some(link) = observed
        .pod_link
        .as_ref()
        .filter(|_| config.guards_pod_network())
    else {
        return Vec::new();
    };
    let unguarded = without_default(observed)
        .filter(|&address| inferred_default(observed, config, link, address).is_none());
    let warning = |address: IpNetwork| {
        format!(
            "eth0 has no default route, and no route that names its router, so replies from {} may leave by a rail: \
             name that router in podGateways",
            address.ip()
        )
    };
    unguarded.map(warning).collect()
}

pub fn release(observed: &ObservedPod) -> Vec<Change> {
    change::between(
        &present(observed, table_in_use(observed).unwrap_or(USUAL_TABLE)),
        &RulesAndRoutes::default(),
    )
}

/// `eth0`'s default routes. Where Multus has since given `main`'s to a rail, Railyard's copies still count.
pub fn default_routes(observed: &ObservedPod) -> Vec<&Route> {
    let Some(link) = &observed.pod_link else {
        return Vec::new();
    };
    let mut defaults: Vec<&Route> = observed
        .main_routes_of(link)
        .filter(|route| route.is_default())
        .collect();
    let in_main: Vec<_> = defaults.iter().map(|route| route.destination).collect();
    let table = table_in_use(observed);
    defaults.extend(observed.routing.routes.iter().filter(|route| {
        let is_copy = Some(route.table) == table
            && route.protocol.is_ours()
            && route.priority != Some(INFERRED_PRIORITY);
        is_copy && route.is_default() && !in_main.contains(&route.destination)
    }));
    defaults
}

fn table_in_use(observed: &ObservedPod) -> Option<u32> {
    observed
        .routing
        .rules
        .iter()
        .find(|rule| is_pod_network_rule(rule))
        .map(|rule| rule.table)
}

fn free_table(observed: &ObservedPod, configured: Option<u32>) -> u32 {
    let RulesAndRoutes { rules, routes } = &observed.routing;
    let filled = routes
        .iter()
        .filter(|route| !route.protocol.is_ours())
        .map(|route| route.table);
    let taken: HashSet<u32> = rules
        .iter()
        .map(|rule| rule.table)
        .chain(filled)
        .chain(configured)
        .collect();
    (USUAL_TABLE..)
        .find(|table| !taken.contains(table))
        .unwrap_or(USUAL_TABLE)
}

fn present(observed: &ObservedPod, table: u32) -> RulesAndRoutes {
    let RulesAndRoutes { rules, routes } = &observed.routing;
    RulesAndRoutes {
        rules: rules
            .iter()
            .filter(|rule| is_pod_network_rule(rule))
            .cloned()
            .collect(),
        routes: routes
            .iter()
            .filter(|route| route.table == table && route.protocol.is_ours())
            .cloned()
            .collect(),
    }
}
