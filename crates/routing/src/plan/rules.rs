//! The rules that lead to an interface's tables.

use netlink::{Route, RouteKind, Rule};

use super::subnet::Subnet;
use crate::owned::PriorityBlock;

pub fn wanted(name: &str, block: PriorityBlock, subnets: &[Subnet], routes: &[Route]) -> Vec<Rule> {
    let mut rules = Vec::new();
    for is_ipv6 in [false, true] {
        let family = || {
            subnets
                .iter()
                .filter(|subnet| subnet.prefix.is_ipv6() == is_ipv6)
        };
        let routed = |table: u32| {
            let is_routed = |route: &Route| route.kind == RouteKind::UNICAST && !route.is_direct();
            routes
                .iter()
                .filter(move |route| route.table == table && is_routed(route))
        };
        let has_default = |subnet: &&Subnet| routed(subnet.table).any(Route::is_default);
        // A sender that names only the link can have just one default route.
        let Some(first) = family().find(has_default).or_else(|| family().next()) else {
            continue;
        };
        let bound = |priority, table| Rule {
            output_link: Some(name.to_owned()),
            ..Rule::new(is_ipv6, priority, table)
        };
        rules.push(bound(block.by_link(), first.table));
        for secondary in
            family().filter(|subnet| subnet.table != first.table && subnet.prefix != first.prefix)
        {
            let beyond = routed(secondary.table)
                .filter(|route| !route.is_default())
                .map(|route| route.destination);
            let rule = bound(block.by_link_and_destination(), secondary.table);
            rules.extend(beyond.chain([secondary.prefix]).map(|to| Rule {
                destination: Some(to),
                ..rule.clone()
            }));
        }
        for subnet in family() {
            let rule = Rule::new(is_ipv6, block.by_source(), subnet.table);
            rules.extend(subnet.addresses.iter().map(|&from| Rule {
                source: Some(from.into()),
                ..rule.clone()
            }));
        }
    }
    rules
}
