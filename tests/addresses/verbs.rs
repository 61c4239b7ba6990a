//! Each verb's plain work.

use std::fs;

use serde_json::{Value, json};
use support::rig::merged;
use support::{Invocation, Pod};

use crate::proxy::Proxy;
use crate::rig::{EXHAUSTED, IPAM, NODE, Rig, addresses_in, given, ip, sorted};

fn range() -> Value {
    json!({"range": "10.40.0.0/24"})
}

#[test]
fn an_add_is_one_post_and_a_del_one_delete() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let (proxy, call) = (Proxy::before(&rig), rig.call(&range(), &pod));
    let address = given(call.add())[0];
    assert_eq!(proxy.take_methods(), ["POST"]);
    assert_eq!(
        rig.cluster().leases()[0].metadata.name,
        Some(address.to_string())
    );
    assert_eq!(
        rig.cluster().holders(),
        [format!("default/{}/net1", pod.name)]
    );
    call.del().ok();
    assert_eq!(proxy.take_methods(), ["DELETE"]);
    rig.assert_empty();
}

#[test]
fn the_result_has_the_gateway_routes_dns_and_static_addresses() {
    let (routes, dns) = (
        json!([{"dst": "10.0.0.0/8", "gw": "10.40.0.1"}]),
        json!({"nameservers": ["10.0.0.2"]}),
    );
    let fixed = json!({"address": "172.16.0.5/16", "gateway": "172.16.0.1"});
    let keys = json!({
        "range": "10.40.0.9-10.40.0.9/24", "ipRanges": [{"range": "fd40::9-fd40::9/64"}],
        "gateway": "10.40.0.1", "routes": routes, "dns": dns, "addresses": [fixed],
    });
    let ips = json!([{"address": "10.40.0.9/24", "gateway": "10.40.0.1"}, {"address": "fd40::9/64"}, fixed]);
    for rig in Rig::both() {
        let pod = Pod::create();
        let result = rig.call(&keys, &pod).add().ok();
        assert_eq!(
            result,
            json!({"cniVersion": "1.1.0", "ips": ips, "routes": routes, "dns": dns})
        );
        assert_eq!(rig.held(), [ip("10.40.0.9"), ip("fd40::9")]);
        rig.call(&keys, &pod).check(&result).ok();
    }
}

#[test]
fn a_repeated_add_gives_the_same_addresses_even_if_they_have_been_excluded_since() {
    let keys = json!({"ipRanges": [{"range": "10.40.0.0/24"}, {"range": "10.40.0.0/24"}, {"range": "fd40::/64"}]});
    for rig in Rig::both() {
        let pod = Pod::create();
        let first = given(rig.call(&keys, &pod).add());
        assert_eq!(given(rig.call(&keys, &pod).add()), first);
        assert_eq!(
            given(
                rig.call(&merged(keys.clone(), &json!({"exclude": [first[2]]})), &pod)
                    .add()
            ),
            first
        );
        assert_eq!(rig.held(), sorted(first));
    }
}

#[test]
fn a_pods_successor_gets_its_address_back_but_never_shares_it() {
    for rig in Rig::both() {
        let [old, overlapping, later] = [(); 3].map(|()| Pod::named("worker-0"));
        let address = given(rig.call(&range(), &old).add());
        assert_ne!(given(rig.call(&range(), &overlapping).add()), address);
        rig.call(&range(), &old).del().ok();
        assert_eq!(given(rig.call(&range(), &later).add()), address);
    }
}

#[test]
fn a_runtime_that_names_no_pod_is_served_and_its_container_ids_may_recur_on_other_nodes() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let [here, there] =
        [NODE, "node-b"].map(|node| rig.call_on(node, &range(), &pod).env("CNI_ARGS", ""));
    let (own, other) = (given(here.add()), given(there.add()));
    assert_ne!(own, other);
    assert_eq!(
        rig.cluster().holders()[0],
        format!("{}/net1", pod.container_id)
    );
    rig.lose_records();
    here.del().ok();
    assert_eq!(rig.held(), other);
}

#[test]
fn a_failed_dual_stack_add_keeps_nothing_but_what_an_earlier_add_gave() {
    let full = json!({"range": "fd40::7/128"});
    let dual = json!({"ipRanges": [range(), full]});
    for rig in Rig::both() {
        let (first, second) = (Pod::create(), Pod::create());
        rig.call(&full, &first).add().ok();
        rig.call(&dual, &second)
            .add()
            .refused(EXHAUSTED, &["fd40::7/128"]);
        assert_eq!(
            (rig.held(), rig.node_files().len()),
            (vec![ip("fd40::7")], 1)
        );
        let in_use = given(rig.call(&range(), &second).add())[0];
        rig.call(&dual, &second).add().refused(EXHAUSTED, &[]);
        assert_eq!(rig.held(), [in_use, ip("fd40::7")]);
    }
}

