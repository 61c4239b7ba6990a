//! Under upstream's names, beside upstream's own executables on the same configs.
//!
//! The configs are of the kinds that are published. Both projects get the same IPAM.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::path::PathBuf;

use serde_json::{Value, json};
use support::host::{self, Vf};
use support::rig::merged;
use support::{Invocation, Pod, lab};

const DESTINATIONS: [&str; 5] = ["192.0.2.1", "10.9.0.77", "10.1.2.3", "fd99::1", "fd09::77"];

fn ipam(addresses: &[(&str, Option<&str>)], routes: &Value) -> Value {
    let addresses: Vec<Value> = addresses
        .iter()
        .map(|(cidr, gateway)| json!({"address": cidr, "gateway": gateway}))
        .collect();
    json!({"ipam": {"type": "static", "addresses": addresses, "routes": routes, "dns": {"nameservers": ["10.9.0.53"]}}})
}

fn kinds() -> Vec<(&'static str, Value)> {
    let (routed, plain) = ([("10.9.0.5/24", Some("10.9.0.1"))], [("10.9.0.5/24", None)]);
    let of_the_operator = json!({
        "cniVersion": "1.0.0", "vlan": 0, "vlanQoS": 0, "vlanProto": "802.1q", "spoofchk": "on", "trust": "off",
        "logLevel": "info", "capabilities": {"mac": true, "ips": true}, "ipam": {},
    });
    // The lab's `static` ends at CNI 1.0.0.
    let of_the_latest_version = json!({
        "type": "ipam-whereabouts-rs", "datastore": "file", "range": "10.9.0.5-10.9.0.5/24", "gateway": "10.9.0.1",
        "routes": [{"dst": "0.0.0.0/0", "priority": 9}, {"dst": "10.1.0.0/16", "table": 50}],
    });
    vec![
        ("no IPAM", json!({})),
        ("the operator's defaults", of_the_operator),
        (
            "a VLAN",
            merged(
                ipam(&plain, &json!([])),
                &json!({"vlan": 240, "vlanQoS": 3, "vlanProto": "802.1Q"}),
            ),
        ),
        (
            "switches and a rate",
            json!({"spoofchk": "off", "trust": "on", "max_tx_rate": 100}),
        ),
        (
            "switches in other words",
            json!({"spoofchk": "enable", "trust": "true"}),
        ),
        (
            "a pod's MAC",
            json!({"mac": "02:40:00:00:00:07", "runtimeConfig": {"mac": "02:40:00:00:00:AB"}}),
        ),
        (
            "an MTU above the PF's, and unknown keys",
            json!({"mtu": 9000, "master": "rail0", "l2enable": true}),
        ),
        (
            "a default route",
            ipam(&routed, &json!([{"dst": "0.0.0.0/0"}])),
        ),
        ("a gateway alone", ipam(&routed, &json!([]))),
        (
            "its own subnet by the gateway",
            ipam(&routed, &json!([{"dst": "10.9.0.0/24"}])),
        ),
        (
            "routes with a router",
            ipam(&plain, &json!([{"dst": "10.1.0.0/16", "gw": "10.9.0.2"}])),
        ),
        (
            "routes with none",
            ipam(
                &plain,
                &json!([{"dst": "10.1.0.0/16"}, {"dst": "0.0.0.0/0"}]),
            ),
        ),
        (
            "a gateway of zeros",
            ipam(
                &[("10.9.0.5/24", Some("0.0.0.0"))],
                &json!([{"dst": "10.1.0.0/16"}]),
            ),
        ),
        (
            "both families",
            ipam(
                &[routed[0], ("fd09::5/64", Some("fd09::1"))],
                &json!([{"dst": "::/0"}]),
            ),
        ),
        (
            "CNI 0.2.0",
            merged(
                ipam(&routed, &json!([{"dst": "10.1.0.0/16"}])),
                &json!({"cniVersion": "0.2.0"}),
            ),
        ),
        (
            "CNI 1.1.0",
            json!({"cniVersion": "1.1.0", "ipam": of_the_latest_version}),
        ),
    ]
}

/// What a chain returns, and what the pod and the PF are then like.
fn outcome(executable: fn(&str) -> PathBuf, chain: &[&str], keys: &Value) -> Value {
    let (vf, pod) = (Vf::new(0, 0), Pod::create());
    pod.netns.sh(
        "ip link add eth0 up type veth peer name node; ip link set node up
         ip address add 10.244.0.5/24 dev eth0; ip route add default via 10.244.0.1",
    );
    let config = merged(
        json!({"cniVersion": "0.3.1", "name": "rail", "deviceID": vf.address}),
        keys,
    );
    let call = |name: &&str| {
        Invocation::for_program(executable(name), &config)
            .pod(&pod)
            .with("type", json!(name))
    };
    let calls: Vec<Invocation> = chain.iter().map(call).collect();
    let first = calls[0].add().ok();
    let result = calls[1..].iter().fold(first, |result, call| {
        call.clone().with("prevResult", result).add().ok()
    });

    let ask = |query: String| format!("ip -j route get {query} 2>/dev/null || echo '[{{}}]'");
    let queries = DESTINATIONS
        .iter()
        .map(ToString::to_string)
        .chain(["192.0.2.1 from 10.9.0.5".into()])
        .map(ask);
    let lines = pod.netns.sh(&queries
        .chain(["ip -j address show net1".into()])
        .collect::<Vec<_>>()
        .join("\n"));
    let mut answers: Vec<Value> = lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()[0].take())
        .collect();
    let link = answers.pop().unwrap();
    let only = |object: &Value, keys: &[&str]| {
        Value::from_iter(keys.iter().map(|key| (*key, object[key].clone())))
    };
    let addresses = link["addr_info"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|address| address["scope"] == "global");
    let outcome = json!({
        "result": result,
        "ways": Value::from_iter(answers.iter().map(|way| only(way, &["dev", "gateway", "table", "prefsrc"]))),
        "link": only(&link, &["address", "mtu"]),
        "addresses": Value::from_iter(addresses.map(|address| only(address, &["local", "prefixlen", "broadcast"]))),
        "settings": vf.settings(),
        "rdma": pod.netns.enter(host::rdma_devices),
    });
    calls
        .iter()
        .rev()
        .for_each(|call| _ = call.clone().with("prevResult", result.clone()).del().ok());
    serde_json::from_str(&outcome.to_string().replace(pod.netns.name(), "NETNS")).unwrap()
}

fn compare(chain: &[&str], kinds: impl IntoIterator<Item = (&'static str, Value)>) {
    let differences: Vec<String> = (kinds.into_iter())
        .flat_map(|(kind, keys)| {
            let [ours, theirs] = [lab::executable, lab::released]
                .map(|executable| outcome(executable, chain, &keys));
            let differing = theirs
                .as_object()
                .unwrap()
                .iter()
                .filter(|(part, value)| ours[part] != **value);
            Vec::from_iter(differing.map(|(part, value)| {
                format!("{kind}, {part}:\n ours {}\n theirs {value}", ours[part])
            }))
        })
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn as_sriov_every_kind_of_config_gives_what_sriov_cni_gives() {
    compare(&["sriov"], kinds());
}

#[test]
fn a_chain_of_sriov_rdma_and_sbr_gives_what_upstreams_gives() {
    let has_address = |(_, keys): &(&str, Value)| {
        keys["ipam"]["type"].is_string() && keys["cniVersion"] != "0.2.0"
    };
    compare(
        &["sriov", "rdma", "sbr"],
        kinds().into_iter().filter(has_address),
    );
}
