//! The file from which Multus publishes a device in the pod's `network-status`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use model::{ErrorKind, WithKind};
use serde_json::{Value, json};
use topology::{DeviceId, PciAddress};
use vf::DevicePlan;

/// Adds the device and its RDMA device to whatever the device plugin has said.
pub fn write(path: &Path, plan: &DevicePlan, pf: PciAddress) -> Result<()> {
    let given = fs::read(path)
        .ok()
        .and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
    let mut info = given
        .filter(Value::is_object)
        .unwrap_or_else(|| json!({"type": "pci", "version": "1.1.0"}));
    if !info["pci"].is_object() {
        info["pci"] = json!({});
    }
    if let DeviceId::Pci(address) = plan.device {
        info["pci"]["pci-address"] = address.to_string().into();
    }
    info["pci"]["pf-pci-address"] = pf.to_string().into();
    if let Some(name) = plan.rdma_name() {
        info["pci"]["rdma-device"] = name.into();
    }
    // Multus reads the file only after ADD has returned, so the write need not be atomic.
    let written = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, info.to_string()));
    written
        .with_context(|| format!("cannot write the device-info file {}", path.display()))
        .with_kind(ErrorKind::Io)
}
