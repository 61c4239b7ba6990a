//! The node's processes, and how much memory they may lock. One that ends while it is read is passed over.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::report::finding::{Finding, Status, Topic, listed};

const RUNTIMES: [&str; 3] = ["containerd", "crio", "dockerd"];
const CAP_IPC_LOCK: u64 = 1 << 14;
const CHECK: &str = "memlock";
const LIFT_THE_LIMIT: &str =
    "set LimitMEMLOCK=infinity in the container runtime's systemd unit and restart it";

pub struct Process {
    pub id: u32,
    pub name: String,
    directory: PathBuf,
}

impl Process {
    pub fn all() -> impl Iterator<Item = Self> {
        fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| {
                let id = entry.file_name().to_str()?.parse().ok()?;
                let name = String::from_utf8_lossy(&fs::read(entry.path().join("comm")).ok()?)
                    .trim_end()
                    .to_owned();
                Some(Self {
                    id,
                    name,
                    directory: entry.path(),
                })
            })
    }

    /// A file of its folder in /proc.
    pub fn path(&self, file: &str) -> PathBuf {
        self.directory.join(file)
    }

    /// The paths of its open files, as it named them.
    pub fn open_files(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let descriptors = fs::read_dir(self.directory.join("fd"))
            .into_iter()
            .flatten()
            .flatten();
        descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
    }

    fn field(&self, file: &str, label: &str) -> Option<String> {
        let bytes = fs::read(self.directory.join(file)).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        text.lines()
            .find_map(|line| line.strip_prefix(label)?.split_whitespace().next())
            .map(str::to_owned)
    }

    /// Its soft limit in bytes; none if it has no limit.
    fn lock_limit(&self) -> Option<u64> {
        self.field("limits", "Max locked memory")?.parse().ok()
    }

    /// The kernel heeds the capability only in the first user namespace, which maps every ID.
    fn may_pass_the_limit(&self) -> bool {
        let capabilities = self
            .field("status", "CapEff:")
            .and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        let maps_every_id = fs::read_to_string(self.directory.join("uid_map"))
            .is_ok_and(|map| map.contains(&u32::MAX.to_string()));
        capabilities.is_some_and(|mask| mask & CAP_IPC_LOCK != 0) && maps_every_id
    }

    fn is_in_network_namespace(&self, inode: u64) -> bool {
        Path::metadata(&self.directory.join("ns/net"))
            .is_ok_and(|namespace| namespace.ino() == inode)
    }
}

/// Containers inherit the runtime's limit, whatever this process's own is.
pub fn memlock_of_runtimes() -> Vec<Finding> {
    let topic = Topic::new("node", CHECK);
    let check = |runtime: Process| {
        match runtime.lock_limit() {
        None => topic.ok(format!("{} (process {}) has no limit", runtime.name, runtime.id)),
        Some(bytes) => topic.warning(
            format!(
                "{} (process {}) hands containers a limit of {} KiB, so RDMA works only as root with IPC_LOCK",
                runtime.name,
                runtime.id,
                bytes / 1024
            ),
            LIFT_THE_LIMIT,
        ),
    }
    };
    let findings: Vec<Finding> = Process::all()
        .filter(|process| RUNTIMES.contains(&process.name.as_str()))
        .map(check)
        .collect();
    if findings.is_empty() {
        let message = format!("no container runtime is in sight ({})", listed(RUNTIMES));
        return vec![topic.note(
            message,
            "start it, or run this on the node itself or in a pod with hostPID",
        )];
    }
    findings
}

/// Judges the processes in a pod's network namespace. A sidecar needs no locked memory, so one able process will do.
pub fn memlock_of_pod(namespace_inode: u64) -> Finding {
    let topic = Topic::new("pod", CHECK);
    let processes: Vec<Process> = Process::all()
        .filter(|process| {
            process.name != "pause" && process.is_in_network_namespace(namespace_inode)
        })
        .collect();
    let limit_of = |process: &Process| {
        process
            .lock_limit()
            .filter(|_| !process.may_pass_the_limit())
    };
    let mut limited: Vec<String> = processes
        .iter()
        .filter_map(|process| {
            Some(format!(
                "{} ({} KiB)",
                process.name,
                limit_of(process)? / 1024
            ))
        })
        .collect();
    let status = if limited.len() == processes.len() {
        Status::Fault
    } else {
        Status::Warning
    };
    limited.sort();
    limited.dedup();
    match (processes.is_empty(), limited.is_empty()) {
        (true, _) => topic.note(
            "no process of the pod is in sight",
            "run this again once its containers have started",
        ),
        (false, true) => topic.ok("its processes may lock any amount of memory"),
        (false, false) => topic.finding(
            status,
            format!(
                "registering memory fails with ENOMEM beyond the limit of {}",
                listed(limited)
            ),
            format!(
                "add the capability IPC_LOCK to a container that runs as root, or {LIFT_THE_LIMIT}"
            ),
        ),
    }
}
