//! What plugins are sent, from a pod's start to its end. Multus and its stand-in are held to one record.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use kube::ResourceExt;
use serde_json::{Value, json};
use support::host::Vf;
use support::node::pods::RunningPod;
use support::node::{BIN_DIR, wait_for_both_rails};
use support::{lab, wait_until};

use crate::neighbours::Multus;
use crate::site::{Site, apply, nad};

const CALLS: &str = "/run/calls";
/// A plugin that notes its call, and answers with what its config holds under the verb's name.
const RECORDER: &str = r#"#!/bin/bash
read -r config
echo "$CNI_CONTAINERID|$CNI_NETNS|$CNI_COMMAND|$CNI_IFNAME|$CNI_PATH|$CNI_ARGS|$config" >>/run/calls
if [[ $config == *"\"fails\":\"$CNI_COMMAND\""* ]]; then
  echo '{"code": 11, "msg": "as the config asks"}'
  exit 1
fi
[[ $CNI_COMMAND != ADD ]] || echo '{"interfaces": [{"name": "recorded"}]}'
"#;

fn install_recorder() {
    let recorder = format!("{BIN_DIR}/recorder");
    fs::write(&recorder, RECORDER).unwrap();
    fs::set_permissions(recorder, fs::Permissions::from_mode(0o755)).unwrap();
    let first =
        json!({"type": "recorder", "capabilities": {"CNIDeviceInfoFile": true, "deviceID": true}});
    let chain = |last| json!({"cniVersion": "1.0.0", "name": "chain", "plugins": [first, last]});
    apply(&[
        nad("chain", Some("rail0"), &chain(json!({"type": "recorder"}))),
        nad(
            "broken",
            Some("rail0"),
            &chain(json!({"type": "recorder", "fails": "ADD"})),
        ),
        nad(
            "single",
            Some("rail1"),
            &json!({"cniVersion": "0.3.1", "type": "recorder"}),
        ),
    ]);
}

/// The calls for each of a pod's sandboxes, with names in place of what differs from run to run.
///
/// On a busy machine Multus's own request for the pod may time out. Such a sandbox gets no ADD, and is left out.
fn calls_for(uid: &str) -> Vec<Vec<String>> {
    let text = fs::read_to_string(CALLS).unwrap_or_default();
    let calls: Vec<Vec<&str>> = text
        .lines()
        .filter(|line| line.contains(uid))
        .map(|line| line.splitn(7, '|').collect())
        .collect();
    let describe = |call: &Vec<&str>| {
        let [container_id, netns, verb, ifname, path, arguments, config] = call[..] else {
            panic!("{call:?}")
        };
        // The runtime's arguments, which follow Multus's five, come in no fixed order.
        let mut arguments: Vec<&str> = arguments.split(';').collect();
        arguments[5..].sort_unstable();
        let mut config: Value = serde_json::from_str(config).unwrap();
        config.sort_all_objects();
        let netns = if netns.is_empty() {
            "no namespace"
        } else {
            "its namespace"
        };
        let line = format!(
            "{verb} {ifname}, {netns}\n  {path}\n  {}\n  {config}",
            arguments.join(";")
        );
        let line = line.replace(container_id, "SANDBOX").replace(uid, "UID");
        Vf::all().iter().fold(line, |line, vf| {
            line.replace(&vf.address, &format!("{}-VF", vf.pf))
        })
    };
    calls
        .chunk_by(|one, next| one[0] == next[0])
        .filter(|calls| calls[0][2] == "ADD")
        .map(|calls| calls.iter().map(describe).collect())
        .collect()
}

#[test]
fn plugins_get_the_recorded_calls_for_a_pod_that_starts_and_for_one_that_fails() {
    let site = Site::installed();
    wait_for_both_rails(&site.jobs, [4, 4]);
    install_recorder();
    let good = RunningPod::on_networks(
        &site.jobs,
        "good",
        &["chain", "single"],
        &["rail0", "rail1"],
    );
    let bad = RunningPod::on_networks(
        &site.jobs,
        "bad",
        &["single", "broken", "chain"],
        &["rail0", "rail0", "rail1"],
    );
    let [good_uid, bad_uid] = [&good, &bad].map(|pod| pod.object().uid().unwrap());
    good.wait_until_running();
    wait_until("the kubelet has tried a second sandbox", || {
        calls_for(&bad_uid).len() > 1
    });
    bad.delete();
    drop((good, bad));
    support::sh("kubectl delete network-attachment-definitions chain broken single");

    let sent = [
        ("A pod that starts", good_uid),
        ("A sandbox that fails", bad_uid),
    ]
    .map(|(title, uid)| format!("# {title}\n{}\n", calls_for(&uid)[0].join("\n")))
    .concat();
    let mut recorded =
        fs::read_to_string(lab::repository("tests/cluster/multus-calls.txt")).unwrap();
    // The daemon does not have the runtime's variables, which the thin plugin adds to its own.
    if Multus::chosen() == Multus::Thick {
        let own = recorded
            .lines()
            .flat_map(|line| [line.split(";IgnoreUnknown=1").next().unwrap(), "\n"]);
        recorded = own.collect::<String>().replace(&format!("{BIN_DIR}:"), "");
    }
    assert!(sent == recorded, "these calls were sent:\n{sent}");
}
