//! Pods on the lab's kubelet. The lab runs no controllers and no kube-proxy, so this does their part.

use std::fs;
use std::net::TcpListener;
use std::sync::Once;
use std::thread;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::Api;
use kube::api::{DeleteParams, PostParams};
use serde_json::{Value, json};
use support::operator::{Deployment, NODE, manifest};
use support::{Cluster, lab, relay, sh, wait_until};

const IMAGE: &str = "lab/busybox:1";

/// A pod that is deleted with its value.
pub struct RunningPod<'a> {
    cluster: &'a Cluster,
    pub name: String,
}

impl<'a> RunningPod<'a> {
    /// Creates the pod on the lab's node, without waiting for it.
    pub fn create(cluster: &'a Cluster, mut pod: Value) -> Self {
        lab::require("LAB_NODE", "the lab's kubelet and containerd");
        (pod["spec"]["nodeName"], pod["spec"]["terminationGracePeriodSeconds"]) = (json!(NODE), json!(1));
        let this = Self { cluster, name: pod["metadata"]["name"].as_str().unwrap().to_owned() };
        cluster.block_on(this.api().create(&PostParams::default(), &serde_json::from_value(pod).unwrap())).unwrap();
        this
    }

    /// Creates an example's pod, which only sleeps and has no GPU.
    pub fn example(cluster: &'a Cluster, file: &str, name: &str) -> Self {
        let mut pod = lab::yaml_file(&format!("conf-examples/{file}")).remove(0);
        pod["metadata"]["name"] = json!(name);
        let container = &mut pod["spec"]["containers"][0];
        (container["image"], container["command"]) = (json!(IMAGE), Value::Null);
        container["resources"]["limits"].as_object_mut().unwrap().remove("nvidia.com/gpu").unwrap();
        Self::create(cluster, pod)
    }

    /// Creates a pod that only sleeps, with one VF for each of these networks, whose resources are named like them.
    pub fn on_rails(cluster: &'a Cluster, name: &str, rails: &[&str]) -> Self {
        let count =
            |rail: &&str| (format!("railyard.cni/{rail}"), rails.iter().filter(|it| *it == rail).count().to_string());
        let container = json!({"name": "worker", "image": IMAGE, "resources": {"limits": Value::from_iter(rails.iter().map(count))}});
        let metadata = json!({"name": name, "annotations": {"k8s.v1.cni.cncf.io/networks": rails.join(",")}});
        Self::create(cluster, json!({"metadata": metadata, "spec": {"containers": [container]}}))
    }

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
        line.split(['/', ' ']).skip_while(|word| *word != "inet").nth(1).unwrap().to_owned()
    }

    /// Starts the pod of the chart's DaemonSet, and waits until its readiness probe passes.
    pub fn agent(deployment: &'a Deployment) -> Self {
        serve_the_kubernetes_service();
        let namespace = &deployment.cluster.namespace;
        let authority =
            fs::read_to_string(lab::require("KUBECONFIG", "the control plane").replace("kubeconfig", "apiserver.crt"));
        deployment.apply_object(&json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "authority", "namespace": namespace},
            "data": {"ca.crt": authority.unwrap()}
        }));
        let mut pod =
            manifest(namespace).into_iter().find(|object| object["kind"] == "DaemonSet").unwrap()["spec"]["template"]
                .take();
        pod["metadata"]["name"] = json!("agent");
        mount_service_account(&mut pod["spec"]);
        let pod = Self::create(&deployment.cluster, pod);
        pod.wait_for("it is ready", |status| {
            status.container_statuses.iter().flatten().any(|container| container.ready)
        });
        pod
    }

    fn api(&self) -> Api<Pod> {
        Api::namespaced(self.cluster.client.clone(), &self.cluster.namespace)
    }

    pub fn status(&self) -> PodStatus {
        self.cluster.block_on(self.api().get(&self.name)).unwrap().status.unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, holds: impl Fn(&PodStatus) -> bool) {
        wait_until(&format!("for pod {}, {what}", self.name), || holds(&self.status()));
    }

    /// What to put before a command, so that it runs in the pod's first container and with its rights.
    pub fn inside(&self) -> String {
        let id = self.status().container_statuses.unwrap().remove(0).container_id.unwrap();
        format!("runc --root /run/containerd/runc/k8s.io exec {}", id.trim_start_matches("containerd://"))
    }

    /// Runs a command there.
    pub fn exec(&self, command: &str) -> String {
        sh(&format!("{} {command}", self.inside()))
    }

    /// Asks for its end without waiting, so that several can end at once.
    pub fn delete(&self) {
        _ = self.cluster.block_on(self.api().delete(&self.name, &DeleteParams::default()));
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
            self.cluster.block_on(self.api().get_opt(&self.name)).unwrap().is_none()
        });
    }
}

fn serve_the_kubernetes_service() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        sh("ip address add 10.96.0.1/32 dev lo");
        let listener = TcpListener::bind("10.96.0.1:443").unwrap();
        thread::spawn(move || relay(&listener, "10.0.2.2:6443"));
    });
}

/// What the ServiceAccount admission plugin adds to a pod.
fn mount_service_account(spec: &mut Value) {
    let namespace = json!({"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}});
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "authority"}}, {"downwardAPI": {"items": [namespace]}}]);
    spec["volumes"].as_array_mut().unwrap().push(json!({"name": "account", "projected": {"sources": sources}}));
    for kind in ["initContainers", "containers"] {
        let mount = json!({"name": "account", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
        spec[kind][0]["volumeMounts"].as_array_mut().unwrap().push(mount);
    }
}
