//! Bad input is named, with its remedy, and changes nothing.

use serde_json::{Value, json};
use support::lab;

use crate::guest::Guest;

fn assert_each_refused(cases: &[(Value, &[&str])]) {
    let guest = Guest::new();
    let port = guest.routed_rail();
    let before = guest.state();
    for name in ["cni-sbr", "sbr"] {
        for (keys, words) in cases {
            guest
                .call_of(lab::executable(name), &port, keys.clone())
                .add()
                .refused(7, words);
            assert_eq!(guest.state(), before, "{name} {keys}");
        }
    }
}

#[test]
fn a_bad_result_is_named() {
    let with_ip = |ip: Value| json!({"prevResult": {"interfaces": [{"name": "net1"}, {"name": "net2"}], "ips": [ip]}});
    assert_each_refused(&[
        (
            json!({"prevResult": null}),
            &["prevResult is missing", "after the plugin"],
        ),
        (json!({"prevResult": {}}), &["no address for net1", "ipam"]),
        (
            with_ip(json!({"address": "10.40.4.50/24", "interface": 1})),
            &["no address for net1"],
        ),
        (
            with_ip(json!({"address": "10.40.4.51/24"})),
            &["10.40.4.51/24", "net1 does not"],
        ),
        (
            json!({"prevResult": {"ips": vec![json!({"address": "10.40.4.50/24"}); 1025]}}),
            &["1025", "at most 1024"],
        ),
    ]);
}

#[test]
fn a_gateway_that_cannot_be_one_is_named_where_no_route_has_a_better() {
    for (gateway, cause) in [
        ("10.40.5.1", "outside"),
        ("fd40:4::1", "outside"),
        ("10.40.4.50", "own address"),
    ] {
        let guest = Guest::new();
        let (port, before) = (
            guest.rail("net1", &[&format!("10.40.4.50/24 via {gateway}")]),
            guest.state(),
        );
        for name in ["cni-sbr", "sbr"] {
            let call = guest.call_of(lab::executable(name), &port, json!({}));
            call.add()
                .refused(7, &["prevResult.ips", gateway, cause, "10.40.4.0/24"]);
        }
        assert_eq!(guest.state(), before);
    }
}

#[test]
fn a_bad_key_is_named_with_its_value() {
    let without_gateway =
        json!({"ips": [{"address": "fd40:4::50/64"}, {"address": "10.40.4.50/24"}]});
    assert_each_refused(&[
        (
            json!({"gateways": ["10.40.5.1"]}),
            &["gateways", "10.40.5.1", "outside", "10.40.4.0/24"],
        ),
        (
            json!({"gateways": ["fd40:5::1"], "prevResult": without_gateway}),
            &["fd40:5::1", "fd40:4::/64"],
        ),
        (
            json!({"gateways": ["10.40.4.1/24"]}),
            &["gateways[0]", "10.40.4.1/24", "an IP address"],
        ),
        (
            json!({"gateways": ["10.40.4.255"]}),
            &["gateways", "10.40.4.255", "broadcast"],
        ),
        (json!({"gateways": "10.40.4.1"}), &["gateways", "a list"]),
        (json!({"table": 0}), &["table is 0", "reserves"]),
        (json!({"table": 252}), &["table is 252", "reserves"]),
        (json!({"table": 253}), &["table is 253", "reserves"]),
        (json!({"Table": 254}), &["Table is 254", "reserves", "5000"]),
        (json!({"table": 255}), &["table is 255", "reserves"]),
        (json!({"table": -1}), &["table is -1"]),
        (json!({"table": "100"}), &["table", "without quotes"]),
        (
            json!({"table": 100, "unbound": "eth0"}),
            &["table is 100", "unbound"],
        ),
        (
            json!({"unbound": "net1"}),
            &["unbound", "net1", "rail, eth0"],
        ),
        (
            json!({"unbound": "eth0", "addSourceHints": true}),
            &["addSourceHints", "unbound"],
        ),
        (
            json!({"remotePrefixes": ["10.40.6.0"]}),
            &["remotePrefixes[0]", "10.40.6.0", "prefix length"],
        ),
        (
            json!({"remotePrefixes": ["::/0"]}),
            &["remotePrefixes[0]", "::/0", "default route"],
        ),
        (
            json!({"remotePrefixes": vec!["10.40.6.0/24"; 1025]}),
            &["remotePrefixes", "at most 1024"],
        ),
        (json!({"sysctls": "no"}), &["sysctls", "true or false"]),
    ]);
}

#[test]
fn a_call_that_the_pod_cannot_serve_is_refused() {
    let guest = Guest::new();
    let mut port = guest.rail("net1", &["10.40.4.50/24"]);
    port.result = json!({"ips": [{"address": "10.40.4.50/24"}]});
    let (call, before) = (guest.call(&port, json!({})), guest.state());
    call.clone()
        .with("remotePrefixes", json!(["10.40.6.0/24"]))
        .add()
        .refused(7, &["10.40.6.0/24", "no gateway"]);
    let misspelt = call.clone().with("remotePrefix", json!(["10.40.6.0/24"]));
    misspelt
        .add()
        .refused(7, &["remotePrefix is not a known key", "remotePrefixes?"]);
    call.clone()
        .ifname("net9")
        .add()
        .refused(4, &["CNI_IFNAME", "net9"]);
    call.clone()
        .env("CNI_NETNS", "/run/netns/none")
        .add()
        .refused(8, &["CNI_NETNS", "/run/netns/none"]);
    let two = json!({"gateways": ["10.40.4.1", "10.40.4.2"]});
    guest
        .call_of(lab::executable("sbr"), &port, two)
        .add()
        .refused(7, &["gateways", "one per address family"]);
    assert_eq!(guest.state(), before);
    guest.ip("link set net1 down");
    call.add().refused(7, &["net1 is down"]);
}

#[test]
fn the_longest_list_of_remote_prefixes_is_served() {
    let guest = Guest::new();
    let prefixes: Vec<String> = (0..1024)
        .map(|n| format!("10.{}.{}.0/24", 100 + n / 256, n % 256))
        .collect();
    let call = guest.attach(&guest.usual_rail(), json!({"remotePrefixes": prefixes}));
    assert_eq!(guest.way("10.103.255.9"), "net1 via 10.40.4.1");
    call.del().ok();
    assert_eq!(guest.marked(), [""; 0]);
}
