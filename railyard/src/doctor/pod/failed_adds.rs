//! What the node's log of calls says of a pod that does not start.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, SystemTime};

use cni::call_log::{self, Entry};

use super::PodName;
use crate::report::finding::{Finding, Topic};

/// The interfaces whose last ADD failed, from the node's log of calls.
pub fn check(name: &PodName) -> Vec<Finding> {
    let mut last = BTreeMap::new();
    for path in [format!("{}.1", call_log::PATH), call_log::PATH.into()] {
        let log = fs::read(path).unwrap_or_default();
        let entries = log
            .split(|&byte| byte == b'\n')
            .filter_map(|line| serde_json::from_slice::<Entry>(line).ok());
        for entry in entries.filter(|entry| entry.verb == "ADD" && name.matches(entry.pod.as_ref()))
        {
            last.insert(entry.ifname.clone(), entry);
        }
    }
    // What failed in an earlier sandbox says nothing of the newest.
    let newest = last
        .values()
        .max_by_key(|entry| entry.time)
        .map(|entry| entry.container_id.clone());
    let mut findings = Vec::new();
    for entry in last.into_values() {
        if Some(entry.container_id) == newest
            && let Some(error) = entry.error
        {
            let date = humantime::format_rfc3339_seconds(
                SystemTime::UNIX_EPOCH + Duration::from_secs(entry.time),
            );
            findings.push(Topic::new(entry.ifname, "add").fault(
                format!("{} failed at {date}: {error}", entry.plugin),
                "do as that says; the kubelet tries again by itself",
            ));
        }
    }
    findings
}
