//! Whether containers may lock the memory that RDMA registers.

use crate::host::processes::Process;
use crate::report::finding::{Finding, Status, Topic, listed};

const RUNTIMES: [&str; 3] = ["containerd", "crio", "dockerd"];
const CHECK: &str = "memlock";
pub const LIFT_THE_LIMIT: &str =
    "set LimitMEMLOCK=infinity in the container runtime's systemd unit and restart it";

/// Containers inherit the runtime's limit, whatever this process's own is.
pub fn check_runtimes() -> Vec<Finding> {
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

/// The name of each process in a pod's network namespace, and the bytes that it may lock if there is a limit.
pub fn limits_in_pod(namespace_inode: u64) -> Vec<(String, Option<u64>)> {
    let own = Process::all().filter(|process| {
        process.name != "pause" && process.is_in_network_namespace(namespace_inode)
    });
    own.map(|process| {
        let limit = process
            .lock_limit()
            .filter(|_| !process.may_exceed_the_limit());
        (process.name, limit)
    })
    .collect()
}

/// Checks the processes in a pod's network namespace. A sidecar needs no locked memory, so only a pod
/// in which every process is limited has a fault.
pub fn check_pod(namespace_inode: u64) -> Finding {
    let topic = Topic::new("pod", CHECK);
    let limits = limits_in_pod(namespace_inode);
    let count = limits.len();
    let describe =
        |(name, limit): (String, Option<u64>)| Some(format!("{name} ({} KiB)", limit? / 1024));
    let mut limited = Vec::from_iter(limits.into_iter().filter_map(describe));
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