#[test]
fn del_works_whatever_has_become_of_the_config() {
    let edits = [
        json!({"range": "10.99.0.0/24", "network_name": "other"}),
        json!({"range": "nonsense", "rnage": 1, "timeout": "soon", "log_level": "loud"}),
        json!({"datastore": "kubernetes", "kubernetes": {"kubeconfig": "/none"}}),
        json!({"datastore": "file"}),
    ];
    for rig in Rig::both() {
        for edit in &edits {
            let pod = Pod::create();
            rig.call(&range(), &pod).add().ok();
            rig.call(edit, &pod).env("NODENAME", "renamed").del().ok();
            rig.assert_empty();
        }
    }
}

#[test]
fn check_sees_a_lease_that_is_gone_or_anothers_with_or_without_the_record() {
    let keys = json!({"range": "10.40.0.7/32"});
    for rig in Rig::both() {
        let (pod, thief) = (Pod::create(), Pod::create());
        let call = rig.call(&keys, &pod);
        let result = call.add().ok();
        call.check(&result).ok();
        call.check(&json!({"ips": [{"address": "10.9.9.9/24"}]}))
            .refused(100, &["holds none", "10.9.9.9"]);
        call.run("CHECK").refused(7, &["prevResult"]);
        rig.lose_records();
        call.check(&result).ok();
        rig.call(&json!({"range": "10.99.0.0/24"}), &pod)
            .check(&result)
            .ok();
        rig.remove_lease(addresses_in(&result)[0]);
        call.check(&result).refused(100, &["10.40.0.7", "is gone"]);
        rig.call(&keys, &thief).add().ok();
        call.check(&result)
            .refused(100, &["10.40.0.7", &format!("default/{}/net1", thief.name)]);
    }
}

#[test]
fn gc_frees_only_this_nodes_unlisted_attachments_of_this_network() {
    for has_records in [true, false] {
        let (rig, pods) = (Rig::on_cluster(), [(); 4].map(|()| Pod::create()));
        let listed = rig.call(&range(), &pods[0]);
        let kept = [
            listed.clone(),
            rig.call_on("node-b", &range(), &pods[1]),
            rig.call(&range(), &pods[2]).with("name", json!("other")),
        ];
        let kept = sorted(kept.iter().flat_map(|call| given(call.add())));
        rig.call(&range(), &pods[3]).add().ok();
        listed.ifname("net2").add().ok();
        if !has_records {
            rig.lose_records();
        }
        let valid = json!([{"containerID": pods[0].container_id, "ifname": "net1"}]);
        rig.invocation(IPAM, NODE, &range())
            .with("cni.dev/valid-attachments", valid)
            .run("GC")
            .ok();
        assert_eq!(
            (rig.held(), rig.node_files().len()),
            (kept, if has_records { 3 } else { 0 })
        );
    }
}

#[test]
fn status_fails_only_while_an_add_would() {
    let keys = json!({"range": "10.40.0.7/32"});
    let tors = json!({"tors": [keys, {"range": "10.40.1.0/24"}]});
    for rig in Rig::both() {
        let (pod, status) = (Pod::create(), |keys: &Value| {
            rig.invocation(IPAM, NODE, keys).run("STATUS")
        });
        status(&keys).ok();
        rig.call(&keys, &pod).add().ok();
        status(&keys).refused(50, &["10.40.0.7/32", "exhausted"]);
        status(&json!({"tors": [keys]})).refused(50, &["exhausted"]);
        status(&tors).ok();
        status(&json!({"pf_subnet": {"ipv4": {}}})).ok();
        pod.crash();
        status(&keys).ok();
        assert_eq!(rig.held().len(), 1);
    }
}

#[test]
fn the_log_names_the_address_and_never_the_token() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let config = rig.config_on(
        NODE,
        &merged(
            range(),
            &json!({"log_level": "debug", "log_file": rig.path("log")}),
        ),
    );
    let reply = Invocation::new(IPAM, &config)
        .pod(&pod)
        .env("RUST_LOG", "trace")
        .add();
    let log = fs::read_to_string(rig.path("log")).unwrap() + &reply.log;
    let kubeconfig = fs::read_to_string(rig.kubeconfig()).unwrap();
    assert!(
        log.contains(&given(reply)[0].to_string()) && log.contains("POST"),
        "{log}"
    );
    assert!(
        !log.contains(&kubeconfig.split_once("token: ").unwrap().1[..32]),
        "{log}"
    );
}
