//! The VF plugin on the VM's VFs, with a state directory of its own and the host as it was at the start.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use netlink::{Link, Netlink, Rdma};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::host::{self, Vf};
use crate::{Invocation, Pod, try_sh, wait_until};

/// One test's share of the node.
#[derive(Debug)]
pub struct Rig {
    data: TempDir,
    /// The host that [`Rig::assert_clean`] expects.
    pub before: BTreeMap<String, Value>,
}

impl Rig {
    /// Notes what the host is like.
    pub fn start() -> Self {
        Self {
            data: tempfile::tempdir_in("/run").unwrap(),
            before: host::snapshot(),
        }
    }

    /// The `dataDir` of the plugin and of its IPAM.
    pub fn data_dir(&self) -> &Path {
        self.data.path()
    }

    /// A VF's journal.
    pub fn journal(&self, vf: &Vf) -> PathBuf {
        self.data_dir().join(format!("vf/{}.json", vf.address))
    }

    /// Our IPAM on the file store, for 10.40.4.0/24, with `keys` on top.
    pub fn ipam(&self, keys: &Value) -> Value {
        let ipam = json!({
            "type": "ipam-whereabouts-rs", "datastore": "file", "dataDir": self.data_dir(), "range": "10.40.4.0/24",
        });
        merged(ipam, keys)
    }

    /// A config for a VF with that IPAM, and `keys` on top.
    pub fn config(&self, vf: &Vf, keys: &Value) -> Value {
        let config = json!({
            "cniVersion": "1.1.0", "name": "rail", "deviceID": vf.address, "dataDir": self.data_dir(),
            "ipam": self.ipam(&json!({})),
        });
        merged(config, keys)
    }

    /// A call for a pod's `net1`.
    pub fn call(&self, vf: &Vf, pod: &Pod, keys: &Value) -> Invocation {
        self.call_as("cni-sriov-rdma", vf, pod, keys)
    }

    /// The same, under one of upstream's names.
    pub fn call_as(&self, name: &str, vf: &Vf, pod: &Pod, keys: &Value) -> Invocation {
        Invocation::new(name, &self.config(vf, keys)).pod(pod)
    }

    /// Every journal, pending release, record and file-store Lease. The file store's one lock stays for good.
    pub fn files(&self) -> Vec<PathBuf> {
        files_under(self.data_dir())
            .into_iter()
            .filter(|file| !file.ends_with("leases/lock"))
            .collect()
    }

    /// The addresses that the file store has given out.
    pub fn leases(&self) -> Vec<PathBuf> {
        self.files()
            .into_iter()
            .filter(|file| file.starts_with(self.data_dir().join("leases")))
            .collect()
    }

    /// Asserts that the host is as it was, and that no file is left.
    #[track_caller]
    pub fn assert_clean(&self, when: &str) {
        for (device, now) in host::snapshot() {
            assert_eq!(now, self.before[&device], "{device} {when}");
        }
        assert_eq!(self.files(), Vec::<PathBuf>::new(), "{when}");
    }
}

/// `base` with the top-level `keys` set.
pub fn merged(mut base: Value, keys: &Value) -> Value {
    base.as_object_mut()
        .unwrap()
        .extend(keys.as_object().unwrap().clone());
    base
}

/// The files under a directory, at any depth.
pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory)
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files_under(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

/// A pod's link.
pub fn link_in(pod: &Pod, name: &str) -> Option<Link> {
    Netlink::open_in(&pod.netns.open())
        .unwrap()
        .link_named(name)
        .unwrap()
}

/// A VF's link, if it is on the host.
pub fn host_link(vf: &Vf) -> Option<Link> {
    Netlink::open()
        .unwrap()
        .links()
        .unwrap()
        .into_iter()
        .find(|link| link.device.as_ref() == Some(&vf.address))
}

/// Destroys a pod's namespace, and waits until the kernel has returned these VFs' links.
pub fn bury(pod: &Pod, vfs: &[&Vf]) {
    pod.netns.destroy();
    wait_until("the VFs are back", || {
        vfs.iter().all(|vf| host_link(vf).is_some())
    });
}

/// The first address of a result, without its prefix length.
pub fn address_in(result: &Value) -> String {
    result["ips"][0]["address"]
        .as_str()
        .unwrap()
        .split('/')
        .next()
        .unwrap()
        .to_owned()
}

/// A number from a `RAILYARD_*` variable, by which a test is scaled.
pub fn scale(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

/// The shared RDMA namespace mode, for as long as it lives. Make it before any pod, so that it is dropped after them.
#[derive(Debug)]
pub struct SharedRdma(());

impl SharedRdma {
    /// Switches to it.
    pub fn enter() -> Self {
        switch_rdma_mode("shared");
        assert_eq!(
            Rdma::open().unwrap().unwrap().mode().unwrap(),
            netlink::RdmaMode::Shared
        );
        Self(())
    }
}

impl Drop for SharedRdma {
    fn drop(&mut self) {
        switch_rdma_mode("exclusive");
    }
}

fn switch_rdma_mode(mode: &str) {
    wait_until("no other namespace exists", || {
        try_sh(&format!("exec rdma system set netns {mode}")).is_ok()
    });
}
