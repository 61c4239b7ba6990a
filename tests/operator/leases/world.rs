//! A deployment with Nodes, Pods and NADs, none of which outlive the test.

use std::ops::Deref;

use kube::Api;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, PostParams,
};
use serde_json::{Value, json};
use support::operator::{Deployment, NODE};
use support::{Daemon, Invocation, Pod, manual, sh_json, try_sh, wait_until};

/// An API version, a kind, and its plural.
pub type Kind = (&'static str, &'static str, &'static str);
pub const NADS: Kind = (
    "k8s.cni.cncf.io/v1",
    "NetworkAttachmentDefinition",
    "network-attachment-definitions",
);
pub const PODS: Kind = ("v1", "Pod", "pods");
pub const NODES: Kind = ("v1", "Node", "nodes");
pub const LEASES: Kind = ("coordination.k8s.io/v1", "Lease", "leases");

pub struct World(Deployment);

impl Deref for World {
    type Target = Deployment;

    fn deref(&self) -> &Deployment {
        &self.0
    }
}

impl World {
    pub fn create() -> Self {
        let world = Self(Deployment::installed());
        world.define(NADS.0, NADS.1, NADS.2);
        world.clear();
        world
    }

    /// Objects with a namespace are in `default`, except Leases.
    pub fn api(&self, kind: Kind) -> Api<DynamicObject> {
        let (group, version) = kind.0.split_once('/').unwrap_or(("", kind.0));
        let resource = ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(group, version, kind.1),
            kind.2,
        );
        let client = self.cluster.client.clone();
        match kind {
            LEASES => Api::namespaced_with(client, &self.cluster.namespace, &resource),
            _ if kind == NODES || group.ends_with(".k8s.io") => Api::all_with(client, &resource),
            _ => Api::namespaced_with(client, "default", &resource),
        }
    }

    /// Creates or replaces an object, and returns it or the server's refusal.
    pub fn try_put(&self, kind: Kind, name: &str, mut object: Value) -> Result<Value, String> {
        let (api, old) = (self.api(kind), self.get(kind, name));
        (
            object["apiVersion"],
            object["kind"],
            object["metadata"]["name"],
        ) = (kind.0.into(), kind.1.into(), name.into());
        object["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
        let (object, parameters) = (
            serde_json::from_value(object).unwrap(),
            PostParams::default(),
        );
        let written = match old {
            Value::Null => self.cluster.block_on(api.create(&parameters, &object)),
            _ => self
                .cluster
                .block_on(api.replace(name, &parameters, &object)),
        };
        written
            .map(|object| json!(object))
            .map_err(|error| error.to_string())
    }

    pub fn put(&self, kind: Kind, name: &str, object: Value) -> Value {
        self.try_put(kind, name, object).unwrap()
    }

    /// Null if there is none.
    pub fn get(&self, kind: Kind, name: &str) -> Value {
        json!(self.cluster.block_on(self.api(kind).get_opt(name)).unwrap())
    }

    pub fn delete(&self, kind: Kind, name: &str) {
        self.cluster
            .block_on(
                self.api(kind)
                    .delete(name, &DeleteParams::default().grace_period(0)),
            )
            .unwrap();
    }

    pub fn delete_all(&self, kind: Kind) {
        let at_once = DeleteParams::default().grace_period(0);
        self.cluster
            .block_on(
                self.api(kind)
                    .delete_collection(&at_once, &ListParams::default()),
            )
            .unwrap();
    }

    fn clear(&self) {
        [NADS, PODS, NODES]
            .into_iter()
            .for_each(|kind| self.delete_all(kind));
    }

    pub fn nad(&self, name: &str, config: &Value) {
        self.put(NADS, name, json!({"spec": {"config": config.to_string()}}));
    }

    pub fn node(&self, name: &str, is_ready: bool) {
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "Unknown" }});
        if !self.get(NODES, name).is_null() {
            self.delete(NODES, name);
        }
        self.put(NODES, name, json!({"status": {"conditions": [ready]}}));
    }

    pub fn set_out_of_service(&self, name: &str, is_out: bool) {
        let taint = json!({"key": "node.kubernetes.io/out-of-service", "value": "nodeshutdown", "effect": "NoExecute"});
        self.put(
            NODES,
            name,
            json!({"spec": {"taints": Vec::from_iter(is_out.then_some(taint))}}),
        );
    }

    /// A sandbox, and a Pod for it on a node.
    pub fn pod_on(&self, node: &str) -> Pod {
        self.register(Pod::create(), node, &json!({}))
    }

    pub fn register(&self, pod: Pod, node: &str, annotations: &Value) -> Pod {
        let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": "none"}]});
        let object = self.put(
            PODS,
            &pod.name,
            json!({"metadata": {"annotations": annotations}, "spec": spec}),
        );
        Pod {
            uid: object["metadata"]["uid"].as_str().unwrap().into(),
            ..pod
        }
    }

    /// The IPAM of this node.
    pub fn ipam(&self, config: &Value, pod: &Pod) -> Invocation {
        self.plugin("ipam-whereabouts-rs", config).pod(pod)
    }

    /// The IPAM of any node, which keeps its records apart from this one's.
    pub fn ipam_on(&self, node: &str, config: &Value, pod: &Pod) -> Invocation {
        let mut config = config.clone();
        if node != NODE {
            config["ipam"]["dataDir"] = json!(data_dir(node));
        }
        self.ipam(&config, pod).env("NODENAME", node)
    }

    /// The agent of another node.
    pub fn agent_on(&self, node: &str, arguments: &str) -> Daemon {
        self.start_agent(&format!(
            "--node {node} --data-dir {} {arguments}",
            data_dir(node)
        ))
    }

    /// Makes a Lease look as it does from any machine but its own.
    pub fn see_from_afar(&self, name: &str) {
        let lease = self
            .get(LEASES, name)
            .to_string()
            .replace(&sandbox::boot_id().unwrap(), "another-boot");
        self.put(LEASES, name, serde_json::from_str(&lease).unwrap());
    }

    /// The notes of the events that have this reason, about objects of this name.
    pub fn events(&self, reason: &str, name: &str) -> Vec<String> {
        let selector = format!("reason={reason},regarding.name={name}");
        let events = sh_json(&format!(
            "kubectl get events.events.k8s.io -n default --field-selector {selector} -o json"
        ));
        events["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|event| event["note"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Types the commands under a heading of the runbooks, and returns what they print.
    pub fn follow_runbook(&self, heading: &str, block: usize) -> Result<String, String> {
        let commands = manual::commands("docs/operate.md", heading).remove(block);
        let railyard = format!(
            r#"railyard() {{ "$RAILYARD_BIN/railyard" "$@" -n {}; }}"#,
            self.cluster.namespace
        );
        try_sh(&format!(
            "cd {:?}; {railyard}; kubectl() {{ command kubectl -n default \"$@\"; }}\n{commands}",
            self.bin_dir()
        ))
    }

    /// Runs a command as the administrator, and returns `action subject` for each outcome.
    #[track_caller]
    pub fn outcomes(&self, arguments: &str, status: i32) -> Vec<String> {
        outcomes(
            &self
                .as_administrator(&format!("{arguments} -o json"))
                .json(status),
        )
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.clear();
    }
}

fn data_dir(node: &str) -> String {
    format!("/var/lib/cni/railyard/other-nodes/{node}")
}

pub fn outcomes(report: &Value) -> Vec<String> {
    let line = |outcome: &Value| {
        ["action", "subject"]
            .map(|key| outcome[key].as_str().unwrap())
            .join(" ")
    };
    report.as_array().unwrap().iter().map(line).collect()
}

/// A network with just this address.
pub fn only(address: &str) -> Value {
    crate::network(&format!("{address}-{address}/24"))
}

pub fn holder(pod: &Pod) -> String {
    format!("default/{}/net1", pod.name)
}

/// Waits until a task has made whole runs that began after this call.
pub fn wait_for_runs(agent: &Daemon, task: &str, count: u8) {
    let before = agent.runs(task, "ok");
    wait_until("the task has run again", || {
        agent.runs(task, "ok") > before + f64::from(count)
    });
}
