//! As `sbr`, beside upstream's on the same inputs.
//!
//! The lab's upstream is too old for `table`, `gateways` and `addSourceHints`, so their documented answers are
//! asserted. With RAILYARD_UPSTREAM_SBR naming a newer executable, every case is compared with that one.

use std::env;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use support::{lab, sh};

use crate::guest::{Guest, POD_IPV4, POD_IPV6, Port};

/// Makes a pod's links, and hands each to the plugin in turn.
type Case = fn(&Guest, &mut dyn FnMut(Port));

const CASES: [(&str, Case); 10] = [
    ("a gateway of zeros", |guest, add| {
        add(guest.rail("net1", &["10.40.4.50/24 via 0.0.0.0"]))
    }),
    ("one rail", |guest, add| add(guest.usual_rail())),
    ("no gateway", |guest, add| {
        add(guest.rail("net1", &["10.40.4.50/24", "fd40:4::50/64"]))
    }),
    ("two rails", |guest, add| {
        add(guest.rail(
            "net2",
            &["fd40:5::50/64 via fd40:5::1", "10.40.5.50/24 via 10.40.5.1"],
        ));
        add(guest.usual_rail());
    }),
    ("two rails in one subnet", |guest, add| {
        add(guest.usual_rail());
        add(guest.rail(
            "net2",
            &["10.40.4.51/24 via 10.40.4.1", "fd40:4::51/64 via fd40:4::1"],
        ));
    }),
    ("several addresses", |guest, add| {
        let ips = [
            "10.40.4.50/24 via 10.40.4.1",
            "10.40.4.51/24",
            "10.40.5.50/24",
            "fd40:4::50/64",
            "fd40:5::50/64",
        ];
        add(guest.route(
            guest.rail("net1", &ips),
            &[("10.40.6.0/24", "10.40.5.2"), ("fd40:6::/64", "fd40:5::2")],
        ));
    }),
    ("routes with attributes", |guest, add| {
        let port = guest.route(guest.usual_rail(), &[("0.0.0.0/0", "10.40.4.3")]);
        guest.ip("route add 10.40.6.0/24 via 10.40.4.2 mtu 1400 advmss 1300 metric 9\nroute add 10.40.7.0/24 dev net1
             route add fd40:6::/64 via fd40:4::2 mtu 1400\nroute add fd40:7::/64 via fe80::2 dev net1");
        add(port);
    }),
    ("a default route of a higher metric", |guest, add| {
        let port = guest.usual_rail();
        guest.ip("route add default via 10.40.4.3 metric 50\nroute add default via fd40:4::3 metric 2000");
        add(port);
    }),
    ("a route that is only in the result", |guest, add| {
        let mut port = guest.rail("net1", &["10.40.4.50/24"]);
        port.result["routes"] = json!([{"dst": "0.0.0.0/0", "gw": "10.40.4.1"}]);
        add(port);
    }),
    ("other people's rules and tables", |guest, add| {
        guest.ip(
            "rule add priority 900 to 10.40.6.0/24 lookup 100\nroute add prohibit default table 100
             rule add fwmark 1 lookup 102\nroute add blackhole 10.40.7.0/24 table 101",
        );
        add(guest.usual_rail());
    }),
];

fn newer_upstream() -> Option<PathBuf> {
    env::var_os("RAILYARD_UPSTREAM_SBR").map(PathBuf::from)
}

/// The results, the source rules, the settings, and the kernel's answer for each source and destination.
fn answers(program: &Path, case: Case, keys: &Value) -> Vec<String> {
    let (guest, mut answers) = (Guest::new(), Vec::new());
    case(&guest, &mut |port| {
        let result = guest
            .call_of(program.to_owned(), &port, keys.clone())
            .add()
            .ok();
        answers.push(format!(
            "{} {} {:?}",
            result["ips"].as_array().unwrap().len(),
            result["routes"],
            guest.sysctls(&port.name)
        ));
    });
    let mut rules = [guest.lines("-4 rule"), guest.lines("-6 rule")].concat();
    rules.retain(|rule| !rule.contains(" oif "));
    let mut rules: Vec<String> = rules
        .iter()
        .map(|rule| without(rule.split_once(' ').unwrap().1, &["proto"]))
        .collect();
    rules.sort();
    answers.extend(rules);

    let mut queries = String::new();
    for (pod, prefix, join) in [(POD_IPV4, "10.40.", "."), (POD_IPV6, "fd40:", "::")] {
        let address = |subnet, host| format!("{prefix}{subnet}{join}{host}");
        let sources = [
            pod.to_owned(),
            address(4, 50),
            address(4, 51),
            address(5, 50),
        ]
        .map(|from| format!("from {from}"));
        for source in sources.iter().map(String::as_str).chain([""]) {
            queries.extend(
                (4..=8).map(|subnet| format!("route get {} {source}\n", address(subnet, 9))),
            );
        }
    }
    let name = guest.pod.netns.name();
    let output = sh(&format!(
        "ip -o -n {name} -force -batch - 2>&1 <<'END' || true\n{queries}END"
    ));
    assert!(output.matches(" dev ").count() >= 30, "{output}");
    answers.extend(
        output
            .lines()
            .map(|line| without(line, &["proto", "metric"])),
    );
    answers
}

/// The line without these words and their values.
fn without(line: &str, keys: &[&str]) -> String {
    let (mut words, mut kept) = (line.split_whitespace(), Vec::new());
    while let Some(word) = words.next() {
        if keys.contains(&word) {
            _ = words.next()
        } else {
            kept.push(word)
        }
    }
    kept.join(" ")
}

fn assert_same_answers(upstream: &Path, cases: &[(&str, Case)], keys: &Value) {
    for &(name, case) in cases {
        let [ours, theirs] =
            [&lab::executable("sbr"), upstream].map(|program| answers(program, case, keys));
        let differences: Vec<_> = ours
            .iter()
            .zip(&theirs)
            .filter(|(ours, theirs)| ours != theirs)
            .collect();
        assert!(
            ours == theirs,
            "{name}, with {keys}; ours, then upstream's: {differences:#?}"
        );
    }
}

/// Also compares these cases, if there is an upstream that knows the keys.
fn attached(keys: &Value, compared: &[(&str, Case)]) -> Guest {
    if let Some(upstream) = newer_upstream() {
        assert_same_answers(&upstream, compared, keys);
    }
    let guest = Guest::new();
    let port = guest.route(guest.usual_rail(), &[("10.40.6.0/24", "10.40.4.2")]);
    let call = guest.call_of(lab::executable("sbr"), &port, keys.clone());
    call.add().ok();
    call.run("CHECK").ok();
    guest
}

#[test]
fn lookups_and_table_numbers_are_upstreams() {
    assert_same_answers(
        &newer_upstream().unwrap_or_else(|| lab::upstream("sbr")),
        &CASES,
        &json!({}),
    );
}

#[test]
fn table_adds_rules_and_touches_no_route() {
    let guest = attached(
        &json!({"table": 5000, "gateways": ["10.9.9.9"], "addSourceHints": true}),
        &CASES,
    );
    assert!(
        guest
            .marked()
            .iter()
            .all(|line| line.contains("lookup 5000")),
        "{:#?}",
        guest.marked()
    );
    guest.assert_ways(&[
        ("10.40.6.9", "net1 via 10.40.4.2"),
        ("10.9.9.9 from 10.40.4.50", "eth0 via 169.254.1.1"),
    ]);
    guest.ip(
        "route add default via 10.40.4.7 table 5000\nroute add default via fd40:4::7 table 5000",
    );
    guest.assert_ways(&[
        ("10.9.9.9 from 10.40.4.50", "net1 via 10.40.4.7 table 5000"),
        ("fd40:9::9 from fd40:4::50", "net1 via fd40:4::7 table 5000"),
    ]);
}

#[test]
fn gateways_override_the_results() {
    // Upstream fails on a rail that one of the gateways is not on.
    let compared: Vec<_> = CASES
        .into_iter()
        .filter(|(name, _)| *name != "two rails")
        .collect();
    attached(&json!({"gateways": ["10.40.4.9", "fd40:4::9"]}), &compared).assert_ways(&[
        ("10.9.9.9 from 10.40.4.50", "net1 via 10.40.4.9 table 100"),
        ("fd40:9::9 from fd40:4::50", "net1 via fd40:4::9 table 101"),
        ("10.40.4.60", "eth0 via 169.254.1.1"),
    ]);
}

#[test]
fn source_hints_keep_the_subnet_in_main_with_its_address() {
    let guest = attached(&json!({"addSourceHints": true}), &CASES);
    guest.assert_ways(&[
        ("10.40.4.60", "net1"),
        ("fd40:4::60", "net1"),
        ("10.40.6.9", "eth0 via 169.254.1.1"),
    ]);
    assert!(
        guest
            .ip("route show 10.40.4.0/24")
            .contains("src 10.40.4.50")
    );
    assert!(guest.lines("-6 route show fd40:4::/64")[0].contains("src fd40:4::50"));
}

#[test]
fn a_sender_bound_to_the_link_and_link_local_traffic_work_where_upstreams_do_not() {
    attached(&json!({}), &[]).assert_ways(&[
        ("10.9.9.9 oif net1", "net1 via 10.40.4.1 table 100"),
        ("fd40:9::9 oif net1", "net1 via fd40:4::1 table 101"),
        ("fe80::9 oif net1", "net1 table 101"),
    ]);
}

#[test]
fn our_own_keys_work_under_upstreams_name() {
    let guest = Guest::new();
    let keys = json!({"unbound": "rail", "sysctls": true});
    guest
        .call_of(lab::executable("sbr"), &guest.usual_rail(), keys)
        .add()
        .ok();
    guest.assert_ways(&[
        ("10.40.4.2", "net1"),
        (
            "10.40.4.2 from 10.244.0.5",
            "eth0 via 169.254.1.1 table 32765",
        ),
    ]);
    assert_eq!(guest.sysctls("net1"), [1, 2, 2, 1]);
}
