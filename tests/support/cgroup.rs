//! The limits that thick Multus's pod puts on itself, and so on every plugin that it runs.

use std::fs;

use crate::{lab, sh, unique};

const ROOT: &str = "/run/cgroup";

/// What some work used.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Milliseconds of CPU.
    pub cpu: f64,
    /// The most MiB in use at one time.
    pub memory: f64,
    /// How often the limit on CPU made it wait.
    pub throttled: u32,
    /// The processes that were killed for want of memory.
    pub killed: u32,
}

/// Does `work` with this process and its children in a cgroup of 0.1 CPU and 50 MiB.
pub fn within_multus_limits<T>(work: impl FnOnce() -> T) -> (T, Usage) {
    lab::require("LAB_VM", "the lab's VM");
    let group = format!("{ROOT}/{}", unique("multus"));
    sh(&format!(
        "mkdir -p {ROOT}; mountpoint -q {ROOT} || mount -t cgroup2 cgroup {ROOT}
         echo +cpu +memory >{ROOT}/cgroup.subtree_control
         mkdir {group}; echo 10000 100000 >{group}/cpu.max; echo 50M >{group}/memory.max"
    ));
    let outcome = {
        let _member = Membership::join(&group);
        work()
    };
    let read = |file: &str| fs::read_to_string(format!("{group}/{file}")).unwrap();
    let entry = |file: &str, key: &str| {
        read(file)
            .lines()
            .find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
    };
    let usage = Usage {
        cpu: f64::from(entry("cpu.stat", "usage_usec ").unwrap()) / 1e3,
        memory: read("memory.peak").trim().parse::<f64>().unwrap() / f64::from(1 << 20),
        throttled: entry("cpu.stat", "nr_throttled ").unwrap(),
        killed: entry("memory.events", "oom_kill ").unwrap(),
    };
    (outcome, usage)
}

/// Ends with its value, so that a failed test does not slow the next ones down.
struct Membership;

impl Membership {
    fn join(group: &str) -> Self {
        fs::write(format!("{group}/cgroup.procs"), "0").unwrap();
        Self
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        fs::write(format!("{ROOT}/cgroup.procs"), "0").unwrap();
    }
}
