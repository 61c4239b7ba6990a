//! Choosing the range by the PF and the node. A veth named as `master` stands for the PF here; the VM has real ones.

use std::fs::File;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use support::{Netns, Pod, Reply, in_parallel, sh, unique};

use crate::proxy::Proxy;
use crate::rig::{Rig, as_pod, given, ip};

/// A host with the links `pf0` and `pf1`.
fn host(set_up: &str) -> Netns {
    let host = Netns::new("host");
    host.sh(&format!(
        "ip link add pf0 type veth peer name pf1; {set_up}"
    ));
    host
}

fn add(host: &Netns, node: &str, master: &str, keys: &Value) -> Reply {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    host.enter(|| {
        rig.call_on(node, keys, &pod)
            .with("master", json!(master))
            .add()
    })
}

#[test]
fn each_tor_has_its_own_bounds_exclusions_gateway_routes_and_families() {
    let host = host("ip address add 10.8.0.1/24 dev pf0; ip address add 10.9.0.1/24 dev pf1");
    let [everywhere, of_a, of_b] =
        ["10.0.0.0/8", "10.80.0.0/16", "fd90::/32"].map(|dst| json!({"dst": dst}));
    let keys = json!({"routes": [everywhere], "exclude": ["10.8.0.3"], "tors": [
        {"name": "a", "range": "10.8.0.0/24", "range_end": "10.8.0.5", "gateway": "10.8.0.2", "exclude": ["10.8.0.4"], "routes": [of_a]},
        {"name": "b", "gateway": "10.9.0.254", "ipRanges": [
            {"range": "10.9.0.7-10.9.0.7/24"}, {"range": "fd09::7-fd09::7/64", "gateway": "fe80::1", "routes": [of_b]},
        ]},
    ]});
    let (a, b) = (
        add(&host, "n", "pf0", &keys).ok(),
        add(&host, "n", "pf1", &keys).ok(),
    );
    assert_eq!(
        (&a["ips"], &a["routes"]),
        (
            &json!([{"address": "10.8.0.5/24", "gateway": "10.8.0.2"}]),
            &json!([everywhere, of_a])
        )
    );
    let ips = json!([{"address": "10.9.0.7/24", "gateway": "10.9.0.254"}, {"address": "fd09::7/64", "gateway": "fe80::1"}]);
    assert_eq!(
        (&b["ips"], &b["routes"]),
        (&ips, &json!([everywhere, of_b]))
    );
}

#[test]
fn no_match_or_two_in_one_family_name_the_pf_its_addresses_and_the_tors() {
    let host = host(
        "for a in 10.8.0.1/24 10.9.0.1/24 fd08::1/64; do ip address add $a dev pf0; done; ip address add 10.7.0.1/24 dev pf1",
    );
    let [a, b, six] = [
        ("a", "10.8.0.7-10.8.0.7/24"),
        ("b", "10.9.0.0/24"),
        ("six", "fd08::7-fd08::7/64"),
    ]
    .map(|(name, range)| json!({"name": name, "range": range}));
    let both = ["a (10.8.0.0/24)", "b (10.9.0.0/24)"];
    add(&host, "n", "pf1", &json!({"tors": [a, b]})).refused(
        7,
        &["no ToR matches", "pf1", "10.7.0.1/24", both[0], both[1]],
    );
    add(&host, "n", "pf0", &json!({"tors": [a, b]})).refused(
        7,
        &["more than one", "pf0", "10.9.0.1/24", both[0], both[1]],
    );
    assert_eq!(
        given(add(&host, "n", "pf0", &json!({"tors": [a, six]}))),
        [ip("10.8.0.7"), ip("fd08::7")]
    );
    add(&host, "n", "pf9", &json!({"tors": [a]})).refused(7, &["master", "pf9"]);
    add(&host, "n", "", &json!({"tors": [a]})).refused(7, &["deviceID", "master", "resourceName"]);
}

#[test]
fn a_device_id_that_names_no_device_is_passed_over_for_master() {
    let (host, rig, pod) = (
        host("ip address add 10.8.0.1/24 dev pf0"),
        Rig::on_files(),
        Pod::create(),
    );
    // Multus passes a shared HCA's share like this.
    for id in ["17", "0000:7f:1f.7"] {
        let call = rig
            .call(&json!({"tors": [{"range": "10.8.0.7-10.8.0.7/24"}]}), &pod)
            .with("deviceID", json!(id));
        host.enter(|| call.add()).refused(7, &["deviceID", id]);
        assert_eq!(
            given(host.enter(|| call.with("master", json!("pf0")).add())),
            [ip("10.8.0.7")]
        );
    }
}

