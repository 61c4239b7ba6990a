//! The `railyard` command, its agent and its controller, with no more rights than the chart gives them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Cluster, Daemon, Invocation, confinement, lab, sh, unique, wait_until};

/// The node's name in these tests, and in the lab's kubelet.
pub const NODE: &str = "lab";
/// Where `railyard install` puts the plugins' kubeconfig.
pub const PLUGIN_KUBECONFIG: &str = "/etc/cni/net.d/railyard.d/railyard.kubeconfig";

/// What a run of `railyard` printed.
#[derive(Debug)]
#[must_use = "assert its exit status"]
pub struct Run {
    /// The exit status.
    pub status: i32,
    /// The command's stdout.
    pub stdout: String,
    /// The command's stderr.
    pub stderr: String,
}

impl Run {
    /// Runs a command to its end.
    pub fn from_command(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// Asserts the exit status, and that each part was printed on either stream. Returns stdout.
    #[track_caller]
    pub fn exits(self, status: i32, parts: &[&str]) -> String {
        let printed = format!("{}{}", self.stdout, self.stderr);
        assert_eq!(self.status, status, "{printed}");
        for part in parts {
            assert!(printed.contains(part), "{part:?} is not in: {printed}");
        }
        self.stdout
    }

    /// Asserts the exit status, and returns what `-o json` printed.
    #[track_caller]
    pub fn json(self, status: i32) -> Value {
        serde_json::from_str(&self.exits(status, &[])).unwrap()
    }
}

/// `railyard` with these arguments, which white space separates, and no cluster.
pub fn railyard(arguments: &str) -> Command {
    let mut command = Command::new(lab::executable("railyard"));
    command
        .env_clear()
        .env("KUBECONFIG", "/nonexistent")
        .args(arguments.split_whitespace());
    command
}

/// The objects of deploy/railyard.yaml, for another namespace.
pub fn manifest(namespace: &str) -> Vec<Value> {
    let mut text = fs::read_to_string(lab::repository("deploy/railyard.yaml")).unwrap();
    for before in [
        "namespace: ",
        "--namespace=",
        "serviceaccount:",
        "metadata.name: ",
    ] {
        text = text.replace(
            &format!("{before}railyard"),
            &format!("{before}{namespace}"),
        );
    }
    serde_saphyr::from_multiple(&text).unwrap()
}

/// The chart's objects in a fresh namespace, and this machine as a node with empty CNI directories. One at a time.
pub struct Deployment {
    /// The administrator's view.
    pub cluster: Cluster,
    directory: TempDir,
}

impl Deployment {
    /// The namespace and the node, for a test that installs the chart itself.
    pub fn without_chart() -> Self {
        for directory in [
            "/etc/cni/net.d/railyard.d",
            "/var/lib/cni/railyard",
            "/var/log/railyard",
        ] {
            _ = fs::remove_dir_all(directory);
        }
        Self {
            cluster: Cluster::create(),
            directory: tempfile::tempdir().unwrap(),
        }
    }

    /// The namespace `railyard`, for a test in which Helm installs the chart there.
    pub fn of_helm() -> Self {
        Self {
            cluster: Cluster::in_namespace("railyard"),
            directory: tempfile::tempdir().unwrap(),
        }
    }

    /// Applies the manifest, and waits until its rights hold.
    pub fn apply() -> Self {
        let deployment = Self::without_chart();
        deployment.apply_manifest();
        deployment.set_agent_token(&deployment.token_of("railyard-agent"));
        wait_until("the agent's rights hold", || {
            deployment.on_node("install --dry-run").status == 0
        });
        deployment
    }

    /// Leaves out the [`confinement`], under which this machine could not play several nodes.
    pub fn apply_manifest(&self) {
        for object in manifest(&self.cluster.namespace) {
            if !confinement::includes(&object) {
                self.apply_object(&object);
            }
        }
    }

    /// The same, after `railyard install`.
    pub fn installed() -> Self {
        let deployment = Self::apply();
        deployment.on_node("install").exits(0, &[]);
        deployment
    }

    /// Creates or updates any object, as the administrator.
    pub fn apply_object(&self, object: &Value) {
        let object: DynamicObject = serde_json::from_value(object.clone()).unwrap();
        let mut resource = ApiResource::from_gvk(
            &GroupVersionKind::try_from(object.types.as_ref().unwrap()).unwrap(),
        );
        resource.plural = resource.plural.replace(
            "networkattachmentdefinitions",
            "network-attachment-definitions",
        );
        let client = self.cluster.client.clone();
        let api: Api<DynamicObject> = match &object.metadata.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        let (name, params) = (
            object.metadata.name.as_ref().unwrap(),
            PatchParams::apply("test").force().validation_strict(),
        );
        self.cluster
            .block_on(api.patch(name, &params, &Patch::Apply(&object)))
            .unwrap();
    }

    /// The namespace's service accounts.
    pub fn accounts(&self) -> Api<ServiceAccount> {
        Api::namespaced(self.cluster.client.clone(), &self.cluster.namespace)
    }

    /// A new token of one of them.
    pub fn token_of(&self, account: &str) -> String {
        let (accounts, params, request) = (
            self.accounts(),
            PostParams::default(),
            TokenRequest::default(),
        );
        self.cluster
            .block_on(accounts.create_token_request(account, &params, &request))
            .unwrap()
            .status
            .unwrap()
            .token
    }

