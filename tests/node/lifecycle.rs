//! The chart's pod installs the plugins from the image and offers the VFs, and the example's pod gets its rails.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;
use support::host::{self, PfAddresses, Vf};
use support::{Cluster, Invocation, Pod, lab, sh, wait_until};

use crate::pods::RunningPod;
use crate::status::{deploy, node, wait_for_both_rails};

/// The agent also excludes each PF's address.
fn pod_holders(cluster: &Cluster) -> Vec<String> {
    cluster.holders().into_iter().filter(|holder| holder != "excluded").collect()
}

fn the_agent_gives_back_what_a_sandbox_held_that_died_without_a_del(cluster: &Cluster) {
    let (before, holders, pod) = (host::snapshot(), pod_holders(cluster), Pod::create());
    let mut config = lab::json_file("conf-examples/two-rails.conflist")["plugins"][0].take();
    (config["name"], config["deviceID"], config["vlan"]) = (json!("rails"), json!(Vf::new(0, 3).address), json!(240));
    Invocation::of("/opt/cni/bin/cni-sriov-rdma".into(), &config).env("CNI_PATH", "/opt/cni/bin").pod(&pod).add().ok();
    assert_eq!(pod_holders(cluster).len(), holders.len() + 1);
    pod.netns.destroy();
    wait_until("the agent has swept", || pod_holders(cluster) == holders && host::snapshot() == before);
}

fn words(text: &str) -> BTreeSet<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

#[test]
fn the_image_makes_a_node_ready_and_two_unprivileged_pods_have_their_own_rails_until_they_are_deleted() {
    let (_pfs, deployment, before) = (PfAddresses::add(), deploy(), host::snapshot());
    let (cluster, namespace) = (&deployment.cluster, &deployment.cluster.namespace);
    let config = fs::read_to_string(lab::repository("conf-examples/two-rails.devices.json")).unwrap();
    let metadata = json!({"name": "railyard-devices", "namespace": namespace});
    deployment.apply_object(
        &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"devices.json": config}}),
    );
    let agent = RunningPod::agent(&deployment);
    assert_eq!(sh("ls /opt/cni/bin | xargs"), "cni-sbr cni-sriov-rdma ipam-whereabouts-rs loopback multus-stand-in");
    wait_for_both_rails(cluster, [4, 4]);

    let pods = ["worker-0", "worker-1"].map(|name| RunningPod::example(cluster, "two-rails.pod.yaml", name));
    let mut seen = BTreeSet::new();
    for pod in &pods {
        pod.wait_until_running();
        let variables = pod.exec("env");
        let vf = |rail: &str| variables.lines().find_map(|line| line.strip_prefix(rail)).unwrap();
        let vfs = [vf("PCIDEVICE_RAILYARD_CNI_RAIL0="), vf("PCIDEVICE_RAILYARD_CNI_RAIL1=")];
        let [devices, files] = ["name", "uverbs"].map(|key| vfs.map(|vf| before[vf]["rdma"][key].as_str().unwrap()));
        assert!(devices.iter().all(|device| seen.insert(*device)));
        assert_eq!(words(&pod.exec("ls /sys/class/infiniband")), words(&devices.join(" ")));
        assert_eq!(words(&pod.exec("ls /dev/infiniband")), words(&format!("rdma_cm {}", files.join(" "))));
        let job = format!(
            "sh -ec 'eval \"$(railyard env)\"; : <>/dev/infiniband/{}; echo $NCCL_IB_HCA $(id -u) $(grep CapBnd /proc/self/status)'",
            files[0]
        );
        assert_eq!(pod.exec(&job), format!("={}:1,{}:1 1000 CapBnd: {:016}", devices[0], devices[1], 0));
    }
    assert_eq!(pod_holders(cluster).len(), 4);
    let address = pods[0].address("net2");
    assert!(address.starts_with("192.168.9."), "{address}");
    sh(&format!("ping -c 1 -w 20 -I rail1 {address}"));

    let diagnosis = agent.exec(&format!("railyard doctor -n {namespace} {namespace}/worker-0 || true"));
    assert!(diagnosis.contains(&address) && diagnosis.contains("tor-b"), "{diagnosis}");
    assert_eq!(agent.exec(&format!("railyard resources -n {namespace}")).matches("4 of 4").count(), 2);
    the_agent_gives_back_what_a_sandbox_held_that_died_without_a_del(cluster);
    let labels = [
        ("railyard.cni/sriov", "true"),
        ("railyard.cni/rdma", "true"),
        ("railyard.cni/rdma-mode", "exclusive"),
        ("railyard.cni/link-layer", "ethernet"),
        ("tor.railyard.cni/rail0", "tor-a"),
        ("tor.railyard.cni/rail1", "tor-b"),
    ];
    wait_until("the Node is labelled", || {
        let found = node(cluster).metadata.labels.unwrap();
        labels.iter().all(|(key, value)| found.get(*key).is_some_and(|found| found == value))
    });

    // The agent's pod takes its own token with it, as in an upgrade. The plugins' must still work.
    drop(agent);
    pods.iter().for_each(RunningPod::delete);
    drop(pods);
    assert_eq!(pod_holders(cluster), [""; 0]);
    assert_eq!(host::snapshot(), before);
}
