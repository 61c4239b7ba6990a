//! Pods on the VM's rails, and ways to break the node that are repaired afterwards.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use support::host::Vf;
use support::operator::railyard;
use support::{Findings, Invocation, Pod, lab};

/// The two-rail example, with each PF's address as its ToR's gateway, so that one answers.
pub fn network() -> Value {
    let mut network = lab::two_rails_without_reserve();
    for (tor, gateway) in [(0, "192.168.8.1"), (1, "192.168.9.1")] {
        network["plugins"][0]["ipam"]["tors"][tor]["gateway"] = gateway.into();
    }
    network
}

/// The same without a cluster.
pub fn network_on_files() -> Value {
    let mut network = network();
    network["plugins"][0]["ipam"]["datastore"] = "file".into();
    network
}

/// A pod whose VFs are given back when it ends.
pub struct Guest {
    pub pod: Pod,
    calls: Vec<Invocation>,
}

impl Guest {
    pub fn create() -> Self {
        Self {
            pod: Pod::create(),
            calls: Vec::new(),
        }
    }

    /// The call of one plugin of a conflist.
    pub fn call(&self, network: &Value, plugin: &Value, ifname: &str, vf: &Vf) -> Invocation {
        let call = Invocation::new(plugin["type"].as_str().unwrap(), plugin)
            .pod(&self.pod)
            .ifname(ifname);
        call.with("name", network["name"].clone())
            .with("cniVersion", json!("1.0.0"))
            .with("deviceID", json!(vf.address))
    }

    /// Runs the chain, and returns the first address.
    pub fn attach(&mut self, network: &Value, ifname: &str, vf: &Vf) -> String {
        let mut result = Value::Null;
        self.calls
            .push(self.call(network, &network["plugins"][0], ifname, vf));
        for plugin in network["plugins"].as_array().unwrap() {
            result = self
                .call(network, plugin, ifname, vf)
                .with("prevResult", result)
                .add()
                .ok();
        }
        result["ips"][0]["address"]
            .as_str()
            .unwrap()
            .split('/')
            .next()
            .unwrap()
            .to_owned()
    }

    pub fn doctor(&self) -> Findings {
        Findings::from_command(&mut railyard(&format!("doctor default/{}", self.pod.name)))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        for call in &self.calls {
            let reply = call.del();
            assert!(reply.succeeded || std::thread::panicking(), "{reply:?}");
        }
    }
}

/// `railyard` with only what the chart gives the agent's container: no shell, no library, and a few of the host's paths.
pub fn in_agents_container(arguments: &str, kubeconfig: &Path) -> Command {
    const SCRIPT: &str = r#"
        root=/run/container && mkdir -p $root && mount -t tmpfs root $root && cd $root
        touch railyard kubeconfig && mount --bind "$1" railyard && mount --bind "$2" kubeconfig && shift 2
        mkdir -p /run/netns /var/lib/cni
        for path in /proc /sys /run/netns /var/lib/cni /etc/cni/net.d; do mount --mkdir --rbind $path .$path; done
        mount -o remount,ro $root && exec env -i KUBECONFIG=/kubeconfig NODE_NAME=lab /usr/sbin/chroot . /railyard "$@""#;
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-ec", SCRIPT, "sh"])
        .arg(lab::executable("railyard"))
        .arg(kubeconfig);
    command.args(arguments.split_whitespace());
    command
}
