//! A stand-in for sysfs, laid out as the kernel does, for the nodes that the lab's VM cannot be.
//!
//! The PFs' links are real ones, in the test's network namespace.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::device_plugin::Resource;
use crate::operator::{Deployment, Run, railyard};
use crate::{Daemon, sh, try_sh, wrapped};

/// A node's /sys, /run, kubelet's directory and device config.
pub struct Tree {
    /// In memory, as sysfs and /run are.
    memory: TempDir,
    disk: TempDir,
    links: Vec<String>,
    next_uverbs: Cell<u32>,
}

impl Default for Tree {
    fn default() -> Self {
        let (memory, disk) = (
            tempfile::tempdir_in("/dev/shm").unwrap(),
            tempfile::tempdir().unwrap(),
        );
        for directory in ["sys/class/misc/rdma_cm", "run/kubelet/device-plugins"] {
            fs::create_dir_all(memory.path().join(directory)).unwrap();
        }
        let tree = Self {
            memory,
            disk,
            links: Vec::new(),
            next_uverbs: Cell::new(0),
        };
        tree.configure("{}");
        tree
    }
}

impl Tree {
    /// A path under /sys or /run, as the agent has it, such as `run/cdi`.
    pub fn path(&self, path: &str) -> PathBuf {
        self.memory.path().join(path)
    }

    /// The agent's `--data-dir`.
    pub fn data_dir(&self) -> &Path {
        self.disk.path()
    }

    /// The directory of a PCI device.
    pub fn directory(&self, address: &str) -> PathBuf {
        self.path("sys/bus/pci/devices").join(address)
    }

    /// Writes a file, and the directories above it.
    pub fn write(path: &Path, text: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    /// Makes or replaces a symbolic link.
    pub fn link(path: &Path, target: impl AsRef<Path>) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        _ = fs::remove_file(path);
        symlink(target, path).unwrap();
    }

    /// Adds a PCI device at a `pci_path` such as `ROOT-PORT/UPSTREAM/DOWNSTREAM/ADDRESS`, and returns its directory.
    pub fn add(
        &self,
        pci_path: &str,
        [class, vendor, device, driver]: [&str; 4],
        numa_node: i32,
    ) -> PathBuf {
        let directory = self.directory(pci_path.rsplit('/').next().unwrap());
        let real = self.path("sys/devices/pci0000:00").join(pci_path);
        for (file, text) in [("class", class), ("vendor", vendor), ("device", device)] {
            Self::write(&real.join(file), &format!("0x{text}"));
        }
        Self::write(&real.join("numa_node"), &numa_node.to_string());
        Self::link(&real.join("driver"), format!("../drivers/{driver}"));
        Self::link(
            &directory,
            format!("../../../devices/pci0000:00/{pci_path}"),
        );
        directory
    }

    /// Adds a ConnectX PF with this link, which has carrier. Returns the addresses of its VFs, which have RDMA devices.
    pub fn add_nic(&mut self, pci_path: &str, name: &str, vfs: u32, numa_node: i32) -> Vec<String> {
        let pf = self.add(pci_path, ["020000", "15b3", "1021", "mlx5_core"], numa_node);
        fs::create_dir_all(pf.join("net").join(name)).unwrap();
        Self::write(&pf.join("sriov_totalvfs"), "127");
        sh(&format!(
            "ip link add {name} up type veth peer name {name}-tor; ip link set {name}-tor up"
        ));
        self.links.push(name.to_owned());
        let (above, own) = pci_path.rsplit_once('/').unwrap();
        let add_vf = |index: u32| {
            let address = format!("{}:{:02x}.{}", &own[..7], 1 + index / 8, index % 8);
            let vf = self.add(
                &format!("{above}/{address}"),
                ["020000", "15b3", "101e", "mlx5_core"],
                numa_node,
            );
            Self::link(&vf.join("physfn"), format!("../{own}"));
            Self::link(&pf.join(format!("virtfn{index}")), format!("../{address}"));
            self.add_rdma(&vf);
            address
        };
        (0..vfs).map(add_vf).collect()
    }

    /// The benchmarks' node: eight PFs, `ens0` to `ens7`, with 32 VFs each.
    pub fn with_256_vfs() -> Self {
        let mut tree = Self::default();
        for pf in 0..8 {
            tree.add_nic(
                &format!("0000:{pf}8:00.0/0000:{pf}9:00.0"),
                &format!("ens{pf}"),
                32,
                pf / 4,
            );
        }
        tree
    }

    fn add_rdma(&self, function: &Path) {
        let number = self.next_uverbs.replace(self.next_uverbs.get() + 1);
        let (name, guid) = (
            format!("mlx5_{number}"),
            format!("0200:00ff:fe00:{number:04x}"),
        );
        Self::write(
            &self
                .path("sys/class/infiniband")
                .join(&name)
                .join("node_guid"),
            &guid,
        );
        for directory in [
            "infiniband/mlx5_",
            "infiniband_verbs/uverbs",
            "infiniband_mad/umad",
            "infiniband_mad/issm",
        ] {
            fs::create_dir_all(function.join(format!("{directory}{number}"))).unwrap();
        }
    }

    /// Replaces the device config in one step, as the kubelet does with a ConfigMap's file.
    pub fn configure(&self, config: impl ToString) {
        Self::write(&self.path("run/draft"), &config.to_string());
        fs::rename(self.path("run/draft"), self.path("run/devices.json")).unwrap();
    }

    /// The command as it would run on this node.
    pub fn command(&self, inner: &Command) -> Command {
        const SCRIPT: &str = r#"mount --bind "$0/sys" /sys; mount --bind "$0/run" /run; exec "$@""#;
        let root = self.memory.path().to_str().unwrap();
        let mut command = wrapped(&["unshare", "--mount", "sh", "-ec", SCRIPT, root], inner);
        command.env("RAILYARD_DEVICE_CONFIG", "/run/devices.json");
        command
    }

    /// Runs `railyard`, with no cluster.
    pub fn railyard(&self, arguments: &str) -> Run {
        Run::from_command(&mut self.command(&railyard(arguments)))
    }

    /// Starts an agent. No kubelet listens, so it serves its resources but is never ready.
    pub fn start_agent(&self, deployment: &Deployment, arguments: &str) -> Daemon {
        let mut agent = deployment.node_command(&format!(
            "agent --port 0 --kubelet-dir /run/kubelet {arguments}"
        ));
        Daemon::start(self.command(agent.arg("--data-dir").arg(self.disk.path())))
    }

    /// A resource of the agent that runs on this tree.
    pub fn resource(&self, name: &str) -> Resource {
        Resource::connect(self.path("run/kubelet"), name)
    }

    /// A JSON file that it has written.
    pub fn json(&self, path: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(path)).unwrap()).unwrap()
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.links
            .iter()
            .for_each(|name| _ = try_sh(&format!("exec ip link delete {name}")));
    }
}
