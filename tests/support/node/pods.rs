//! Pods on the lab's kubelet.

use std::{env, thread};

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::Api;
use kube::api::{DeleteParams, PostParams};
use serde_json::{Value, json};

use crate::operator::NODE;
use crate::{Cluster, lab, sh, wait_until};

/// The image of the lab's pods. The image's `torchrun` only sleeps.
pub const IMAGE: &str = "lab/busybox:1";

/// A pod that is deleted with its value.
pub struct RunningPod<'a> {
    cluster: &'a Cluster,
    /// The pod's name.
    pub name: String,
}

impl<'a> RunningPod<'a> {
    /// Creates the pod on the lab's node, without waiting for it.
    pub fn create(cluster: &'a Cluster, mut pod: Value) -> Self {
        lab::require("LAB_NODE", "the lab's kubelet and containerd");
        pod["spec"]["terminationGracePeriodSeconds"] = json!(1);
        if env::var_os("LAB_SCHEDULER").is_none() {
            pod["spec"]["nodeName"] = json!(NODE);
        }
        let this = Self::named(cluster, pod["metadata"]["name"].as_str().unwrap());
        cluster
            .block_on(this.api().create(
                &PostParams::default(),
                &serde_json::from_value(pod).unwrap(),
            ))
            .unwrap();
        this
    }

    /// Takes charge of a pod that exists.
    pub fn named(cluster: &'a Cluster, name: &str) -> Self {
        Self {
            cluster,
            name: name.to_owned(),
        }
    }

    /// Creates an example's pod, with its own command but the lab's image and no GPU.
    pub fn example(cluster: &'a Cluster, file: &str, name: &str) -> Self {
        let mut pod = lab::yaml_file(&format!("conf-examples/{file}")).remove(0);
        pod["metadata"]["name"] = json!(name);
        let container = &mut pod["spec"]["containers"][0];
        container["image"] = json!(IMAGE);
        container["resources"]["limits"]
            .as_object_mut()
            .unwrap()
            .remove("nvidia.com/gpu")
            .unwrap();
        Self::create(cluster, pod)
    }

    /// Creates a pod that only sleeps, with one VF for each of these networks, whose resources are named like them.
    pub fn on_rails(cluster: &'a Cluster, name: &str, rails: &[&str]) -> Self {
        Self::on_networks(cluster, name, rails, rails)
    }

    /// Creates a pod that only sleeps, on these networks, with one VF of each of `rails`.
    pub fn on_networks(
        cluster: &'a Cluster,
        name: &str,
        networks: &[&str],
        rails: &[&str],
    ) -> Self {
        let count = |rail: &&str| {
            (
                format!("railyard.cni/{rail}"),
                rails
                    .iter()
                    .filter(|listed| *listed == rail)
                    .count()
                    .to_string(),
            )
        };
        let container = json!({"name": "worker", "image": IMAGE, "resources": {"limits": Value::from_iter(rails.iter().map(count))}});
        let metadata = json!({"name": name, "annotations": {"k8s.v1.cni.cncf.io/networks": networks.join(",")}});
        Self::create(
            cluster,
            json!({"metadata": metadata, "spec": {"containers": [container]}}),
        )
    }

    /// Waits until it runs.
    #[track_caller]
    pub fn wait_until_running(&self) {
        self.wait_for("it runs", |status| {
            assert_ne!(status.phase.as_deref(), Some("Failed"));
            status.phase.as_deref() == Some("Running") && status.pod_ip.is_some()
        });
    }

    /// The address of one of its interfaces.
    pub fn address(&self, interface: &str) -> String {
        let line = self.exec(&format!("ip -4 -o address show {interface}"));
        line.split(['/', ' '])
            .skip_while(|word| *word != "inet")
            .nth(1)
            .unwrap()
            .to_owned()
    }

    fn api(&self) -> Api<Pod> {
        Api::namespaced(self.cluster.client.clone(), &self.cluster.namespace)
    }

    /// The pod, as the API server has it now.
    pub fn object(&self) -> Pod {
        self.cluster.block_on(self.api().get(&self.name)).unwrap()
    }

    /// The pod's status.
    pub fn status(&self) -> PodStatus {
        self.object().status.unwrap_or_default()
    }

    /// Waits until its status is such.
    #[track_caller]
    pub fn wait_for(&self, what: &str, holds: impl Fn(&PodStatus) -> bool) {
        wait_until(&format!("for pod {}, {what}", self.name), || {
            holds(&self.status())
        });
    }

    /// What to put before a command, so that it runs in the pod's first container and with its rights.
    pub fn inside(&self) -> String {
        let id = self
            .status()
            .container_statuses
            .unwrap()
            .remove(0)
            .container_id
            .unwrap();
        format!(
            "runc --root /run/containerd/runc/k8s.io exec {}",
            id.trim_start_matches("containerd://")
        )
    }

    /// Runs a command there.
    pub fn exec(&self, command: &str) -> String {
        sh(&format!("{} {command}", self.inside()))
    }

    /// Asks for its end without waiting, so that several can end at once.
    pub fn delete(&self) {
        _ = self
            .cluster
            .block_on(self.api().delete(&self.name, &DeleteParams::default()));
    }
}

impl Drop for RunningPod<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let logs = "tail -n 15 /run/kubelet.log /var/log/pods/*/*/*.log || true";
            eprintln!("{}\n{}", json!(self.status()), sh(logs));
        }
        self.delete();
        wait_until("the kubelet has removed the pod", || {
            self.cluster
                .block_on(self.api().get_opt(&self.name))
                .unwrap()
                .is_none()
        });
    }
}