#[test]
fn a_tor_is_chosen_by_the_pfs_name_the_nodes_name_or_another_subnet() {
    let host =
        host("ip link property add dev pf1 altname rail-one; ip address add 172.16.0.1/30 dev pf0");
    let keys = json!({"tors": [
        {"range": "10.0.0.1/32", "pfs": ["pf0"], "nodes": ["n1", "N2"]},
        {"range": "10.0.0.2/32", "pfs": ["rail-one"], "nodes": ["n1", "n2"]},
        {"range": "10.0.0.3/32", "nodes": ["n3"]},
        {"range": "10.0.0.4/32", "nodes": ["n4"], "pf_addresses": ["172.16.0.0/24"]},
    ]});
    for (node, pf, address) in [
        ("n2", "pf0", "10.0.0.1"),
        ("n1", "pf1", "10.0.0.2"),
        ("n3", "pf1", "10.0.0.3"),
        ("n4", "pf0", "10.0.0.4"),
    ] {
        assert_eq!(given(add(&host, node, pf, &keys)), [ip(address)]);
    }
    add(&host, "n4", "pf1", &keys).refused(7, &["no ToR matches", "node n4"]);
}

#[test]
fn the_address_may_be_on_the_pfs_bridge() {
    let host = host(
        "ip link add br0 type bridge; ip link set pf0 master br0; ip address add 10.8.0.0/31 dev br0",
    );
    assert_eq!(
        given(add(
            &host,
            "n",
            "pf0",
            &json!({"tors": [{"range": "10.8.0.0/31"}]})
        )),
        [ip("10.8.0.1")]
    );
}

#[test]
fn labels_choose_a_tor_and_cost_a_burst_one_request() {
    let (rig, pod, node) = (Rig::on_cluster(), Pod::create(), unique("labelled"));
    let tors = [1, 2].map(
        |rack| json!({"range": format!("10.{rack}.0.0/16"), "node_labels": {"example.com/Rack": format!("r{rack}")}}),
    );
    let (proxy, call) = (
        Proxy::before(&rig),
        rig.call_on(&node, &json!({"tors": tors}), &pod),
    );
    let rack_of = |name: &str| given(as_pod(&call, name).add())[0].to_string()[..4].to_owned();
    let label = |rack: &str| {
        sh(&format!(
            "kubectl label --overwrite node {node} example.com/Rack={rack}"
        ))
    };
    call.add().refused(7, &[&node, "not found", "nodename"]);
    sh(&format!(
        "echo '{}' | kubectl create -f -",
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}})
    ));
    proxy.take_seen();
    call.add().refused(7, &["no ToR matches", &node]);

    label("r1");
    assert_eq!(
        in_parallel(8, 0..16, |number| rack_of(&format!("pod-{number}"))),
        ["10.1"; 16]
    );
    assert_eq!(
        proxy
            .take_methods()
            .iter()
            .filter(|method| *method == "GET")
            .count(),
        2
    );

    label("r2");
    let cache = File::open(rig.data_dir(&node).join("ipam/labels.json")).unwrap();
    cache
        .set_modified(SystemTime::now() - Duration::from_secs(301))
        .unwrap();
    assert_eq!(rack_of("later"), "10.2");
}

#[test]
fn with_no_list_the_range_is_the_pfs_subnet_by_offsets() {
    let host = host(
        "ip address add 10.8.4.33/23 dev pf0; ip address add fd08::1/64 dev pf0; ip address add 10.9.0.6/31 dev pf1",
    );
    let keys = json!({"pf_subnet": {
        "ipv4": {"range_start": 33, "range_end": 38, "gateway": 34, "exclude": [35, "37..-1"]},
        "ipv6": {"range_start": -2, "gateway": "pf", "routes": [{"dst": "fd00::/8"}]},
    }});
    let result = add(&host, "n", "pf0", &keys).ok();
    let six = json!({"address": "fd08::ffff:ffff:ffff:fffe/64", "gateway": "fd08::1"});
    assert_eq!(
        result["ips"],
        json!([{"address": "10.8.4.36/23", "gateway": "10.8.4.34"}, six])
    );
    assert_eq!(result["routes"], json!([{"dst": "fd00::/8"}]));
    let point_to_point = add(
        &host,
        "n",
        "pf1",
        &json!({"pf_subnet": {"ipv4": {"gateway": "pf"}}}),
    )
    .ok();
    assert_eq!(
        point_to_point["ips"],
        json!([{"address": "10.9.0.7/31", "gateway": "10.9.0.6"}])
    );
}

#[test]
fn offsets_that_do_not_fit_the_pf_are_named() {
    let host = host("ip address add 10.8.0.1/30 dev pf0; ip address add 10.9.0.1/30 dev pf0");
    let add = |offsets: Value| add(&host, "n", "pf0", &json!({"pf_subnet": offsets}));
    add(json!({"ipv4": {}})).refused(7, &["several subnets", "ipam.pf_subnet.ipv4.within"]);
    assert_eq!(
        given(add(json!({"ipv4": {"within": "10.9.0.0/16"}}))),
        [ip("10.9.0.2")]
    );
    add(json!({"ipv6": {}})).refused(7, &["pf0", "no address", "ipam.pf_subnet.ipv6"]);
    add(json!({"ipv4": {"within": "10.9.0.0/16", "range_start": 33}}))
        .refused(7, &["range_start is 33", "10.9.0.0/30"]);
    add(json!({"ipv4": {"vf_prefix": 31}})).refused(7, &["vf_prefix", "deviceID"]);
}
