//! The kubelet's checkpoint file, which records what each container was given by any device plugin.
//!
//! The kubelet syncs the file to disk before creating the pod's sandbox, and a container gets the recorded devices at
//! every start.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message;
use serde::Deserialize;

use crate::messages::Allocation;

/// The file's path, relative to the kubelet's directory.
pub const FILE: &str = "device-plugins/kubelet_internal_checkpoint";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    /// Null if no container has a device.
    #[serde(deserialize_with = "Option::deserialize")]
    pod_device_entries: Option<Vec<CheckpointEntry>>,
}

/// One container's devices of one resource.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct CheckpointEntry {
    /// The UID of the container's pod.
    #[serde(rename = "PodUID")]
    pub pod_uid: String,
    /// The resource.
    pub resource_name: String,
    /// The devices' IDs, by NUMA node.
    #[serde(rename = "DeviceIDs")]
    device_ids: BTreeMap<String, Vec<String>>,
    alloc_resp: Option<String>,
}

impl CheckpointEntry {
    /// The devices' IDs.
    pub fn devices(&self) -> impl Iterator<Item = &str> {
        self.device_ids.values().flatten().map(String::as_str)
    }

    /// The device plugin's answer for all of these devices.
    pub fn allocation(&self) -> Result<Allocation> {
        Ok(Allocation::decode(
            &*BASE64_STANDARD.decode(self.alloc_resp.as_deref().unwrap_or_default())?,
        )?)
    }
}

/// Reads every entry. An ended pod's entries stay until the next pod is given a device.
pub fn read(kubelet_dir: &Path) -> Result<Vec<CheckpointEntry>> {
    let path = kubelet_dir.join(FILE);
    let read = || {
        let checkpoint: Checkpoint = serde_json::from_slice(&fs::read(&path)?)?;
        anyhow::Ok(checkpoint.data.pod_device_entries.unwrap_or_default())
    };
    read().with_context(|| format!("cannot read {path:?}"))
}
