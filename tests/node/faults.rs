//! Restarts and a lost link, on a node that has pods. One test has them all, since a pod takes long to start here.

use std::collections::BTreeMap;
use std::fs;

use support::device_plugin::Resource;
use support::host::{self, PfAddresses, SpareRail, Vf};
use support::node::pods::RunningPod;
use support::node::{node, offered, wait_for_both_rails, wait_for_offer};
use support::operator::{Deployment, Run, railyard};
use support::{Cluster, Daemon, sh, wait_until};

use crate::status::{deploy, start_agent};

fn health() -> BTreeMap<String, bool> {
    let of = |rail| Resource::connect(kubelet::DIRECTORY, &format!("railyard.cni/{rail}")).health();
    ["rail0", "rail1"].into_iter().flat_map(of).collect()
}

fn start_pods<'a>(cluster: &'a Cluster, name: &str, rails: &[&[&str]]) -> Vec<RunningPod<'a>> {
    let create = |(number, rails): (usize, &&[&str])| {
        RunningPod::on_rails(cluster, &format!("{name}-{number}"), rails)
    };
    let pods: Vec<RunningPod> = rails.iter().enumerate().map(create).collect();
    pods.iter().for_each(RunningPod::wait_until_running);
    pods
}

fn after_a_restart_with_five_vfs_in_pods_all_eight_are_healthy(
    deployment: &Deployment,
    agent: Daemon,
) -> Daemon {
    assert_eq!(host::rdma_devices().len(), 3);
    drop(agent);
    wait_for_both_rails(&deployment.cluster, [4, 0]);
    let agent = start_agent(deployment, "");
    wait_for_both_rails(&deployment.cluster, [4, 4]);
    assert_eq!(
        health(),
        Vf::all().into_iter().map(|vf| (vf.address, true)).collect()
    );
    agent
}

fn a_ninth_request_is_refused(cluster: &Cluster) {
    assert_eq!(host::rdma_devices(), [""; 0]);
    let pod = RunningPod::on_rails(cluster, "ninth", &["rail0"]);
    pod.wait_for("it is refused", |status| {
        status.phase.as_deref() == Some("Failed")
    });
    let message = pod.status().message.unwrap();
    assert!(message.contains("railyard.cni/rail0"), "{message}");
}

fn a_vf_whose_rdma_device_is_in_a_pod_is_refused_by_that_pods_name(pod: &RunningPod) {
    let variables = pod.exec("env");
    let vf = variables
        .lines()
        .find_map(|line| line.strip_prefix("PCIDEVICE_RAILYARD_CNI_RAIL1="))
        .unwrap();
    let refusal = Resource::connect(kubelet::DIRECTORY, "railyard.cni/rail1")
        .allocate(&[vf])
        .unwrap_err();
    let parts = [
        &format!("the RDMA device of {vf} is still in pod "),
        &format!("/{}: create this pod again", pod.name),
    ];
    assert!(
        parts.iter().all(|part| refusal.contains(*part)),
        "{refusal}"
    );
    // The self-test asks the kubelet before it looks for a journal.
    Run::from_command(&mut railyard(
        "selftest --pf rail1 --data-dir /run/no-journals",
    ))
    .exits(1, &["is in use by pod"]);
}

/// A partition key is one such thing: the host cannot read it while the RDMA device is in a pod.
fn vfs_in_pods_stay_in_a_resource_whose_selector_cannot_see_them(deployment: &Deployment) {
    let config = r#"{"resourcePrefix": "railyard.cni",
        "resourceList": [{"resourceName": "rail0", "selectors": {"pKeys": ["8005"], "isRdma": true}}]}"#;
    fs::write("/run/partition.json", config).unwrap();
    deployment
        .on_node("resources --device-config /run/partition.json")
        .exits(0, &["railyard.cni/rail0", "4 of 4"]);
}

