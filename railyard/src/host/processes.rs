//! The node's processes, and how much memory they may lock. A process that ends while it is read is skipped.

use std::fs::{self, DirEntry};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::report::finding::{Finding, Status, Topic, listed};

const RUNTIMES: [&str; 3] = ["containerd", "crio", "dockerd"];
const CAP_IPC_LOCK: u64 = 1 << 14;
const CHECK: &str = "memlock";
const LIFT_THE_LIMIT: &str =
    "set LimitMEMLOCK=infinity in the container runtime's systemd unit and restart it";

pub struct Process {
    pub id: u32,
    pub name: String,
}

impl Process {
    pub fn all() -> impl Iterator<Item = Self> {
        entries("/proc".into()).filter_map(|entry| {
            let id = entry.file_name().to_str()?.parse().ok()?;
            let name = fs::read(entry.path().join("comm")).ok()?;
            let name = String::from_utf8_lossy(&name).trim_end().into();
            Some(Self { id, name })
        })
    }

    /// A file of the process's directory in /proc.
    pub fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.id).into()
    }

    /// The paths of the process's open files, as the process named them.
    pub fn open_files(&self) -> impl Iterator<Item = PathBuf> + use<> {
        entries(self.path("fd")).filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
    }

    fn field(&self, file: &str, label: &str) -> Option<String> {
        let bytes = fs::read(self.path(file)).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        text.lines()
            .find_map(|line| line.strip_prefix(label)?.split_whitespace().next())
            .map(str::to_owned)
    }

    /// The soft limit on locked memory, in bytes. None if there is no limit.
    fn lock_limit(&self) -> Option<u64> {
        self.field("limits", "Max locked memory")?.parse().ok()
    }

    /// The kernel heeds the capability only in the first user namespace, which maps every ID.
    fn may_exceed_the_limit(&self) -> bool {
        let capabilities = self
            .field("status", "CapEff:")
            .and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        let maps_every_id = fs::read_to_string(self.path("uid_map"))
            .is_ok_and(|map| map.contains(&u32::MAX.to_string()));
        capabilities.is_some_and(|mask| mask & CAP_IPC_LOCK != 0) && maps_every_id
    }

    fn is_in_network_namespace(&self, inode: u64) -> bool {
        fs::metadata(self.path("ns/net")).is_ok_and(|namespace| namespace.ino() == inode)
    }
}

fn entries(directory: PathBuf) -> impl Iterator<Item = DirEntry> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

/// Containers inherit the runtime's limit, whatever this process's own is.
pub fn memlock_of_runtimes() -> Vec<Finding> {
    let topic = Topic::new("node", CHECK);
    let mut findings = Vec::new();
    for process in Process::all().filter(|process| RUNTIMES.contains(&process.name.as_str())) {
        let runtime = format!("{} (process {})", process.name, process.id);
        findings.push(match process.lock_limit() {
            None => topic.ok(format!("{runtime} has no limit")),
            Some(bytes) => {
                let message = format!(
                    "{runtime} hands containers a limit of {} KiB, so RDMA works only as root \
                     with IPC_LOCK",
                    bytes / 1024
                );
                topic.warning(message, LIFT_THE_LIMIT)
            }
        });
    }
    if findings.is_empty() {
        let message = format!("no container runtime is in sight ({})", listed(RUNTIMES));
        return vec![topic.note(
            message,
            "start it, or run this on the node itself or in a pod with hostPID",
        )];
    }
    findings
}

/// Checks the processes in a pod's network namespace. A sidecar needs no locked memory, so only a pod
/// in which every process is limited has a fault.
pub fn memlock_of_pod(namespace_inode: u64) -> Finding {
    let topic = Topic::new("pod", CHECK);
    let mut count = 0;
    let mut limited = Vec::new();
    for process in Process::all() {
        if process.name == "pause" || !process.is_in_network_namespace(namespace_inode) {
            continue;
        }
        count += 1;
        if let Some(bytes) = process.lock_limit()
            && !process.may_exceed_the_limit()
        {
            limited.push(format!("{} ({} KiB)", process.name, bytes / 1024));
        }
    }
    if count == 0 {
        return topic.note(
            "no process of the pod is in sight",
            "run this again once its containers have started",
        );
    }
    if limited.is_empty() {
        return topic.ok("its processes may lock any amount of memory");
    }
    let status = if limited.len() == count {
        Status::Fault
    } else {
        Status::Warning
    };
    limited.sort();
    limited.dedup();
    topic.finding(
        status,
        format!(
            "registering memory fails with ENOMEM beyond the limit of {}",
            listed(limited)
        ),
        format!(
            "add the capability IPC_LOCK to a container that runs as root, or {LIFT_THE_LIMIT}"
        ),
    )
}
