//! Pods on the VM's rails, and ways to break the node that are mended afterwards.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};

use netlink::{LinkChange, Netlink};
use serde_json::{Value, json};
use support::host::Vf;
use support::operator::railyard;
use support::{Findings, Invocation, Pod, lab, sh, try_sh, wait_until};

/// The two-rail example, with each PF's address as its ToR's gateway, so that one answers.
pub fn network() -> Value {
    let mut network = lab::json_file("conf-examples/two-rails.conflist");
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
        Self { pod: Pod::create(), calls: Vec::new() }
    }

    /// The call of one plugin of a conflist.
    pub fn call(&self, network: &Value, plugin: &Value, ifname: &str, vf: &Vf) -> Invocation {
        let call = Invocation::new(plugin["type"].as_str().unwrap(), plugin).pod(&self.pod).ifname(ifname);
        call.with("name", network["name"].clone())
            .with("cniVersion", json!("1.0.0"))
            .with("deviceID", json!(vf.address))
    }

    /// Runs the chain, and returns the first address.
    pub fn attach(&mut self, network: &Value, ifname: &str, vf: &Vf) -> String {
        let mut result = Value::Null;
        self.calls.push(self.call(network, &network["plugins"][0], ifname, vf));
        for plugin in network["plugins"].as_array().unwrap() {
            result = self.call(network, plugin, ifname, vf).with("prevResult", result).add().ok();
        }
        result["ips"][0]["address"].as_str().unwrap().split('/').next().unwrap().to_owned()
    }

    pub fn doctor(&self) -> Findings {
        Findings::of(&mut railyard(&format!("doctor default/{}", self.pod.name)))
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

/// A process that ends with its value.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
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
    command.args(["--mount", "sh", "-ec", SCRIPT, "sh"]).arg(lab::executable("railyard")).arg(kubeconfig);
    command.args(arguments.split_whitespace());
    command
}

/// Takes a VF from its driver.
pub fn unbind(vf: &Vf) {
    fs::write("/sys/bus/pci/drivers/igbvf/unbind", &vf.address).unwrap();
}

/// Gives it to the driver, under its usual name.
pub fn bind(vf: &Vf) {
    fs::write("/sys/bus/pci/drivers/igbvf/bind", &vf.address).unwrap();
    let host = Netlink::open().unwrap();
    let link = host.links().unwrap().into_iter().find(|link| link.device.as_ref() == Some(&vf.address)).unwrap();
    host.change_link(link.index, LinkChange::Name(&vf.name)).unwrap();
}

/// Makes a VF's node GUID zero, as a new ConnectX VF's is.
pub fn zero_guid(vf: &Vf) {
    fs::write("/sys/module/vfrdma/parameters/zero_guid", &vf.address).unwrap();
    unbind(vf);
    bind(vf);
}

/// Makes `rail1` and its VFs as they were at boot, when it ends.
pub struct SpareRail;

impl Drop for SpareRail {
    fn drop(&mut self) {
        sh("cd /sys/class/net/rail1/device; echo 0 >sriov_numvfs; echo 0 >sriov_drivers_autoprobe; echo 4 >sriov_numvfs
            echo 1 >sriov_drivers_autoprobe; ip link set rail1 mtu 1500 up");
        // A VF that is bound earlier may never get carrier.
        wait_until("rail1 has carrier", || fs::read("/sys/class/net/rail1/carrier").unwrap() == b"1\n");
        (0..4).for_each(|index| bind(&Vf::new(1, index)));
    }
}

/// Shared RDMA namespace mode, for as long as it lives.
pub struct SharedMode(());

impl SharedMode {
    pub fn enter() -> Self {
        switch_mode("shared");
        Self(())
    }
}

impl Drop for SharedMode {
    fn drop(&mut self) {
        switch_mode("exclusive");
    }
}

fn switch_mode(mode: &str) {
    wait_until("no other namespace is left", || try_sh(&format!("exec rdma system set netns {mode}")).is_ok());
}
