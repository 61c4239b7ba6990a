//! The `railyard` command and its agent, with no more rights than the chart gives them.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::{Cluster, Invocation, lab, wait_until};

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
    let text = fs::read_to_string(lab::repository("deploy/railyard.yaml")).unwrap();
    let text = text.replace("namespace: railyard", &format!("namespace: {namespace}"));
    let text = text.replace(
        "serviceaccount:railyard:",
        &format!("serviceaccount:{namespace}:"),
    );
    serde_saphyr::from_multiple(
        &text.replace("--namespace=railyard", &format!("--namespace={namespace}")),
    )
    .unwrap()
}

/// The chart's objects in a fresh namespace, and this machine as a node with empty CNI directories. One at a time.
pub struct Deployment {
    /// The administrator's view.
    pub cluster: Cluster,
    directory: TempDir,
}

impl Deployment {
    /// Applies the manifest, and waits until its rights hold.
    pub fn apply() -> Self {
        let deployment = Self {
            cluster: Cluster::create(),
            directory: tempfile::tempdir().unwrap(),
        };
        for directory in [
            "/etc/cni/net.d/railyard.d",
            "/var/lib/cni/railyard",
            "/var/log/railyard",
        ] {
            _ = fs::remove_dir_all(directory);
        }
        for object in manifest(&deployment.cluster.namespace) {
            deployment.apply_object(&object);
        }
        let administrator = fs::read_to_string(deployment.cluster.kubeconfig()).unwrap();
        let (before_user, _) = administrator.split_once("user: {token:").unwrap();
        let kubeconfig = format!(
            "{before_user}user: {{token: {}}}}}]\n",
            deployment.token_of("railyard-agent")
        );
        fs::write(deployment.agent_kubeconfig(), kubeconfig).unwrap();
        wait_until("the agent's rights hold", || {
            deployment.on_node("install --dry-run").status == 0
        });
        deployment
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
    pub fn start_agent(&self, arguments: &str) -> Agent {
        Agent::start(self.node_command(&format!("agent --port 0 --interval 200ms {arguments}")))
    }
}

/// A running agent, which ends with its value.
#[derive(Debug)]
pub struct Agent {
    process: Child,
    log: NamedTempFile,
    address: String,
}

impl Agent {
    /// Starts `railyard agent --port 0 ...`, and waits until it listens.
    pub fn start(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let process = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut agent = Self {
            process,
            log,
            address: String::new(),
        };
        wait_until("the agent listens", || {
            assert!(
                agent.process.try_wait().unwrap().is_none(),
                "the agent ended"
            );
            let log = agent.log();
            let address = log
                .split_once("serves http://")
                .and_then(|(_, rest)| rest.split_once('\n'));
            address
                .map(|(address, _)| agent.address = address.to_owned())
                .is_some()
        });
        agent
    }

    /// The agent's process ID.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// What the agent has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// A connection to its endpoints.
    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(&self.address).unwrap()
    }

    /// The status and body of one of them.
    pub fn get(&self, path: &str) -> (u16, String) {
        let mut connection = self.connect();
        write!(connection, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut reply = String::new();
        connection.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (
            head.split(' ').nth(1).unwrap().parse().unwrap(),
            body.to_owned(),
        )
    }

    /// The value of one series, named with its labels as `/metrics` prints them.
    pub fn metric(&self, series: &str) -> Option<f64> {
        self.get("/metrics")
            .1
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// How many runs of a task have ended with this outcome: `ok` or `failed`.
    pub fn runs(&self, task: &str, outcome: &str) -> f64 {
        self.metric(&format!(
            r#"railyard_duty_passes_total{{duty="{task}",outcome="{outcome}"}}"#
        ))
        .unwrap_or_default()
    }

    /// Sends the agent a signal.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().cast_signed()), signal).unwrap();
    }

    /// Waits until the agent has exited.
    pub fn exit_status(&mut self) -> ExitStatus {
        wait_until("the agent has exited", || {
            self.process.try_wait().unwrap().is_some()
        });
        self.process.wait().unwrap()
    }

    /// Waits until the last run of every task has succeeded.
    pub fn wait_until_ready(&self) {
        wait_until("the agent is ready", || self.get("/readyz").0 == 200);
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the agent's log:\n{}", self.log());
        }
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
