//! A fresh etcd and kube-apiserver, so that no row meets what another left.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use netlink::Namespace;
use support::{definition, lab, sh, try_sh, wait_until};

/// The node that calls the IPAMs.
pub const NODE: &str = "node";

/// A control plane in a network namespace of its own. The server ends when its stdin does.
pub struct Server {
    process: Child,
    namespace: Namespace,
    pub kubeconfig: PathBuf,
}

impl Server {
    pub fn start() -> Self {
        let mut command = Command::new(lab::repository("tests/lab/control-plane"));
        command
            .args(["sh", "-c", "echo $$ $KUBECONFIG; exec cat"])
            .env_remove("LAB_ISOLATED");
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next();
        let line = line.expect("the control plane did not start").unwrap();
        let (id, kubeconfig) = line.split_once(' ').unwrap();
        let namespace = Namespace::at(Path::new(&format!("/proc/{id}/ns/net")))
            .unwrap()
            .unwrap();
        let server = Self {
            process,
            namespace,
            kubeconfig: kubeconfig.into(),
        };
        let is_ready = format!("kubectl --kubeconfig {kubeconfig} get --raw /readyz");
        server.enter(|| wait_until("the API server is ready", || try_sh(&is_ready).is_ok()));
        server
    }

    /// A server that also serves whereabouts' resources.
    pub fn for_whereabouts() -> Self {
        let server = Self::start();
        for kind in ["IPPool", "OverlappingRangeIPReservation"] {
            let plural = format!("{}s", kind.to_lowercase());
            let definition = definition("whereabouts.cni.cncf.io/v1alpha1", kind, &plural);
            server.sh(&format!("echo '{definition}' | kubectl apply -f -"));
        }
        server.sh("kubectl wait --for condition=established --all customresourcedefinitions");
        server
    }

    /// Applies the chart's objects, and returns a kubeconfig such as `railyard install` gives the plugins of [`NODE`].
    pub fn install_chart(&self) -> PathBuf {
        let token = self.sh(&format!(
            r#"(kubectl apply -f {:?}
                echo '{{"apiVersion": "v1", "kind": "Node", "metadata": {{"name": "{NODE}"}}}}' | kubectl create -f -) >/dev/null
               kubectl -n railyard create token railyard-plugins --bound-object-kind Node --bound-object-name {NODE}"#,
            lab::repository("deploy/railyard.yaml")
        ));
        let path = self.kubeconfig.with_extension("plugins");
        fs::copy(&self.kubeconfig, &path).unwrap();
        self.sh(&format!(
            "export KUBECONFIG={path:?}; kubectl config set-credentials plugins --token {token}
             kubectl config set-context --current --user plugins --namespace railyard"
        ));
        let nameless = r#"{"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "a"}}"#;
        let create = format!(
            "echo '{nameless}' | kubectl --kubeconfig {path:?} create --dry-run=server -f - 2>&1 || true"
        );
        wait_until("the policies hold", || {
            self.sh(&create).contains("railyard-leases")
        });
        path
    }

    /// Runs `work` where the server can be reached.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.namespace.run(|| Ok(work())).unwrap()
    }

    /// Runs a script as `tests/lab/control-plane` would.
    pub fn sh(&self, script: &str) -> String {
        self.enter(|| {
            sh(&format!(
                "export LAB_CONTROL_PLANE=1 KUBECONFIG={}; {script}",
                self.kubeconfig.display()
            ))
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.wait();
    }
}