fn the_kubelet_restarts_three_times(cluster: &Cluster, agent: &Daemon, pod: &RunningPod) {
    let registrations = || agent.log().matches("with the kubelet").count();
    let heartbeat = || {
        node(cluster)
            .status
            .unwrap()
            .conditions
            .unwrap()
            .pop()
            .unwrap()
            .last_heartbeat_time
    };
    let (container, ping) = (
        pod.inside(),
        format!("ping -c 1 -w 20 -I rail0 {}", pod.address("net1")),
    );
    for _ in 0..3 {
        let before = (registrations(), heartbeat());
        sh(&format!(
            "kill -9 {}",
            fs::read_to_string("/run/kubelet.pid").unwrap()
        ));
        sh(&ping);
        wait_until("both rails are registered again", || {
            registrations() >= before.0 + 2 && heartbeat() != before.1
        });
        wait_for_both_rails(cluster, [4, 4]);
        sh(&ping);
    }
    assert_eq!(pod.inside(), container);
    // A container starts only if the new kubelet reaches the agent.
    sh(&format!("{} KILL", container.replace(" exec ", " kill ")));
    pod.wait_for("its container runs again", |status| {
        status
            .container_statuses
            .iter()
            .flatten()
            .any(|container| container.restart_count == 1 && container.ready)
    });
}

fn one_pf_loses_its_carrier_and_regains_it(cluster: &Cluster, agent: &Daemon) {
    sh("ip link set rail1 down");
    wait_for_offer(cluster, "railyard.cni/rail1", [4, 0]);
    assert_eq!(offered(cluster, "railyard.cni/rail0"), [4, 4]);
    assert_eq!(
        health(),
        Vf::all()
            .into_iter()
            .map(|vf| (vf.address, vf.pf == "rail0"))
            .collect()
    );
    sh("ip link set rail1 up");
    wait_for_both_rails(cluster, [4, 4]);
    let log = agent.log();
    assert!(log.contains("the PF rail1 is down"), "{log}");
    let changes = log
        .lines()
        .filter(|line| line.contains("railyard.cni/rail0: ") && line.ends_with(" healthy"));
    assert_eq!(changes.count(), 1, "{log}");
}

fn under_another_name_the_vfs_of_running_pods_are_not_offered_again(deployment: &Deployment) {
    fs::write("/run/devices.json", r#"{"resourcePrefix": "example.com"}"#).unwrap();
    let agent = start_agent(deployment, "--device-config /run/devices.json");
    wait_for_offer(&deployment.cluster, "example.com/rail0", [4, 0]);
    assert!(agent.log().contains("has it as railyard.cni/rail0"));
}

#[test]
fn a_full_node_outlives_restarts_of_the_agent_and_the_kubelet_and_a_lost_link() {
    let (_spare, _pfs, deployment) = (SpareRail, PfAddresses::add(), deploy());
    let cluster = &deployment.cluster;
    deployment.on_node("install").exits(0, &[]);
    let agent = start_agent(&deployment, "");
    wait_for_both_rails(cluster, [4, 4]);
    let mut pods = start_pods(
        cluster,
        "early",
        &[&["rail0", "rail0", "rail0", "rail1", "rail1"]],
    );
    let agent = after_a_restart_with_five_vfs_in_pods_all_eight_are_healthy(&deployment, agent);
    pods.extend(start_pods(
        cluster,
        "late",
        &[&["rail0"], &["rail1"], &["rail1"]],
    ));

    a_ninth_request_is_refused(cluster);
    a_vf_whose_rdma_device_is_in_a_pod_is_refused_by_that_pods_name(&pods[2]);
    vfs_in_pods_stay_in_a_resource_whose_selector_cannot_see_them(&deployment);
    the_kubelet_restarts_three_times(cluster, &agent, &pods[1]);
    one_pf_loses_its_carrier_and_regains_it(cluster, &agent);
    drop(agent);
    under_another_name_the_vfs_of_running_pods_are_not_offered_again(&deployment);
    pods.iter().for_each(RunningPod::delete);
}
