//! Keeps traffic from `eth0`'s addresses on `eth0`, although `main` has routes through the rails.
//!
//! One table per pod holds a copy of `eth0`'s routes. Each ADD updates the table, and the last DEL removes it.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink::{Protocol, Route, Rule};

use super::copy_into;
use super::rail::{default_destination, link_local_route};
use crate::change::{self, RoutingChange};
use crate::config::RoutingConfig;
use crate::observe::{ObservedLink, ObservedPod, RulesAndRoutes, is_link_local};
use crate::owned::{POD_NETWORK_PRIORITY, is_pod_network_rule, pod_network_table};

/// Far from the rails' tables, so that their numbers do not shift.
const USUAL_TABLE: u32 = 32765;
/// The metric that marks a default route as inferred rather than copied, because `eth0` had none left in `main`.
const INFERRED_PRIORITY: u32 = u32::MAX - 1;

pub fn guard(observed: &ObservedPod, config: &RoutingConfig) -> Vec<RoutingChange> {
    let Some(link) = &observed.pod_link else {
        return Vec::new();
    };
    let table = pod_network_table(observed).unwrap_or_else(|| free_table(observed, config.table));
    let originals = observed
        .main_routes_of(link)
        .filter(|route| !route.is_default())
        .chain(default_routes(observed));
    let inferred = without_default(observed, link)
        .filter_map(|address| inferred_default(observed, config, link, address));
    let copies: Vec<Route> = originals
        .cloned()
        .chain(inferred)
        .map(|route| copy_into(table, Protocol::RAILYARD, &route))
        .collect();

    let mut wanted = RulesAndRoutes::default();
    for address in link.global_addresses() {
        let is_same_family = |route: &Route| route.destination.is_ipv6() == address.is_ipv6();
        if !copies.iter().any(is_same_family) {
            continue;
        }
        wanted.rules.push(Rule {
            source: Some(address.ip().into()),
            ..Rule::new(address.is_ipv6(), POD_NETWORK_PRIORITY, table)
        });
        wanted
            .routes
            .extend(copies.iter().filter(|route| is_same_family(route)).cloned());
        if address.is_ipv6() {
            wanted.routes.push(link_local_route(link.index, table));
        }
    }
    change::between(&present(observed, table), &wanted)
}

/// One address of `eth0` for each family in which `eth0` has no default route. Multus removes that route before the
/// rails are added, if the pod asks for its default route on a rail.
fn without_default(observed: &ObservedPod, link: &ObservedLink) -> impl Iterator<Item = IpNetwork> {
    let defaults = default_routes(observed);
    let ipv4 = link.global_addresses().find(IpNetwork::is_ipv4);
    let ipv6 = link.global_addresses().find(IpNetwork::is_ipv6);
    ipv4.into_iter().chain(ipv6).filter(move |address| {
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
    let hosts: Vec<IpAddr> = routes
        .iter()
        .filter(|route| route.is_direct() && route.destination == route.destination.ip().into())
        .map(|route| route.destination.ip())
        .filter(|host| !link.has(*host))
        .collect();

    let mut default = Route::new(default_destination(address), link.index);
    default.priority = Some(INFERRED_PRIORITY);
    if let Some(gateway) = config.pod_gateways.iter().copied().find(is_reached) {
        default.gateway = Some(gateway);
    } else if let Some(widest) = widest {
        default.gateway = widest.gateway;
        default.is_onlink = widest.is_onlink;
    } else if let [host] = hosts[..] {
        default.gateway = Some(host);
    } else {
        return None;
    }
    Some(default)
}

/// Warns of each address of `eth0` whose replies to other subnets follow `main`, because no router is known.
pub fn warnings(observed: &ObservedPod, config: &RoutingConfig) -> Vec<String> {
    let mut warnings = Vec::new();
    if config.guards_pod_network()
        && let Some(link) = &observed.pod_link
    {
        for address in without_default(observed, link) {
            if inferred_default(observed, config, link, address).is_none() {
                warnings.push(format!(
                    "eth0 has no default route, and no route that names its router, so replies \
                     from {} may leave by a rail: name that router in podGateways",
                    address.ip()
                ));
            }
        }
    }
    warnings
}

pub fn release(observed: &ObservedPod) -> Vec<RoutingChange> {
    let table = pod_network_table(observed).unwrap_or(USUAL_TABLE);
    change::between(&present(observed, table), &RulesAndRoutes::default())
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
    let table = pod_network_table(observed);
    defaults.extend(observed.routing.routes.iter().filter(|route| {
        let is_copy = Some(route.table) == table
            && route.protocol.is_ours()
            && route.priority != Some(INFERRED_PRIORITY);
        is_copy && route.is_default() && !in_main.contains(&route.destination)
    }));
    defaults
}

fn free_table(observed: &ObservedPod, configured: Option<u32>) -> u32 {
    let in_rules = observed.routing.rules.iter().map(|rule| rule.table);
    let taken: HashSet<u32> = in_rules
        .chain(observed.routing.foreign_tables())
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
