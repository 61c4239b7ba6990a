//! The chain under containerd, for a real pod.
//!
//! The lab has no Multus, so the chain is the node's own network, with a VF named in it.

use std::fs;
use std::os::unix::fs::symlink;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, PostParams};
use serde_json::json;
use support::host::{self, PfAddresses, Vf};
use support::{Cluster, lab, sh, wait_until};

fn install(vf: &Vf) {
    for name in ["cni-sriov-rdma", "ipam-whereabouts-rs", "cni-sbr"] {
        symlink(lab::executable(name), format!("/opt/cni/bin/{name}")).unwrap();
    }
    symlink(lab::upstream("loopback"), "/opt/cni/bin/loopback").unwrap();
    let mut conflist = lab::json_file("conf-examples/two-rails.conflist");
    conflist["plugins"][0]["deviceID"] = json!(vf.address);
    fs::write("/etc/cni/net.d/10-rails.conflist", conflist.to_string()).unwrap();
}

#[test]
fn a_pod_that_the_kubelet_starts_has_its_rail_until_it_is_deleted() {
    lab::require("LAB_NODE", "the lab's kubelet and containerd");
    let (_pfs, cluster, before, vf) = (PfAddresses::add(), Cluster::create(), host::snapshot(), Vf::new(1, 0));
    let device = vf.rdma_device().unwrap();
    cluster.install_kubeconfig("/etc/cni/net.d/railyard.d/railyard.kubeconfig");
    install(&vf);

    let pods: Api<Pod> = Api::namespaced(cluster.client.clone(), &cluster.namespace);
    let pod = json!({
        "metadata": {"name": "worker-0"},
        "spec": {
            "nodeName": "lab", "terminationGracePeriodSeconds": 1, "automountServiceAccountToken": false,
            "containers": [{"name": "worker", "image": "lab/busybox:1", "imagePullPolicy": "Never"}]
        }
    });
    cluster.block_on(pods.create(&PostParams::default(), &serde_json::from_value(pod).unwrap())).unwrap();
    let status = || cluster.block_on(pods.get("worker-0")).unwrap().status.unwrap_or_default();
    wait_until("the pod runs", || status().phase.as_deref() == Some("Running") && status().pod_ip.is_some());

    let address = status().pod_ip.unwrap();
    assert!(address.starts_with("192.168.9."), "{address}");
    assert_eq!(cluster.holders(), [format!("{}/worker-0/eth0", cluster.namespace)]);
    let inside = sh("sandbox=$(ls /run/netns); ip netns exec $sandbox sh -c 'ls /sys/class/infiniband; ip rule'");
    assert!(
        inside.starts_with(&format!("{device}\n0:")) && inside.contains(&format!("from {address} lookup")),
        "{inside}"
    );
    assert!(!host::rdma_devices().contains(&device));
    sh(&format!("ping -c 1 -w 20 -I rail1 {address}"));

    cluster.block_on(pods.delete("worker-0", &DeleteParams::default())).unwrap();
    wait_until("the kubelet has removed the pod", || cluster.block_on(pods.get_opt("worker-0")).unwrap().is_none());
    assert_eq!(cluster.holders(), [""; 0]);
    assert_eq!(host::snapshot(), before);
}
