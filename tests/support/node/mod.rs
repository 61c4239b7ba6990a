//! The VM as a Kubernetes node: its pods, its network and its Node object.

pub mod multus_stand_in;
pub mod pods;

use std::{env, fs};

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde_json::{Value, json};

use crate::operator::NODE;
use crate::{Cluster, lab, wait_until};

/// Where the runtime finds its plugins.
pub const BIN_DIR: &str = "/opt/cni/bin";

/// Installs upstream's reference plugins that pods' `eth0` needs, and returns that network's config.
pub fn install_pod_network() -> Value {
    lab::require("LAB_NODE", "the lab's kubelet and containerd");
    for plugin in ["loopback", "ptp", "host-local"] {
        fs::copy(lab::upstream(plugin), format!("{BIN_DIR}/{plugin}")).unwrap();
    }
    let routes = json!([{"dst": "0.0.0.0/0"}]);
    let subnet = format!(
        "10.244.{}.0/24",
        env::var("LAB_MACHINE").unwrap_or("0".into())
    );
    let ipam = json!({"type": "host-local", "subnet": subnet, "routes": routes, "dataDir": "/run/pod-network"});
    let network =
        json!({"cniVersion": "0.3.1", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]});
    fs::write("/etc/cni/net.d/10-pods.conflist", network.to_string()).unwrap();
    network
}

/// The Node, or an empty one until the kubelet has registered.
pub fn node(cluster: &Cluster) -> Node {
    cluster
        .block_on(Api::all(cluster.client.clone()).get_opt(NODE))
        .unwrap()
        .unwrap_or_default()
}

/// A resource's capacity, and how much of it is allocatable.
pub fn offered(cluster: &Cluster, resource: &str) -> [u32; 2] {
    let status = node(cluster).status.unwrap_or_default();
    let count = |amount: &str| amount.replace('k', "000").parse().unwrap();
    [status.capacity, status.allocatable].map(|all| {
        all.and_then(|all| Some(count(&all.get(resource)?.0)))
            .unwrap_or(0)
    })
}

/// Waits until [`offered`] gives this.
#[track_caller]
pub fn wait_for_offer(cluster: &Cluster, resource: &str, expected: [u32; 2]) {
    wait_until(&format!("the Node has {expected:?} of {resource}"), || {
        offered(cluster, resource) == expected
    });
}

/// The same, for the two resources of the examples.
#[track_caller]
pub fn wait_for_both_rails(cluster: &Cluster, expected: [u32; 2]) {
    for rail in ["railyard.cni/rail0", "railyard.cni/rail1"] {
        wait_for_offer(cluster, rail, expected);
    }
}
