//! The ToRs of a node's PFs: in its labels, and in the names of its resources.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use support::operator::{Deployment, NODE, Run};
use support::{sh, sh_json, try_sh, wait_until};

use super::{devices_by_resource, two_rails};

/// The lab's Node with labels that are not the agent's, until the value ends.
struct NodeObject<'a>(&'a Deployment);

impl<'a> NodeObject<'a> {
    fn create(deployment: &'a Deployment) -> Self {
        let labels = json!({"rack": "7", "railyard.cni/rack": "7", "tor.railyard.cni/gone": "old"});
        deployment
            .apply_object(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE, "labels": labels}}));
        Self(deployment)
    }

    fn wait_for_labels(&self, tors: &[(&str, &str)]) {
        let mut expected = json!({
            "rack": "7", "railyard.cni/rack": "7",
            "railyard.cni/sriov": "true", "railyard.cni/rdma": "true", "railyard.cni/link-layer": "ethernet"
        });
        tors.iter()
            .for_each(|(rail, tor)| expected[format!("tor.railyard.cni/{rail}")] = json!(tor));
        wait_until(&format!("the labels are {expected}"), || {
            let mut labels =
                sh_json(&format!("kubectl get node {NODE} -o json"))["metadata"]["labels"].take();
            // The label removed here describes this machine, if the machine has an RDMA core.
            labels
                .as_object_mut()
                .unwrap()
                .remove("railyard.cni/rdma-mode");
            labels == expected
        });
    }

    fn add_network(&self, name: &str, tors: Value) {
        let config = json!({"ipam": {"type": "ipam-whereabouts-rs", "tors": tors}});
        self.0.apply_nad(
            &json!({"metadata": {"name": name}, "spec": {"config": config.to_string()}}),
        );
    }
}

impl Drop for NodeObject<'_> {
    fn drop(&mut self) {
        sh(&format!("kubectl delete node {NODE}"));
        _ = try_sh(&format!(
            "kubectl delete network-attachment-definitions --all -n {}",
            self.0.cluster.namespace
        ));
    }
}

#[test]
fn the_node_is_labelled_with_each_rails_tor_and_resources_can_be_named_after_it() {
    let (deployment, (tree, [a, b])) = (Deployment::installed(), two_rails());
    let node = NodeObject::create(&deployment);
    sh("ip address add 10.71.0.1/24 dev ens1");
    node.add_network(
        "by-node",
        json!([{"name": "any", "range": "10.70.0.0/24", "nodes": [NODE]}]),
    );
    let by_label = json!({"name": "Leaf 2", "range": "10.72.0.0/24", "pfs": ["ens2"], "node_labels": {"rack": "7"}});
    node.add_network(
        "rails",
        json!([{"name": "leaf-1", "range": "10.71.0.0/24"}, by_label]),
    );
    // Creation times are in whole seconds.
    sleep(Duration::from_secs(1));
    node.add_network(
        "a-newcomer",
        json!([{"name": "mine", "range": "10.71.0.0/16"}]),
    );
    let _agent = tree.start_agent(&deployment, "--interval 100ms");
    node.wait_for_labels(&[("ens1", "leaf-1"), ("ens2", "Leaf_2")]);

    let rail = json!({"resourceName": "rail0", "selectors": {"tors": ["leaf-1", "leaf-3"]}});
    tree.configure(json!({"nameBy": "tor", "resourceList": [rail]}));
    node.wait_for_labels(&[("rail0", "leaf-1"), ("Leaf_2", "Leaf_2")]);
    assert_eq!(
        Vec::from_iter(tree.resource("railyard.cni/Leaf_2").health().into_keys()),
        b
    );
    let report =
        Run::from_command(&mut tree.command(&deployment.node_command("resources -o json"))).json(0);
    assert_eq!(
        devices_by_resource(&report),
        json!({"intel.com/rail0": a, "railyard.cni/Leaf_2": b})
    );

    sh(&format!("kubectl label node {NODE} railyard.cni/sriov-"));
    node.wait_for_labels(&[("rail0", "leaf-1"), ("Leaf_2", "Leaf_2")]);
}

#[test]
fn the_agents_account_can_change_only_its_own_labels_on_its_own_node() {
    let deployment = Deployment::installed();
    let _node = NodeObject::create(&deployment);
    let [own, other] = [NODE, "elsewhere"].map(|node| deployment.agent_token_on(node));
    let patch = |token: &str, patch: Value| {
        try_sh(&format!(
            "kubectl --token {token} patch node {NODE} --dry-run=server --type merge -p '{patch}'"
        ))
    };
    let label = |key: &str, value: Value| json!({"metadata": {"labels": {key: value}}});
    wait_until("the policy holds", || {
        patch(&own, label("rack", json!("8"))).is_err()
    });
    patch(&own, label("railyard.cni/rdma", json!("true"))).unwrap();
    patch(&own, label("tor.railyard.cni/gone", json!(null))).unwrap();
    assert!(
        patch(&other, label("railyard.cni/rdma", json!("true")))
            .unwrap_err()
            .contains("only its own Node")
    );
    let taint = json!({"spec": {"taints": [{"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}]}});
    let annotation = json!({"metadata": {"annotations": {"a": "b"}}});
    for change in [
        label("rack", json!(null)),
        label("new", json!("a")),
        label("railyard.cni/rack", json!("8")),
        taint,
        annotation,
    ] {
        assert!(
            patch(&own, change)
                .unwrap_err()
                .contains("only Railyard's labels")
        );
    }
}
