//! This machine and this boot.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// The ID that changes whenever the machine starts.
pub fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    Ok(fs::read_to_string(PATH).with_context(|| format!("cannot read {PATH}"))?.trim().to_owned())
}

/// The ID that a machine keeps across boots, and that a replacement under the same node name lacks.
pub fn machine_id() -> Option<String> {
    let read = |path: &str| fs::read_to_string(path).ok().map(|id| id.trim().to_owned()).filter(|id| !id.is_empty());
    // The same files, in the same order, as the kubelet's `machineID`.
    read("/etc/machine-id").or_else(|| read("/var/lib/dbus/machine-id"))
}

/// How long ago this boot began.
pub fn uptime() -> Result<Duration> {
    let text = fs::read_to_string("/proc/uptime").context("cannot read /proc/uptime")?;
    Ok(Duration::try_from_secs_f64(text.split(' ').next().unwrap_or_default().parse()?)?)
}
