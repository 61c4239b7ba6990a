//! A plan's steps, and the order that takes a pod from what it has to what it should have.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::hash::Hash;

use netlink::{Route, Rule, Sysctl};

use crate::observe::Routing;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    AddRule(Rule),
    RemoveRule(Rule),
    AddRoute(Route),
    RemoveRoute(Route),
    Set {
        link: String,
        sysctl: Sysctl,
        from: i32,
        to: i32,
    },
}

impl Change {
    /// The step that takes this one back.
    pub fn inverse(&self) -> Self {
        match self.clone() {
            Self::AddRule(rule) => Self::RemoveRule(rule),
            Self::RemoveRule(rule) => Self::AddRule(rule),
            Self::AddRoute(route) => Self::RemoveRoute(route),
            Self::RemoveRoute(route) => Self::AddRoute(route),
            Self::Set {
                link,
                sysctl,
                from,
                to,
            } => Self::Set {
                link,
                sysctl,
                from: to,
                to: from,
            },
        }
    }
}

/// What is wrong for as long as the step has not been taken.
impl Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AddRule(rule) => write!(formatter, "the rule {rule} is missing"),
            Self::RemoveRule(rule) => write!(formatter, "the rule {rule} should not be there"),
            Self::AddRoute(route) => write!(formatter, "the route {route} is missing"),
            Self::RemoveRoute(route) => write!(formatter, "the route {route} should not be there"),
            Self::Set {
                link,
                sysctl,
                from,
                to,
            } => write!(formatter, "{sysctl} of {link} is {from}, not {to}"),
        }
    }
}

/// The steps from `present` to `wanted`. A call that is killed between any two leaves what the next can find:
/// rules lead to tables, so they come first and go last, and a route is in its new place before it leaves the old.
pub fn between(present: &Routing, wanted: &Routing) -> Vec<Change> {
    let mut new_rules = lacking(&wanted.rules, &present.rules, Rule::clone);
    let mut old_rules = lacking(&present.rules, &wanted.rules, Rule::clone);
    new_rules.sort_by_key(|rule| rule.output_link.is_none());
    old_rules.sort_by_key(|rule| rule.output_link.is_some());

    let mut new_routes = lacking(&wanted.routes, &present.routes, Route::identity);
    let mut old_routes = lacking(&present.routes, &wanted.routes, Route::identity);
    // The kernel takes a gateway only while a direct route leads to it. That holds for undoing, too.
    new_routes.sort_by_key(|route| !route.is_direct());
    old_routes.sort_by_key(Route::is_direct);
    let is_ours = |route: &Route| route.protocol.is_ours();
    let (made, restored): (Vec<_>, Vec<_>) = new_routes.into_iter().partition(is_ours);
    let (stale, moved): (Vec<_>, Vec<_>) = old_routes.into_iter().partition(is_ours);

    let mut changes: Vec<Change> = new_rules.into_iter().map(Change::AddRule).collect();
    changes.extend(restored.into_iter().map(Change::AddRoute));
    changes.extend(stale.into_iter().map(Change::RemoveRoute));
    changes.extend(made.into_iter().map(Change::AddRoute));
    changes.extend(moved.into_iter().map(Change::RemoveRoute));
    changes.extend(old_rules.into_iter().map(Change::RemoveRule));
    changes
}

/// The items that `others` lacks, each once.
fn lacking<T: Clone + Eq + Hash>(items: &[T], others: &[T], identity: impl Fn(&T) -> T) -> Vec<T> {
    let mut seen: HashSet<T> = others.iter().map(&identity).collect();
    items
        .iter()
        .filter(|item| seen.insert(identity(item)))
        .cloned()
        .collect()
}
