//! A node in a namespace: a real agent, with a stand-in for sysfs and veth links as its PFs.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use super::switches::Switches;
use crate::operator::{Deployment, railyard};
use crate::tree::Tree;
use crate::{Daemon, Netns, sh, wrapped};

/// The node `node-N`, whose PFs `ens0`, `ens1` and so on are on port N of its rack's leaves.
pub struct LightNode {
    /// The name.
    pub name: String,
    /// The agent, unless the test has stopped it.
    pub agent: Option<Daemon>,
    /// The node's sysfs and files.
    pub tree: Tree,
    /// The node's links.
    pub netns: Netns,
    /// The VFs of each PF.
    pub vfs: Vec<Vec<String>>,
    namespace: String,
    address: String,
}

impl LightNode {
    /// Cables the node and registers it, but starts no agent. Each PF gets the address N of its leaf's subnet.
    pub fn create(deployment: &Deployment, switches: &Switches, rack: usize, number: u8) -> Self {
        let (name, address) = (format!("node-{number}"), format!("10.0.2.{}", 100 + number));
        let (netns, mut tree, mut vfs) = (Netns::new("node"), Tree::default(), Vec::new());
        for rail in 0..switches.rails {
            let (pf, leaf) = (format!("ens{rail}"), switches.leaf(rack, rail));
            vfs.push(netns.enter(|| {
                tree.add_nic(&format!("0000:{rail}8:00.0/0000:{rail}9:00.0"), &pf, 4, 0)
            }));
            switches.plug(Some(&netns), &format!("{pf}-tor"), leaf, number);
            netns.sh(&format!(
                "ip link set {pf} mtu {}; ip address add {}.{number}/24 dev {pf}",
                switches.mtu, leaf.subnet
            ));
        }
        sh(&format!(
            "ip link add {name} master mgmt up type veth peer name mgmt netns {}",
            netns.name()
        ));
        netns.sh(&format!("ip address add {address}/24 dev mgmt; ip link set mgmt up; ip route add default via 10.0.2.2"));
        deployment
            .apply_object(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}));
        let (pod, namespace) = (
            deployment.add_agent_pod(&name, &address),
            deployment.cluster.namespace.clone(),
        );
        let token = sh(&format!(
            "kubectl -n {namespace} create token railyard-agent --bound-object-kind Pod --bound-object-name {pod}"
        ));
        let kubeconfig = deployment.kubeconfig_with(&token);
        let from_node = kubeconfig.replace(
            "\"https://127.0.0.1:6443\"",
            "\"https://10.0.2.2:6443\", tls-server-name: kubernetes",
        );
        let node = Self {
            name,
            agent: None,
            tree,
            netns,
            vfs,
            namespace,
            address,
        };
        fs::write(node.file("kubeconfig"), from_node).unwrap();
        node
    }

    /// A path on the node's disk. `data` is its data directory, and `kubeconfig` its agent's.
    pub fn file(&self, name: &str) -> PathBuf {
        self.tree.data_dir().join(name)
    }

    /// A program as it would run on this node.
    pub fn command(&self, inner: &Command) -> Command {
        let netns = format!("--net={}", self.netns.path().display());
        wrapped(&["nsenter", &netns], &self.tree.command(inner))
    }

    /// A command that takes the node's options, as the agent's pod would run it.
    pub fn railyard(&self, arguments: &str) -> Command {
        let mut command = railyard(arguments);
        for (option, name) in [
            ("--data-dir", "data"),
            ("--config-dir", "config"),
            ("--bin-dir", "bin"),
        ] {
            command.arg(option).arg(self.file(name));
        }
        command
            .args(["-n", &self.namespace])
            .env("NODE_NAME", &self.name)
            .env("KUBECONFIG", self.file("kubeconfig"));
        self.command(&command)
    }

    /// Starts an agent, in place of any earlier one. No kubelet listens, so it is never ready.
    pub fn start_agent(&mut self, arguments: &str) {
        self.agent = None;
        let agent = format!(
            "agent --listen {} --kubelet-dir /run/kubelet {arguments}",
            self.address
        );
        self.agent = Some(Daemon::start(self.railyard(&agent)));
    }

    /// How many devices of a resource of the agent are healthy.
    pub fn healthy(&self, resource: &str) -> usize {
        let health = self
            .tree
            .resource(&format!("railyard.cni/{resource}"))
            .health();
        health
            .into_values()
            .filter(|is_healthy| *is_healthy)
            .count()
    }
}

impl Drop for LightNode {
    fn drop(&mut self) {
        _ = crate::try_sh(&format!(
            "ip link delete {0}; kubectl delete node {0}",
            self.name
        ));
    }
}
