//! Spiderpool's IPAM, which needs its agent, a pool, and a real Pod for each call.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use support::{Invocation, unique, wait_until};
use tempfile::TempDir;

use crate::Bench;
use crate::server::{NODE, Server};

/// Besides `spiderpool.spidernet.io_*.yaml`, its CRDs.
pub const EXECUTABLES: [&str; 2] = ["spiderpool", "spiderpool-agent"];

/// A running agent.
pub struct Spiderpool<'a> {
    bench: &'a Bench,
    server: &'a Server,
    agent: Child,
    directory: TempDir,
}

impl<'a> Spiderpool<'a> {
    /// The agent's health port listens on every address, of which the server's namespace has only its own.
    pub fn start(bench: &'a Bench, server: &'a Server) -> Self {
        let (upstream, directory) = (&bench.upstream, tempfile::tempdir().unwrap());
        server.sh(&format!(
            "cat {upstream:?}/spiderpool.spidernet.io_*.yaml | kubectl create -f -
             kubectl wait --for condition=established --all customresourcedefinitions"
        ));
        let (socket, config) = (
            directory.path().join("socket"),
            directory.path().join("config"),
        );
        let keys =
            json!({"enableIPv4": true, "tuneSysctlConfig": false, "ipamUnixSocketPath": socket});
        fs::write(&config, keys.to_string()).unwrap();
        let mut command = Command::new(upstream.join("spiderpool-agent"));
        command
            .args(["daemon", "--config-path"])
            .arg(config)
            .env("KUBECONFIG", &server.kubeconfig)
            .envs([
                ("SPIDERPOOL_NODE_NAME", NODE),
                ("SPIDERPOOL_POD_NAME", "agent"),
                ("SPIDERPOOL_POD_NAMESPACE", "default"),
                ("SPIDERPOOL_GOPS_LISTEN_PORT", ""),
                ("SPIDERPOOL_LOG_LEVEL", "error"),
            ])
            .stdout(Stdio::null());
        let agent = server.enter(|| command.spawn().unwrap());
        let spiderpool = Self {
            bench,
            server,
            agent,
            directory,
        };
        wait_until("Spiderpool's agent listens", || socket.exists());
        spiderpool
    }

    /// Calls for new pods, in a new pool that is the /22 at `prefix`.0.0.
    pub fn calls(&self, prefix: &str, count: usize) -> Vec<Invocation> {
        let pool = unique("pool-");
        let spec = json!({"ipVersion": 4, "subnet": format!("{prefix}.0.0/22"), "ips": [format!("{prefix}.0.1-{prefix}.3.254")]});
        self.create(&[
            json!({"apiVersion": "spiderpool.spidernet.io/v2beta1", "kind": "SpiderIPPool", "metadata": {"name": pool}, "spec": spec}),
        ]);
        let pod = |_| {
            let spec = json!({"nodeName": NODE, "containers": [{"name": "main", "image": "none"}]});
            let annotations = json!({"k8s.v1.cni.cncf.io/networks": "rail"});
            let metadata = json!({"name": unique("worker-"), "namespace": "default", "annotations": annotations});
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        };
        let ipam = json!({
            "type": "spiderpool", "default_ipv4_ippool": [pool], "ipam_unix_socket_path": self.path("socket"),
            "log_level": "error", "log_file_path": self.path("log"),
        });
        let call = |created: &str| {
            let (name, uid) = created.split_once('=').unwrap();
            self.bench.call(&self.bench.upstream.join("spiderpool"), &ipam).env(
                "CNI_ARGS",
                format!("IgnoreUnknown=true;K8S_POD_NAMESPACE=default;K8S_POD_NAME={name};K8S_POD_UID={uid}"),
            )
        };
        let created = self.create(&Vec::from_iter((0..count).map(pod)));
        created.split_whitespace().map(call).collect()
    }

    /// Returns `NAME=UID` for each object.
    fn create(&self, objects: &[Value]) -> String {
        let (file, list) = (
            self.path("objects"),
            json!({"apiVersion": "v1", "kind": "List", "items": objects}),
        );
        fs::write(&file, list.to_string()).unwrap();
        self.server.sh(&format!(
            "kubectl create --validate=false -f {file:?} -o jsonpath='{{.metadata.name}}={{.metadata.uid}} '"
        ))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}

impl Drop for Spiderpool<'_> {
    fn drop(&mut self) {
        _ = self.agent.kill();
        _ = self.agent.wait();
    }
}
