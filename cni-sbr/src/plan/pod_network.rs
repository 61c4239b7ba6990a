//! Keeps what comes from `eth0`'s addresses on `eth0`, although `main` has routes through the rails.
//!
//! A pod has one such table, a copy of `eth0`'s routes. Each ADD brings it up to date, and the last DEL removes it.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use netlink::{Protocol, Route, Rule};

use super::copy_into;
use super::rail::{everywhere, link_local_route};
use crate::change::{self, Change};
use crate::claim::{POD_NETWORK_PRIORITY, is_pod_network_rule};
use crate::config::Config;
use crate::observe::{Interface, Observed, Routing, is_link_local};

/// Far from the rails' tables, whose numbers it must not shift.
const USUAL_TABLE: u32 = 32765;
/// Marks a default route that is no copy, since `eth0` had none left in `main`.
const INFERRED_PRIORITY: u32 = u32::MAX - 1;

pub fn guard(observed: &Observed, config: &Config) -> Vec<Change> {
    let Some(link) = &observed.pod_link else {
        return Vec::new();
    };
    let table = table_in_use(observed).unwrap_or_else(|| free_table(observed, config.table));
    let originals = observed
        .main_routes_of(link)
        .filter(|route| !route.is_default())
        .chain(default_routes(observed));
    let inferred =
        without_default(observed).filter_map(|like| inferred_default(observed, config, link, like));
    let copies: Vec<Route> = originals
        .cloned()
        .chain(inferred)
        .map(|route| copy_into(table, Protocol::RAILYARD, &route))
        .collect();

    let mut wanted = Routing::default();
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

/// One of `eth0`'s addresses for each family in which it has no default route. Multus removes that route before the
/// rails are added, if one of them is to have it.
fn without_default(observed: &Observed) -> impl Iterator<Item = IpNetwork> {
    let (own, defaults) = (
        observed.pod_link.iter().flat_map(|link| &link.addresses),
        default_routes(observed),
    );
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

/// By the config's router; else that of `eth0`'s widest route; else the one host that it has a route to, as on Calico.
fn inferred_default(
    observed: &Observed,
    config: &Config,
    link: &Interface,
    like: IpNetwork,
) -> Option<Route> {
    let routes: Vec<&Route> = observed
        .main_routes_of(link)
        .filter(|route| route.destination.is_ipv4() == like.is_ipv4())
        .collect();
    let is_reached = |gateway: &IpAddr| {
        gateway.is_ipv4() == like.is_ipv4()
            && (is_link_local(*gateway)
                || routes
                    .iter()
                    .any(|it| it.is_direct() && it.destination.contains(*gateway)))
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
        ..Route::new(everywhere(like), link.index)
    })
}

/// `eth0`'s addresses whose replies to other subnets follow `main`, since no router is known for them.
pub fn unguarded(observed: &Observed, config: &Config) -> Vec<IpAddr> {
    let Some(link) = observed
        .pod_link
        .as_ref()
        .filter(|_| config.guards_pod_network())
    else {
        return Vec::new();
    };
    let lost = without_default(observed)
        .filter(|&like| inferred_default(observed, config, link, like).is_none());
    lost.map(|address| address.ip()).collect()
}

pub fn release(observed: &Observed) -> Vec<Change> {
    change::between(
        &present(observed, table_in_use(observed).unwrap_or(USUAL_TABLE)),
        &Routing::default(),
    )
}

/// `eth0`'s default routes. Where Multus has since given `main`'s to a rail, our copies still count.
pub fn default_routes(observed: &Observed) -> Vec<&Route> {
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

fn table_in_use(observed: &Observed) -> Option<u32> {
    observed
        .routing
        .rules
        .iter()
        .find(|rule| is_pod_network_rule(rule))
        .map(|rule| rule.table)
}

fn free_table(observed: &Observed, configured: Option<u32>) -> u32 {
    let Routing { rules, routes } = &observed.routing;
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

fn present(observed: &Observed, table: u32) -> Routing {
    let Routing { rules, routes } = &observed.routing;
    Routing {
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
