//! CHECK: what it notices, and what it lets others do.

use serde_json::json;
use support::lab;

use crate::guest::{Guest, SYSCTLS, set};
use crate::repeat::every_layout;

/// For each rule and route that `net1` depends on, the command that removes it and a word that CHECK must say.
fn removals(guest: &Guest, with_main: bool) -> Vec<(String, String)> {
    let mut removals = Vec::new();
    for family in ["-4", "-6"] {
        for rule in guest
            .lines(&format!("{family} rule"))
            .iter()
            .filter(|rule| rule.contains("proto 21"))
        {
            let table = rule
                .split(" lookup ")
                .nth(1)
                .unwrap()
                .split(' ')
                .next()
                .unwrap();
            removals.push((
                format!("{family} rule del priority {}", rule.replacen(": ", " ", 1)),
                format!("lookup {table}"),
            ));
        }
        for route in guest.lines(&format!("{family} route show table all")) {
            let is_in_main = !route.contains(" table ")
                && route.contains("dev net1")
                && !route.starts_with("fe80");
            if route.contains("proto 21") || (with_main && is_in_main) {
                let first = route
                    .trim_start_matches("unreachable ")
                    .split(' ')
                    .next()
                    .unwrap();
                removals.push((
                    format!("{family} route del {route}"),
                    first.replace("default", "/0"),
                ));
            }
        }
    }
    removals
}

#[test]
fn check_names_any_missing_rule_or_route_and_add_puts_it_back() {
    for (name, keys) in every_layout() {
        let guest = Guest::new();
        let call = guest.call_of(lab::executable(name), &guest.routed_rail(), keys.clone());
        call.add().ok();
        let removals = removals(&guest, keys.get("table").is_none());
        assert!(removals.len() >= 11, "{removals:?}");
        for (removal, word) in removals {
            call.run("CHECK").ok();
            guest.lines(&removal);
            println!("{name} {keys}: ip {removal}");
            call.run("CHECK")
                .refused(100, &["net1", "is missing", &word]);
            // As `sbr` only the kernel's routes are moved, so a lost one has to come from elsewhere.
            if name == "sbr" && removal.contains("proto 211") {
                guest.lines(&removal.replace(" del ", " append "));
            }
            call.add().ok();
        }
        call.run("CHECK").ok();
    }
}

#[test]
fn check_names_any_changed_setting() {
    let guest = Guest::new();
    let call = guest.attach(&guest.usual_rail(), json!({}));
    for name in SYSCTLS {
        set(&guest.pod.netns, &[(&format!("ipv4/conf/net1/{name}"), 0)]);
        call.run("CHECK")
            .refused(100, &[&format!("{name} of net1 is 0")]);
        call.add().ok();
    }
    set(&guest.pod.netns, &[("ipv4/conf/all/arp_ignore", 3)]);
    call.run("CHECK").refused(100, &["arp_ignore of all is 3"]);
}

#[test]
fn check_notices_a_changed_route_a_lost_address_and_a_link_that_went_down_or_away() {
    for (damage, words) in [
        (
            "route replace default via 10.40.4.9 table 100 proto 210",
            "via 10.40.4.1 table 100 is missing",
        ),
        (
            "route add 10.40.4.0/24 dev net1",
            "10.40.4.0/24 table main should not be there",
        ),
        ("address del 10.40.4.50/24 dev net1", "10.40.4.50/24"),
        ("link set net1 down", "net1 is down"),
        ("link del net1", "no such link"),
    ] {
        let guest = Guest::new();
        let call = guest.attach(&guest.usual_rail(), json!({"unbound": "eth0"}));
        guest.ip(damage);
        call.run("CHECK").refused(100, &[words]);
    }
}

#[test]
fn check_fails_before_add_and_changes_nothing() {
    let guest = Guest::new();
    let call = guest.call(&guest.usual_rail(), json!({}));
    let before = guest.state();
    call.run("CHECK").refused(100, &["oif net1", "more"]);
    assert_eq!(guest.state(), before);
}

#[test]
fn check_tolerates_what_later_plugins_add() {
    for (name, keys) in every_layout() {
        let guest = Guest::new();
        let call = guest.call_of(lab::executable(name), &guest.routed_rail(), keys);
        call.add().ok();
        guest.ip(
            "route add 10.60.0.0/16 via 10.40.4.7 dev net1 onlink\nroute add 10.96.0.0/12 via 169.254.1.1 dev eth0
             route add 10.61.0.0/16 dev net1 table 100\nrule add fwmark 7 lookup 100\naddress add 10.62.0.1/24 dev net1",
        );
        call.run("CHECK").ok();
        // As a later plugin may do. Multus removes `eth0`'s earlier: see default_route.rs.
        guest.ip("route flush exact 0.0.0.0/0\nroute add default via 10.40.4.1 dev net1");
        call.run("CHECK").ok();
    }
}
