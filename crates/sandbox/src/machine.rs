//! This machine and this boot.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// The ID that changes whenever the machine starts.
pub fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    Ok(fs::read_to_string(PATH)
        .with_context(|| format!("cannot read {PATH}"))?
        .trim()
        .to_owned())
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
    fs::read_to_string(path)
        .ok()
        .map(|id| id.trim().to_owned())
        .filter(|id| !id.is_empty())
}

/// Some boards leave the factory with their firmware's sample ID, which tells no two apart.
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
    const PATH: &str = "/proc/sys/kernel/osrelease";
    Ok(fs::read_to_string(PATH)
        .with_context(|| format!("cannot read {PATH}"))?
        .trim()
        .to_owned())
}

/// How long ago this boot began.
pub fn uptime() -> Result<Duration> {
    let text = fs::read_to_string("/proc/uptime").context("cannot read /proc/uptime")?;
    Ok(Duration::try_from_secs_f64(
        text.split(' ').next().unwrap_or_default().parse()?,
    )?)
}
