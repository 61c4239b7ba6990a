//! The chart's pod installs the plugins from the image, and containerd runs the chain for a real pod.
//!
//! The lab has no Multus, so the chain is the node's own network, with a VF named in it.

use std::fs;

use serde_json::json;
use support::host::{self, PfAddresses, Vf};
use support::operator::Deployment;
use support::{Cluster, Invocation, Pod, lab, sh, wait_until};

use crate::kubelet::RunningPod;

fn configure_network(vf: &Vf) {
    fs::copy(lab::upstream("loopback"), "/opt/cni/bin/loopback").unwrap();
    let mut conflist = lab::json_file("conf-examples/two-rails.conflist");
    conflist["plugins"][0]["deviceID"] = json!(vf.address);
    fs::write("/etc/cni/net.d/10-rails.conflist", conflist.to_string()).unwrap();
}

/// The agent also excludes each PF's address.
fn pod_holders(cluster: &Cluster) -> Vec<String> {
    cluster.holders().into_iter().filter(|holder| holder != "excluded").collect()
}

fn the_agent_gives_back_what_a_sandbox_held_that_died_without_a_del(cluster: &Cluster) {
    let (before, holders, pod) = (host::snapshot(), pod_holders(cluster), Pod::create());
    let mut config = lab::json_file("conf-examples/two-rails.conflist")["plugins"][0].take();
    (config["name"], config["deviceID"], config["vlan"]) = (json!("rails"), json!(Vf::new(0, 1).address), json!(240));
    Invocation::of("/opt/cni/bin/cni-sriov-rdma".into(), &config).env("CNI_PATH", "/opt/cni/bin").pod(&pod).add().ok();
    assert_eq!(pod_holders(cluster).len(), holders.len() + 1);
    pod.netns.destroy();
    wait_until("the agent has swept", || pod_holders(cluster) == holders && host::snapshot() == before);
}

#[test]
fn the_image_makes_a_node_ready_and_a_pod_has_its_rail_until_it_is_deleted() {
    let (_pfs, deployment, before, vf) = (PfAddresses::add(), Deployment::apply(), host::snapshot(), Vf::new(1, 0));
    let (cluster, device) = (&deployment.cluster, vf.rdma_device().unwrap());
    configure_network(&vf);
    let agent = RunningPod::agent(&deployment);
    assert_eq!(sh("ls /opt/cni/bin | xargs"), "cni-sbr cni-sriov-rdma ipam-whereabouts-rs loopback");

    let pod = RunningPod::sleeper(cluster, "worker-0");
    let address = pod.status().pod_ip.unwrap();
    assert!(address.starts_with("192.168.9."), "{address}");
    assert_eq!(pod_holders(cluster), [format!("{}/worker-0/eth0", cluster.namespace)]);
    assert_eq!(pod.exec("ls /sys/class/infiniband"), device);
    assert!(pod.exec("ip rule").contains(&format!("from {address} lookup")));
    assert!(!host::rdma_devices().contains(&device));
    sh(&format!("ping -c 1 -w 20 -I rail1 {address}"));

    let diagnosis = agent.exec(&format!("railyard doctor -n {0} {0}/worker-0 || true", cluster.namespace));
    for part in [&vf.address, &device, &address, "tor-b"] {
        assert!(diagnosis.contains(part), "{part} is not in {diagnosis}");
    }
    the_agent_gives_back_what_a_sandbox_held_that_died_without_a_del(cluster);

    // The agent's pod takes its own token with it, as in an upgrade. The plugins' must still work.
    drop(agent);
    drop(pod);
    assert_eq!(pod_holders(cluster), [""; 0]);
    assert_eq!(host::snapshot(), before);
}
