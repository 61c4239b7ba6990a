//! What the agents learn by LLDP.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use support::fabric::Fabric;
use support::operator::Run;
use support::{sh, try_sh, wait_until};

use crate::{events, label, messages};

#[test]
fn each_port_is_shown_and_labelled_with_its_switch_and_a_cable_in_the_wrong_leaf_is_named() {
    let mut fabric = Fabric::cabled(2, 3);
    let counter = "table netdev count {
        chain lldp { type filter hook ingress device swp1 priority 0; ether type 0x88cc counter; }; }";
    fabric.switches.leaves[0]
        .netns
        .sh(&format!("nft '{counter}'"));
    fabric.start_agents("");
    fabric.wait_for(&[]);
    let table = fabric
        .deployment
        .as_administrator("fabric --node NODE-2,node-8")
        .exits(0, &[]);
    let expected = "\
NODE     rail0         rail1
node-2   leaf-a swp2   leaf-b swp2
node-8   leaf-c swp8   leaf-d swp8

Faults: 0. Warnings: 0.
";
    assert_eq!(table, expected);
    fabric
        .deployment
        .as_administrator("fabric --node node-9")
        .exits(1, &["--node is \"node-9\""]);
    fabric
        .with_exec("fabric test")
        .exits(0, &["112 of 112 pairs"]);

    let group = |node: &str| label(node, "railyard.cni/leaf-group");
    wait_until("the Nodes have their labels", || {
        ["node-1", "node-2", "node-5"]
            .iter()
            .all(|node| group(node).is_string())
    });
    assert_eq!(label("node-5", "switch.railyard.cni/ens1"), "leaf-d");
    assert!(group("node-1") == group("node-2") && group("node-1") != group("node-5"));
    let kueue =
        std::fs::read_to_string(support::lab::repository("conf-examples/kueue.yaml")).unwrap();
    assert!(
        kueue.contains("nodeLabel: railyard.cni/leaf-group")
            && label("node-1", "railyard.cni/sriov") == "true"
    );

    let [leaf_a, leaf_b, ..] = &fabric.switches.leaves[..] else {
        unreachable!()
    };
    leaf_b.netns.sh("ip link set swp2 down");
    let report = fabric.wait_for(&["node-2 rail1 no-carrier"]);
    assert_eq!(
        messages(&report),
        ["node-2 rail1 (leaf-b port swp2) has no carrier"]
    );
    assert_eq!(group("node-1"), group("node-2"));

    fabric.switches.plug(Some(&leaf_b.netns), "swp2", leaf_a, 9);
    let report = fabric.wait_for(&["node-2 rail1 miscabled*"]);
    let message = "node-2 rail1 is on leaf-a port swp9, but the other 3 nodes of its group have rail1 on leaf-b";
    assert!(messages(&report)[0].starts_with(message), "{report}");
    wait_until("the event is there", || {
        events().contains(&format!("RailWithheld: {message}"))
    });
    assert_eq!(label("node-2", "switch.railyard.cni/ens1"), "leaf-a");

    leaf_a.netns.sh("ip link set swp9 down");
    sleep(Duration::from_secs(3));
    fabric.switches.plug(Some(&leaf_a.netns), "swp9", leaf_b, 2);
    fabric.wait_for(&[]);
    wait_until("the node is back in its group", || {
        group("node-1") == group("node-2")
    });
    assert!(
        leaf_a
            .netns
            .sh("nft list ruleset")
            .contains("counter packets 0 "),
        "the agent has sent LLDP"
    );
    a_node_may_write_only_its_own_report(&fabric);

    let mut removed = fabric.nodes.pop().unwrap();
    removed.agent = None;
    Run::from_command(&mut removed.railyard("uninstall")).exits(0, &[]);
    fabric.wait_for(&[]);
    assert_eq!(label("node-8", "railyard.cni/leaf-group"), json!(null));
}

fn a_node_may_write_only_its_own_report(fabric: &Fabric) {
    let namespace = &fabric.deployment.cluster.namespace;
    let as_node = format!(
        "kubectl --kubeconfig {:?} -n {namespace}",
        fabric.nodes[0].file("kubeconfig")
    );
    let [own, other] = ["railyard-ports-node-1", "railyard-ports-node-2"];
    let patch = |name: &str, patch: serde_json::Value| {
        let body = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": patch["labels"]},
            "data": patch["data"], "immutable": patch["immutable"],
        });
        let file = fabric.nodes[0].file("report.json");
        std::fs::write(&file, body.to_string()).unwrap();
        try_sh(&format!(
            "{as_node} apply --server-side --force-conflicts --dry-run=server --validate=false -f {file:?}"
        ))
    };
    patch(own, json!({"data": {"ports": "[]"}})).unwrap();
    for (name, change, refusal) in [
        (
            own,
            json!({"labels": {"railyard.cni/network": "true"}}),
            "only the report",
        ),
        (
            "railyard-devices",
            json!({"data": {"node": "node-1"}}),
            "only the report",
        ),
        (own, json!({"immutable": true}), "stay open"),
        (
            own,
            json!({"data": {"ports": "x".repeat(131_073)}}),
            "must be small",
        ),
        (
            "railyard-ports-node-9",
            json!({"data": {"node": "node-1"}}),
            "only for its own Node",
        ),
        (
            other,
            json!({"data": {"node": "node-1"}}),
            "only for its own Node",
        ),
    ] {
        assert!(patch(name, change).unwrap_err().contains(refusal), "{name}");
    }
    assert!(
        try_sh(&format!("{as_node} delete configmap {other} --wait=false"))
            .unwrap_err()
            .contains("its own Node")
    );
    sh(&format!(
        "kubectl -n {namespace} delete configmap {own} --wait=false"
    ));
    fabric.wait_for(&[]);
}
