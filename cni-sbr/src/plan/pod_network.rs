//! Keeps what comes from `eth0`'s addresses on `eth0`, although `main` has routes through the rails.
//!
//! A pod has one such table, a copy of `eth0`'s routes. Each ADD brings it up to date, and the last DEL removes it.

use std::collections::HashSet;

use netlink::{Protocol, Route, Rule};

use super::copy_into;
use super::rail::link_local_route;
use crate::change::{self, Change};
use crate::claim::{POD_NETWORK_PRIORITY, is_pod_network_rule};
use crate::observe::{Observed, Routing};

/// Far from the rails' tables, whose numbers it must not shift.
const USUAL_TABLE: u32 = 32765;

/// `configured` is a table that the config keeps for the rail.
pub fn guard(observed: &Observed, configured: Option<u32>) -> Vec<Change> {
    let Some(link) = &observed.pod_link else { return Vec::new() };
    let table = table_in_use(observed).unwrap_or_else(|| free_table(observed, configured));
    let originals = observed.main_routes_of(link).filter(|route| !route.is_default()).chain(default_routes(observed));
    let copies: Vec<Route> = originals.map(|route| copy_into(table, Protocol::RAILYARD, route)).collect();

    let mut wanted = Routing::default();
    for address in link.addresses.iter().filter(|address| address.is_global).map(|address| address.address.ip()) {
        let routes: Vec<&Route> =
            copies.iter().filter(|route| route.destination.is_ipv6() == address.is_ipv6()).collect();
        if !routes.is_empty() {
            let rule = Rule::new(address.is_ipv6(), POD_NETWORK_PRIORITY, table);
            wanted.rules.push(Rule { source: Some(address.into()), ..rule });
            wanted.routes.extend(routes.into_iter().cloned());
            wanted.routes.extend(address.is_ipv6().then(|| link_local_route(link.index, table)));
        }
    }
    change::between(&present(observed, table), &wanted)
}

pub fn release(observed: &Observed) -> Vec<Change> {
    change::between(&present(observed, table_in_use(observed).unwrap_or(USUAL_TABLE)), &Routing::default())
}

/// `eth0`'s default routes. Where Multus has since given `main`'s to a rail, our copies still count.
pub fn default_routes(observed: &Observed) -> Vec<&Route> {
    let Some(link) = &observed.pod_link else { return Vec::new() };
    let mut defaults: Vec<&Route> = observed.main_routes_of(link).filter(|route| route.is_default()).collect();
    let in_main: Vec<_> = defaults.iter().map(|route| route.destination).collect();
    let table = table_in_use(observed);
    defaults.extend(observed.routing.routes.iter().filter(|route| {
        let is_copy = Some(route.table) == table && route.protocol.is_ours();
        is_copy && route.is_default() && !in_main.contains(&route.destination)
    }));
    defaults
}

fn table_in_use(observed: &Observed) -> Option<u32> {
    observed.routing.rules.iter().find(|rule| is_pod_network_rule(rule)).map(|rule| rule.table)
}

fn free_table(observed: &Observed, configured: Option<u32>) -> u32 {
    let Routing { rules, routes } = &observed.routing;
    let filled = routes.iter().filter(|route| !route.protocol.is_ours()).map(|route| route.table);
    let taken: HashSet<u32> = rules.iter().map(|rule| rule.table).chain(filled).chain(configured).collect();
    (USUAL_TABLE..).find(|table| !taken.contains(table)).unwrap_or(USUAL_TABLE)
}

fn present(observed: &Observed, table: u32) -> Routing {
    let Routing { rules, routes } = &observed.routing;
    Routing {
        rules: rules.iter().filter(|rule| is_pod_network_rule(rule)).cloned().collect(),
        routes: routes.iter().filter(|route| route.table == table && route.protocol.is_ours()).cloned().collect(),
    }
}
