//! Railyard on the lab's node, where no controller runs its DaemonSet.

use std::sync::Once;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use support::node::{multus_stand_in, node};
use support::operator::Deployment;
use support::{Daemon, lab, wait_until};

/// The chart's objects and the example's NADs, on a node whose network is the stand-in for Multus.
pub fn deploy() -> Deployment {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        multus_stand_in::start(&lab::require("RAILYARD_BIN", "the built executables"))
    });
    let deployment = Deployment::apply();
    // These tests follow addresses that end with their pods. The `cluster` suite runs the example as it is.
    for mut nad in lab::yaml_file("conf-examples/two-rails.nad.yaml") {
        let config = nad["spec"]["config"].as_str().unwrap();
        nad["spec"]["config"] = config.replace(r#""reserve": "device","#, "").into();
        deployment.apply_nad(&nad);
    }
    // What an earlier test's agent offered must not be taken for this one's.
    let is_offered = |(name, amount): (String, Quantity)| name.contains('/') && amount.0 != "0";
    let allocatable = || node(&deployment.cluster).status?.allocatable;
    wait_until("the kubelet runs, and offers nothing", || {
        allocatable().is_some_and(|all| !all.into_iter().any(is_offered))
    });
    deployment
}

/// Starts an agent that is not in a pod, which is quicker.
pub fn start_agent(deployment: &Deployment, arguments: &str) -> Daemon {
    Daemon::start(deployment.node_command(&format!("agent --port 0 {arguments}")))
}
