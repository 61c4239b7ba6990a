//! An upgrade in place: an earlier commit's executables attach pods, and today's check, sweep and delete those pods.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use support::host::{self, PfAddresses, Vf};
use support::operator::{Deployment, NODE, PLUGIN_KUBECONFIG, Run, railyard};
use support::rig::{address_in, files_under};
use support::{Findings, Invocation, Pod, lab};

const DATA_DIR: &str = "/var/lib/cni/railyard";
/// The error code of a range that has no free address.
const EXHAUSTED: u32 = 110;

/// Two rails, in keys that the old release knows. Rail 0 has only three addresses, so that a test can fill the range.
fn network(datastore: &str) -> Value {
    let tors = json!([
        {"name": "tor-a", "range": "192.168.8.33-192.168.8.35/24", "gateway": "192.168.8.1"},
        {"name": "tor-b", "range": "192.168.9.33-192.168.9.99/24", "gateway": "192.168.9.1"},
    ]);
    let ipam = json!({"type": "ipam-whereabouts-rs", "datastore": datastore, "tors": tors});
    json!({
        "cniVersion": "1.0.0",
        "name": "rails",
        "plugins": [
            {"type": "cni-sriov-rdma", "mtu": 1400, "spoofchk": "off", "max_tx_rate": 100, "ipam": ipam},
            {"type": "cni-sbr"},
        ],
    })
}

/// The VM as a node on which `railyard install` has run.
struct Node {
    deployment: Deployment,
    network: Value,
    _pfs: PfAddresses,
}

/// One interface of a pod, with the result of the chain's ADD.
struct Attachment {
    chain: Vec<Invocation>,
    result: Value,
    address: String,
    holder: String,
}

impl Node {
    fn with_old_release(datastore: &str) -> Self {
        let deployment = Deployment::apply();
        let old = lab::require("LAB_OLD_EXECUTABLES", "an earlier commit's executables");
        let mut install = Command::new(Path::new(&old).join("railyard"));
        install
            .args(["install", "--node", NODE])
            .args(["--namespace", &deployment.cluster.namespace])
            .arg("--bin-dir")
            .arg(deployment.bin_dir())
            .env("KUBECONFIG", deployment.cluster.kubeconfig());
        Run::from_command(&mut install).exits(0, &[]);
        let node = Self {
            deployment,
            network: network(datastore),
            _pfs: PfAddresses::add(),
        };
        assert!(!node.has_todays_plugins());
        node
    }

    fn upgrade(&self) {
        self.deployment.on_node("install").exits(0, &[]);
        assert!(self.has_todays_plugins());
    }

    fn has_todays_plugins(&self) -> bool {
        let size = |path: PathBuf| path.metadata().unwrap().len();
        ["cni-sriov-rdma", "ipam-whereabouts-rs", "cni-sbr"]
            .into_iter()
            .all(|name| size(self.deployment.bin_dir().join(name)) == size(lab::executable(name)))
    }

    /// The calls of the installed plugins, in the order of ADD.
    fn chain(&self, pod: &Pod, ifname: &str, vf: &Vf) -> Vec<Invocation> {
        let call = |plugin: &Value| {
            self.deployment
                .plugin(plugin["type"].as_str().unwrap(), plugin)
                .with("cniVersion", self.network["cniVersion"].clone())
                .with("name", self.network["name"].clone())
                .with("deviceID", json!(vf.address))
                .pod(pod)
                .ifname(ifname)
        };
        let plugins = self.network["plugins"].as_array().unwrap();
        plugins.iter().map(call).collect()
    }

    fn attach(&self, pod: &Pod, ifname: &str, vf: &Vf) -> Attachment {
        let chain = self.chain(pod, ifname, vf);
        let mut result = chain[0].add().ok();
        for call in &chain[1..] {
            result = call.clone().with("prevResult", result).add().ok();
        }
        Attachment {
            chain,
            address: address_in(&result),
            result,
            holder: format!("default/{}/{ifname}", pod.name),
        }
    }

    /// Sweeps the node, and returns each outcome as its action and subject.
    fn sweep(&self, arguments: &str) -> Vec<String> {
        let report = self
            .deployment
            .on_node(&format!("sweep -o json {arguments}"))
            .json(0);
        let line = |outcome: &Value| {
            ["action", "subject"]
                .map(|key| outcome[key].as_str().unwrap())
                .join(" ")
        };
        report.as_array().unwrap().iter().map(line).collect()
    }

    /// Asserts that `railyard ip list` shows these pods' addresses and no other pod's.
    #[track_caller]
    fn assert_listed(&self, attachments: &[&Attachment]) {
        let report = self.deployment.as_administrator("ip list -o json").json(0);
        let mut listed = Vec::new();
        for entry in report["addresses"].as_array().unwrap() {
            let text = |key: &str| entry[key].as_str().unwrap();
            if !text("holder").starts_with("excluded") {
                listed.push((text("address"), text("holder")));
            }
        }
        let mut expected: Vec<(&str, &str)> = attachments
            .iter()
            .map(|attachment| (attachment.address.as_str(), attachment.holder.as_str()))
            .collect();
        listed.sort_unstable();
        expected.sort_unstable();
        assert_eq!(listed, expected);
    }

