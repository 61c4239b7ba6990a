//! This machine and this boot.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// The ID that changes whenever the machine starts.
pub fn boot_id() -> Result<String> {
    read_trimmed("/proc/sys/kernel/random/boot_id")
}

/// The ID that a machine keeps across boots, and that a replacement under the same node name lacks.
pub fn machine_id() -> Option<String> {
    // The same files, in the same order, as the kubelet's `machineID`.
    id_in("/etc/machine-id").or_else(|| id_in("/var/lib/dbus/machine-id"))
}

/// The ID in the firmware, which outlasts a new image: the kubelet's `systemUUID`.
pub fn product_uuid() -> Option<String> {
    id_in("/sys/class/dmi/id/product_uuid")
        .map(|id| id.to_lowercase())
        .filter(|id| !is_placeholder(id))
}

fn id_in(path: &str) -> Option<String> {
    read_trimmed(path).ok().filter(|id| !id.is_empty())
}

/// Some machines leave the factory with their firmware's sample ID, which is not unique.
fn is_placeholder(id: &str) -> bool {
    const SAMPLES: [&str; 3] = [
        "-0006-000700080009",
        "-90ab-cddeefaabbcc",
        "-0000-000000000000",
    ];
    SAMPLES.iter().any(|end| id.ends_with(end)) || id.chars().all(|digit| "f-".contains(digit))
}

/// The running kernel's version, as `uname -r` prints it.
pub fn kernel_release() -> Result<String> {
    read_trimmed("/proc/sys/kernel/osrelease")
}

/// The kernel's host name.
pub fn host_name() -> Result<String> {
    read_trimmed("/proc/sys/kernel/hostname")
}

/// How long ago this boot began.
pub fn uptime() -> Result<Duration> {
    let text = read_trimmed("/proc/uptime")?;
    Ok(Duration::try_from_secs_f64(
        text.split(' ').next().unwrap_or_default().parse()?,
    )?)
}

fn read_trimmed(path: &str) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    Ok(text.trim().to_owned())
}
