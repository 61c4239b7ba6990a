//! The lab's Node, as the scheduler sees it.

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::Api;
use support::operator::{Agent, Deployment, NODE};
use support::{Cluster, lab, wait_until};

use crate::multus_stand_in;

/// The chart's objects and the example's NADs, on a node whose network is the stand-in for Multus.
pub fn deploy() -> Deployment {
    multus_stand_in::start();
    let deployment = Deployment::apply();
    lab::yaml_file("conf-examples/two-rails.nad.yaml").iter().for_each(|nad| deployment.apply_nad(nad));
    // What an earlier test's agent offered must not be taken for this one's.
    let is_offered = |(name, amount): (String, Quantity)| name.contains('/') && amount.0 != "0";
    let allocatable = || node(&deployment.cluster).status?.allocatable;
    wait_until("the kubelet runs, and offers nothing", || {
        allocatable().is_some_and(|all| !all.into_iter().any(is_offered))
    });
    deployment
}

/// Starts an agent that is not in a pod, which is quicker.
pub fn start_agent(deployment: &Deployment, arguments: &str) -> Agent {
    Agent::start(deployment.node_command(&format!("agent --port 0 {arguments}")))
}

pub fn node(cluster: &Cluster) -> Node {
    cluster.block_on(Api::all(cluster.client.clone()).get_opt(NODE)).unwrap().unwrap_or_default()
}

/// A resource's capacity, and how much of it is allocatable.
pub fn offered(cluster: &Cluster, resource: &str) -> [u32; 2] {
    let status = node(cluster).status.unwrap_or_default();
    let count = |amount: &str| amount.replace('k', "000").parse().unwrap();
    [status.capacity, status.allocatable].map(|all| all.and_then(|all| Some(count(&all.get(resource)?.0))).unwrap_or(0))
}

#[track_caller]
pub fn wait_for_offer(cluster: &Cluster, resource: &str, expected: [u32; 2]) {
    wait_until(&format!("the Node has {expected:?} of {resource}"), || offered(cluster, resource) == expected);
}

#[track_caller]
pub fn wait_for_both_rails(cluster: &Cluster, expected: [u32; 2]) {
    for rail in ["railyard.cni/rail0", "railyard.cni/rail1"] {
        wait_for_offer(cluster, rail, expected);
    }
}
