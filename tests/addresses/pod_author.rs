//! What a pod's author writes chooses no file, no store, no ToR and no other pod's address. See also `requested`.

use std::fs;

use serde_json::{Value, json};
use support::kill::{self, Ending};
use support::rig::{files_under, merged};
use support::{Invocation, Pod, sh, unique};

use crate::rig::{NODE, Rig, TAKEN, given, ip};

/// The call with `keys` in every place that a pod's network selection can reach, or could if Multus let it.
fn smuggling(call: Invocation, pod: &Pod, keys: &Value) -> Invocation {
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let pairs: String = keys
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| format!(";{key}={}", text(value)))
        .collect();
    let keys = merged(keys.clone(), &json!({"ipam": keys}));
    let call = call
        .with("args", merged(keys.clone(), &json!({"cni": keys})))
        .with("runtimeConfig", keys);
    call.env(
        "CNI_ARGS",
        format!("{};MAC=02:40:00:00:00:02{pairs}", pod.arguments()),
    )
}

#[test]
fn no_key_that_a_pod_can_send_changes_the_store_the_files_or_the_range() {
    let [own, other] = [unique("own"), unique("other")];
    sh(&format!("ip link add {own} type veth peer name {other}"));
    let tors = json!({"tors": [
        {"range": "10.40.0.6/31", "exclude": ["10.40.0.6"], "pfs": [own], "nodes": [NODE]},
        {"range": "10.41.0.0/24", "pfs": [other]},
        {"range": "10.42.0.0/24", "nodes": ["node-b"]}
    ]});
    for rig in Rig::both() {
        let (pod, decoy) = (Pod::create(), tempfile::tempdir().unwrap());
        let bait = decoy.path().join("bait");
        fs::write(&bait, "whoever reads this as a config fails").unwrap();
        let keys = json!({
            "datastore": "file", "dataDir": decoy.path(), "log_file": decoy.path().join("log"), "log_level": "debug",
            "configuration_path": bait, "kubernetes": {"kubeconfig": bait}, "KUBECONFIG": bait, "network_name": "theirs",
            "name": "theirs", "range": "10.41.0.0/24", "exclude": ["10.40.0.7"], "addresses": [{"address": "10.41.0.5/24"}],
            "master": other, "deviceID": "0000:3b:00.3", "NODENAME": "node-b", "allow_unmanaged_ips": true,
        });
        let call = smuggling(
            rig.call(&tors, &pod).with("master", json!(own)),
            &pod,
            &keys,
        );
        assert_eq!(given(call.add()), [ip("10.40.0.7")]);
        let [lease] = &rig.leases()[..] else {
            panic!("{:?}", rig.leases())
        };
        let pod_holder = lease.pod_holder().unwrap();
        assert_eq!(
            [
                &lease.address_key.space,
                &pod_holder.node,
                pod_holder.owner.network.as_str()
            ],
            ["", NODE, "rail"]
        );
        call.del().ok();
        let asking = smuggling(
            call,
            &pod,
            &merged(keys.clone(), &json!({"ips": ["172.16.0.5/16"]})),
        );
        asking.add().refused(7, &["172.16.0.5", "outside"]);
        rig.assert_empty();
        assert_eq!(files_under(decoy.path()), [bait]);
    }
}

#[test]
fn no_name_of_an_interface_or_a_pod_becomes_part_of_a_path() {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    let call = rig.call(&json!({"range": "10.40.0.7/32"}), &pod);
    let call = call.env(
        "CNI_ARGS",
        "K8S_POD_NAMESPACE=../../evil;K8S_POD_NAME=/evil;K8S_POD_UID=../evil",
    );
    for verb in ["ADD", "DEL"] {
        let mut steps = Vec::new();
        let ending = kill::trace(&call.clone().ifname("..evil\\$(*).x"), verb, |step| {
            (steps.push(step.to_owned()), false).1
        });
        assert_eq!(ending, Ending::Finished { succeeded: true });
        steps.retain(|step| step.contains('/'));
        let is_in_place = |step: &String| {
            step.contains(rig.data_dir(NODE).to_str().unwrap()) && !step.contains("evil")
        };
        assert!(
            !steps.is_empty() && steps.iter().all(is_in_place),
            "{steps:?}"
        );
    }
    for name in ["../evil", "/evil", "..", "a b", "a\nb"] {
        call.clone().ifname(name).add().refused(4, &["CNI_IFNAME"]);
        call.clone().ifname(name).del().ok();
    }
    rig.assert_empty();
}

#[test]
fn a_pod_that_passes_for_another_neither_takes_nor_frees_its_address() {
    for rig in Rig::both() {
        let (victim, impostor) = (Pod::create(), Pod::create());
        let call = |pod| rig.call(&json!({"range": "10.40.0.6/31"}), pod);
        let result = call(&victim).add().ok();
        let (held, leases) = (rig.held()[0], rig.leases());
        let posing = |pairs: &str| {
            call(&impostor).env(
                "CNI_ARGS",
                format!("{};{pairs};{}", impostor.arguments(), victim.arguments()),
            )
        };
        posing(&format!("IP={held}"))
            .add()
            .refused(TAKEN, &[&victim.name]);
        assert_ne!(given(posing("IP=").add()), [held]);
        posing(&format!("IP={held}"))
            .with("prevResult", result)
            .del()
            .ok();
        assert_eq!(rig.leases(), leases);
    }
}

#[test]
fn an_exclusion_of_any_kind_holds_against_a_request() {
    for rig in Rig::both() {
        let pod = Pod::create();
        let keys = json!({"allow_unmanaged_ips": true, "exclude": ["172.16.0.1"], "tors": [
            {"range": "10.40.0.0/24", "exclude": ["172.16.0.2"], "nodes": [NODE]},
            {"ipRanges": [{"range": "10.41.0.0/24", "exclude": ["172.16.0.3"]}], "nodes": ["node-b"]}
        ]});
        let asking = |address: &str| {
            rig.call(&keys, &pod)
                .with("runtimeConfig", json!({"ips": [address]}))
                .add()
        };
        for address in ["172.16.0.1/16", "172.16.0.2/16", "::ffff:172.16.0.3/16"] {
            asking(address).refused(7, &["172.16.0.", "outside"]);
        }
        rig.session(async |session| {
            session
                .exclude("", ip("10.40.0.9").into(), "a probe")
                .await
                .unwrap()
        });
        asking("10.40.0.9").refused(TAKEN, &["an exclusion (a probe)"]);
    }
}