    /// Asserts that the rail's other two addresses are free, and that the live pod's address is not.
    fn assert_new_pods_avoid(&self, live: &Attachment) {
        let pods = [Pod::create(), Pod::create()];
        let attachments = [
            self.attach(&pods[0], "net1", &Vf::new(0, 1)),
            self.attach(&pods[1], "net1", &Vf::new(0, 2)),
        ];
        for attachment in &attachments {
            assert_ne!(attachment.address, live.address);
        }
        let one_too_many = Pod::create();
        let call = &self.chain(&one_too_many, "net1", &Vf::new(0, 3))[0];
        call.add().refused(EXHAUSTED, &[]);
        call.del().ok();
        attachments.iter().for_each(Attachment::delete);
    }
}

impl Drop for Node {
    /// The suite's other tests expect a node on which `railyard install` has not run.
    fn drop(&mut self) {
        _ = fs::remove_dir_all(Path::new(PLUGIN_KUBECONFIG).parent().unwrap());
    }
}

impl Attachment {
    fn check(&self) {
        for call in &self.chain {
            call.check(&self.result).ok();
        }
    }

    fn delete(&self) {
        for call in self.chain.iter().rev() {
            let call = call.clone().with("prevResult", self.result.clone());
            call.del().ok();
        }
    }
}

fn stored(directory: &str) -> Vec<PathBuf> {
    let mut files = files_under(&Path::new(DATA_DIR).join(directory));
    files.retain(|file| !file.ends_with("leases/lock"));
    files
}

/// Points the plugins at a server that never answers, while `work` runs.
fn without_the_api_server(work: impl FnOnce()) {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = fs::read_to_string(PLUGIN_KUBECONFIG).unwrap();
    let address = silent.local_addr().unwrap().to_string();
    fs::write(
        PLUGIN_KUBECONFIG,
        kubeconfig.replace("10.0.2.2:6443", &address),
    )
    .unwrap();
    work();
    fs::write(PLUGIN_KUBECONFIG, kubeconfig).unwrap();
}

fn assert_doctor_finds_healthy(pod: &Pod, attachment: &Attachment, vf: &Vf) {
    let findings = Findings::from_command(&mut railyard(&format!("doctor default/{}", pod.name)));
    let rule = format!("from {}/32 lookup", attachment.address);
    findings
        .has("ok net1 vf", &[&vf.address])
        .has("ok net1 lease", &[&attachment.address, &attachment.holder])
        .has("ok net1 rdma", &[])
        .has("ok net1 rules", &[&rule]);
}

fn assert_has_no_rail(pod: &Pod) {
    assert_eq!(
        pod.netns
            .sh("ip -br link | cut -d ' ' -f 1; ip rule | cut -f 1"),
        "lo\n0:\n32766:\n32767:"
    );
}

#[test]
fn pods_with_leases_are_checked_swept_and_deleted_after_an_upgrade() {
    let node = Node::with_old_release("kubernetes");
    let before = host::snapshot();
    let (live_pod, dead_pod, deleted_pod) = (Pod::create(), Pod::create(), Pod::create());
    let (live_vf, dead_vf) = (Vf::new(0, 0), Vf::new(0, 1));
    let live = node.attach(&live_pod, "net1", &live_vf);
    let second_rail = node.attach(&live_pod, "net2", &Vf::new(1, 0));
    let dead = node.attach(&dead_pod, "net1", &dead_vf);
    // This pod's namespace stays alive, so only the pending release can free the address.
    let deleted = node.attach(&deleted_pod, "net1", &Vf::new(0, 2));
    without_the_api_server(|| deleted.delete());
    assert_eq!(stored("vf/owed").len(), 1);
    dead_pod.crash();

    node.upgrade();
    live.check();
    second_rail.check();
    assert_doctor_finds_healthy(&live_pod, &live, &live_vf);
    node.assert_listed(&[&live, &second_rail, &dead, &deleted]);

    let outcomes = node.sweep("--only node");
    assert!(
        outcomes.contains(&format!("restored {}", dead_vf.address)),
        "{outcomes:?}"
    );
    assert_eq!(host::snapshot()[&dead_vf.address], before[&dead_vf.address]);
    assert_eq!(stored("vf/owed"), Vec::<PathBuf>::new());
    node.assert_listed(&[&live, &second_rail]);
    node.assert_new_pods_avoid(&live);
    live.check();

    second_rail.delete();
    live.delete();
    assert_has_no_rail(&live_pod);
    assert_eq!(host::snapshot(), before);
    node.assert_listed(&[]);
    assert_eq!(stored(""), Vec::<PathBuf>::new());
}

#[test]
fn pods_on_the_file_store_are_checked_swept_and_deleted_after_an_upgrade() {
    let node = Node::with_old_release("file");
    let before = host::snapshot();
    let (live_pod, dead_pod) = (Pod::create(), Pod::create());
    let (live_vf, dead_vf) = (Vf::new(0, 0), Vf::new(0, 1));
    let live = node.attach(&live_pod, "net1", &live_vf);
    node.attach(&dead_pod, "net1", &dead_vf);
    dead_pod.crash();
    assert_eq!(stored("leases").len(), 2);

    node.upgrade();
    live.check();
    assert_doctor_finds_healthy(&live_pod, &live, &live_vf);

    assert_eq!(
        node.sweep("--no-cluster"),
        [format!("restored {}", dead_vf.address)]
    );
    assert_eq!(host::snapshot()[&dead_vf.address], before[&dead_vf.address]);
    let lease = Path::new(DATA_DIR).join(format!("leases/{}.json", live.address));
    assert_eq!(stored("leases"), [lease]);
    node.assert_new_pods_avoid(&live);
    live.check();

    live.delete();
    assert_has_no_rail(&live_pod);
    assert_eq!(host::snapshot(), before);
    assert_eq!(stored(""), Vec::<PathBuf>::new());
}
