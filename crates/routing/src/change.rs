//! The changes that a plan consists of, and the order in which they are safe to make.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::hash::Hash;

use netlink::{Route, Rule, Sysctl};

use crate::observe::RulesAndRoutes;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RoutingChange {
    AddRule(Rule),
    RemoveRule(Rule),
    AddRoute(Route),
    RemoveRoute(Route),
    SetSysctl {
        link: String,
        sysctl: Sysctl,
        from: i32,
        to: i32,
    },
}

impl RoutingChange {
    /// The change that undoes this change.
    pub fn inverse(&self) -> Self {
        match self.clone() {
            Self::AddRule(rule) => Self::RemoveRule(rule),
            Self::RemoveRule(rule) => Self::AddRule(rule),
            Self::AddRoute(route) => Self::RemoveRoute(route),
            Self::RemoveRoute(route) => Self::AddRoute(route),
            Self::SetSysctl {
                link,
                sysctl,
                from,
                to,
            } => Self::SetSysctl {
                link,
                sysctl,
                from: to,
                to: from,
            },
        }
    }
}

/// Describes the fault that the change would repair, for CHECK's message.
impl Display for RoutingChange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AddRule(rule) => write!(formatter, "the rule {rule} is missing"),
            Self::RemoveRule(rule) => write!(formatter, "the rule {rule} should not be there"),
            Self::AddRoute(route) => write!(formatter, "the route {route} is missing"),
            Self::RemoveRoute(route) => write!(formatter, "the route {route} should not be there"),
            Self::SetSysctl {
                link,
                sysctl,
                from,
                to,
            } => write!(formatter, "{sysctl} of {link} is {from}, not {to}"),
        }
    }
}

/// The changes from `present` to `wanted`, ordered so that the next call can recover if this call is killed:
/// rules lead to tables, so rules are added first and removed last, and a route is copied before its original goes.
pub fn between(present: &RulesAndRoutes, wanted: &RulesAndRoutes) -> Vec<RoutingChange> {
    let mut new_rules = missing(&wanted.rules, &present.rules, Rule::clone);
    let mut old_rules = missing(&present.rules, &wanted.rules, Rule::clone);
    new_rules.sort_by_key(|rule| rule.output_link.is_none());
    old_rules.sort_by_key(|rule| rule.output_link.is_some());

    let mut new_routes = missing(&wanted.routes, &present.routes, Route::identity);
    let mut old_routes = missing(&present.routes, &wanted.routes, Route::identity);
    // The kernel accepts a gateway only while a direct route leads to the gateway, also during an undo.
    new_routes.sort_by_key(|route| !route.is_direct());
    old_routes.sort_by_key(Route::is_direct);
    let is_ours = |route: &Route| route.protocol.is_ours();
    let (made, restored): (Vec<_>, Vec<_>) = new_routes.into_iter().partition(is_ours);
    let (stale, moved): (Vec<_>, Vec<_>) = old_routes.into_iter().partition(is_ours);

    let mut changes: Vec<RoutingChange> =
        new_rules.into_iter().map(RoutingChange::AddRule).collect();
    changes.extend(restored.into_iter().map(RoutingChange::AddRoute));
    changes.extend(stale.into_iter().map(RoutingChange::RemoveRoute));
    changes.extend(made.into_iter().map(RoutingChange::AddRoute));
    changes.extend(moved.into_iter().map(RoutingChange::RemoveRoute));
    changes.extend(old_rules.into_iter().map(RoutingChange::RemoveRule));
    changes
}

/// The items that `others` lacks, each once.
fn missing<T: Clone + Eq + Hash>(items: &[T], others: &[T], identity: impl Fn(&T) -> T) -> Vec<T> {
    let mut seen: HashSet<T> = others.iter().map(&identity).collect();
    items
        .iter()
        .filter(|item| seen.insert(identity(item)))
        .cloned()
        .collect()
}