    /// A token such as the agent's pod on this node has.
    pub fn agent_token_on(&self, node: &str) -> String {
        let (name, namespace) = (unique("agent-"), &self.cluster.namespace);
        let spec = json!({"nodeName": node, "serviceAccountName": "railyard-agent", "containers": [{"name": "a", "image": "a"}]});
        let metadata = json!({"name": name, "namespace": namespace});
        self.apply_object(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
        );
        sh(&format!(
            "kubectl -n {namespace} create token railyard-agent --bound-object-kind Pod --bound-object-name {name}"
        ))
    }

    /// Makes the pod by which commands and Prometheus find a node's agent that the test runs itself.
    pub fn add_agent_pod(&self, node: &str, address: &str) -> String {
        let (name, namespace) = (format!("agent-{node}"), &self.cluster.namespace);
        let container = json!({"name": "agent", "image": "a", "ports": [{"name": "metrics", "containerPort": 9478}]});
        let spec = json!({
            "nodeName": node, "serviceAccountName": "railyard-agent", "containers": [container],
            "tolerations": [{"operator": "Exists"}],
        });
        // The chart's DaemonSet would adopt a pod that has no controller.
        let uid = sh(&format!(
            "kubectl get node {node} --ignore-not-found -o jsonpath={{.metadata.uid}}"
        ));
        let owner = json!([{"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": true}]);
        let (owner, labels) = (
            (!uid.is_empty()).then_some(owner),
            json!({"app.kubernetes.io/name": "railyard"}),
        );
        let metadata = json!({"name": name, "namespace": namespace, "labels": labels, "ownerReferences": owner});
        self.apply_object(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
        );
        let status = json!({"status": {"phase": "Running", "podIP": address}});
        sh(&format!(
            "kubectl -n {namespace} patch pod {name} --subresource status -p '{status}'"
        ));
        name
    }

    /// The text of a kubeconfig with this token.
    pub fn kubeconfig_with(&self, token: &str) -> String {
        let administrator = fs::read_to_string(self.cluster.kubeconfig()).unwrap();
        let (before_user, _) = administrator.split_once("user: {token:").unwrap();
        format!("{before_user}user: {{token: {token}}}}}]\n")
    }

    /// Chooses the token of the node's commands and of the agents that start from now on.
    pub fn set_agent_token(&self, token: &str) {
        fs::write(self.agent_kubeconfig(), self.kubeconfig_with(token)).unwrap();
    }

    /// A new kubeconfig with the controller's service account.
    pub fn controller_kubeconfig(&self) -> PathBuf {
        let path = self.directory.path().join(unique("controller.kubeconfig-"));
        fs::write(
            &path,
            self.kubeconfig_with(&self.token_of("railyard-controller")),
        )
        .unwrap();
        path
    }

    /// `railyard controller`, as its pod would run it.
    pub fn controller_command(&self, arguments: &str) -> Command {
        let mut command = railyard(&format!(
            "controller --port 0 -n {} {arguments}",
            self.cluster.namespace
        ));
        command.env("KUBECONFIG", self.controller_kubeconfig());
        command
    }

    /// Starts a controller whose tasks repeat quickly.
    pub fn start_controller(&self, arguments: &str) -> Daemon {
        Daemon::start(self.controller_command(&format!("--interval 200ms {arguments}")))
    }

    /// The nodes for which the controller has written an index of Leases, sorted.
    pub fn indexed_nodes(&self) -> Vec<String> {
        let nodes = sh(&format!(
            "kubectl -n {} get configmaps -l railyard.cni/lease-index -o jsonpath={{.items[*].data.node}}",
            self.cluster.namespace
        ));
        let mut nodes = Vec::from_iter(nodes.split_whitespace().map(str::to_owned));
        nodes.sort();
        nodes
    }

    /// A kubeconfig with the agent's service account.
    pub fn agent_kubeconfig(&self) -> PathBuf {
        self.directory.path().join("agent.kubeconfig")
    }

    /// The node's directory of plugins.
    pub fn bin_dir(&self) -> PathBuf {
        self.directory.path().join("bin")
    }

    /// A call of an installed plugin.
    pub fn plugin(&self, name: &str, config: &Value) -> Invocation {
        Invocation::for_program(self.bin_dir().join(name), config).env("CNI_PATH", self.bin_dir())
    }

    /// Runs a command as the cluster's administrator.
    pub fn as_administrator(&self, arguments: &str) -> Run {
        Run::from_command(
            railyard(arguments)
                .args(["-n", &self.cluster.namespace])
                .env("KUBECONFIG", self.cluster.kubeconfig()),
        )
    }

    /// A command that takes the node's options, as the agent's pod would run it.
    pub fn node_command(&self, arguments: &str) -> Command {
        let mut command = railyard(arguments);
        command
            .args(["-n", &self.cluster.namespace])
            .arg("--bin-dir")
            .arg(self.bin_dir());
        command
            .env("NODE_NAME", NODE)
            .env("KUBECONFIG", self.agent_kubeconfig());
        command
    }

    /// Runs one.
    pub fn on_node(&self, arguments: &str) -> Run {
        Run::from_command(&mut self.node_command(arguments))
    }

    /// Starts an agent whose tasks repeat quickly.
    pub fn start_agent(&self, arguments: &str) -> Daemon {
        Daemon::start(self.node_command(&format!("agent --port 0 --interval 200ms {arguments}")))
    }
}
