//! Addresses that a pod asks for.

use serde_json::{Value, json};
use support::rig::merged;
use support::{Invocation, Pod};

use crate::rig::{Rig, TAKEN, given, ip};

fn keys() -> Value {
    json!({"range": "10.40.0.0/24", "range_end": "10.40.0.200", "gateway": "10.40.0.1", "exclude": ["10.40.0.16/28"]})
}

/// The same call, asking through each of the three channels.
fn asking(call: &Invocation, addresses: &[&str]) -> [Invocation; 3] {
    [
        call.clone()
            .with("runtimeConfig", json!({"ips": addresses})),
        call.clone()
            .with("args", json!({"cni": {"ips": addresses}})),
        call.clone().env(
            "CNI_ARGS",
            format!(
                "K8S_POD_NAMESPACE=n;K8S_POD_NAME=p;IP={}",
                addresses.join(",")
            ),
        ),
    ]
}

#[test]
fn a_requested_address_is_reserved_and_refused_to_others_with_its_holders_name() {
    for rig in Rig::both() {
        let (pod, rival) = (Pod::create(), Pod::create());
        for call in asking(&rig.call(&keys(), &pod), &["10.40.0.50"]) {
            for _ in 0..2 {
                assert_eq!(
                    call.add().ok()["ips"],
                    json!([{"address": "10.40.0.50/24", "gateway": "10.40.0.1"}])
                );
            }
            let holder = rig.leases()[0].holder.to_string();
            assert!(holder.ends_with("/net1 on node node-a"), "{holder}");
            asking(&rig.call(&keys(), &rival), &["10.40.0.50/24"])[0]
                .add()
                .refused(TAKEN, &["10.40.0.50", &holder]);
            rig.lose_records();
            assert_eq!(given(call.add()), [ip("10.40.0.50")]);
            call.del().ok();
            rig.assert_empty();
        }
    }
}

#[test]
fn one_channel_counts_and_other_ranges_still_give_an_address() {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    let call = rig.call(
        &merged(keys(), &json!({"ipRanges": [{"range": "fd40::7/128"}]})),
        &pod,
    );
    let call = call
        .env("CNI_ARGS", "IP=10.40.0.52/24")
        .with("args", json!({"cni": {"ips": ["10.40.0.51"]}}));
    assert_eq!(given(call.add()), [ip("10.40.0.51"), ip("fd40::7")]);
    call.del().ok();
    let call = call.with(
        "runtimeConfig",
        json!({"ips": ["10.40.0.50/8", "10.40.0.50"]}),
    );
    assert_eq!(
        call.add().ok()["ips"],
        json!([{"address": "10.40.0.50/24", "gateway": "10.40.0.1"}, {"address": "fd40::7/128"}])
    );
}

#[test]
fn a_dead_sandbox_of_this_node_does_not_keep_its_address_from_a_request() {
    let (rig, dead, successor) = (Rig::on_cluster(), Pod::create(), Pod::create());
    asking(&rig.call(&keys(), &dead), &["10.40.0.50"])[0]
        .add()
        .ok();
    dead.crash();
    assert_eq!(
        given(asking(&rig.call(&keys(), &successor), &["10.40.0.50"])[0].add()),
        [ip("10.40.0.50")]
    );
}

#[test]
fn no_request_gets_an_excluded_or_foreign_address() {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    let lenient = merged(keys(), &json!({"allow_unmanaged_ips": true}));
    for address in [
        "10.40.0.0",
        "10.40.0.1/24",
        "10.40.0.20",
        "::ffff:10.40.0.20",
        "010.040.0.020/8",
        "10.40.0.201",
        "10.40.0.255",
    ] {
        for call in asking(&rig.call(&lenient, &pod), &[address]) {
            call.add().refused(7, &["excluded", "10.40.0.0/24"]);
        }
    }
    for call in asking(&rig.call(&keys(), &pod), &["10.41.0.5/24"]) {
        call.add()
            .refused(7, &["10.41.0.5", "outside", "allow_unmanaged_ips"]);
    }
    let tors = json!([{"range": "10.40.0.0/24", "nodes": ["node-a"]}, {"range": "10.41.0.0/24", "nodes": ["node-b"]}]);
    for address in ["10.41.0.5/24", "127.0.0.1/8"] {
        asking(
            &rig.call(&json!({"tors": tors, "allow_unmanaged_ips": true}), &pod),
            &[address],
        )[0]
        .add()
        .refused(7, &["outside"]);
    }
    let [runtime, args, variable] = asking(&rig.call(&keys(), &pod), &["ten"]);
    runtime.add().refused(7, &["runtimeConfig.ips[0]", "ten"]);
    args.add().refused(7, &["args.cni.ips[0]", "ten"]);
    variable.add().refused(4, &["CNI_ARGS", "ten"]);
    rig.assert_empty();
}

#[test]
fn where_the_config_allows_it_an_address_outside_every_range_is_static_as_in_whereabouts() {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    let call = rig.call(
        &json!({"range": "10.40.0.7/32", "allow_unmanaged_ips": true}),
        &pod,
    );
    let result = call
        .clone()
        .env("CNI_ARGS", "IP=172.16.0.5/16;GATEWAY=10.9.0.1,172.16.0.1")
        .add()
        .ok();
    assert_eq!(
        result["ips"],
        json!([{"address": "10.40.0.7/32"}, {"address": "172.16.0.5/16", "gateway": "172.16.0.1"}])
    );
    assert_eq!(rig.held(), [ip("10.40.0.7")]);
    call.check(&result).ok();
    call.env("CNI_ARGS", "IP=172.16.0.5")
        .add()
        .refused(7, &["prefix length"]);
}

#[test]
fn a_pod_gets_one_address_of_a_range_and_no_router_of_any() {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    asking(&rig.call(&keys(), &pod), &["10.40.0.50", "10.40.0.51"])[1]
        .add()
        .refused(7, &["10.40.0.51", "second"]);
    let tors = json!([
        {"range": "10.40.0.0/24", "gateway": "10.40.0.1", "nodes": ["node-a"]},
        {"range": "10.40.0.0/24", "gateway": "10.40.0.2", "nodes": ["node-b"]},
        {"range": "fd40::/64", "gateway": "fe80::1", "nodes": ["node-b"]}
    ]);
    let call = rig.call(&json!({"tors": tors, "allow_unmanaged_ips": true}), &pod);
    asking(&call, &["10.40.0.2"])[1]
        .add()
        .refused(7, &["excluded"]);
    asking(&call, &["fe80::1/64"])[1]
        .add()
        .refused(7, &["outside"]);
    let unknown_rails = json!({"pf_subnet": {"ipv4": {}}, "allow_unmanaged_ips": true});
    rig.call(&unknown_rails, &pod)
        .add()
        .refused(7, &["allow_unmanaged_ips", "pf_subnet"]);
    rig.assert_empty();
}
