//! Calling one of the agent's resources as the kubelet does.

use std::collections::BTreeMap;
use std::path::Path;

use kubelet::messages::v1beta1::{AllocateRequest, DeviceIds, PreferenceRequest};
use kubelet::messages::{Allocation, Choice, Device};
use kubelet::{Client, response};
use tokio::runtime::Runtime;

use crate::wait_until;

/// A connection to a resource's socket.
pub struct Resource {
    client: Client,
    runtime: Runtime,
}

fn owned(ids: &[&str]) -> Vec<String> {
    ids.iter().map(ToString::to_string).collect()
}

impl Resource {
    /// Waits until the agent serves the resource.
    pub fn connect(kubelet_dir: impl AsRef<Path>, name: &str) -> Self {
        let file = format!("railyard-{:016x}.sock", sandbox::digest(&[name]) >> 64);
        let socket = kubelet_dir.as_ref().join(kubelet::PLUGINS).join(file);
        let (runtime, mut client) = (crate::runtime(), None);
        wait_until(&format!("{name} is served"), || {
            client = runtime.block_on(Client::connect(&socket)).ok();
            client.is_some()
        });
        Self {
            client: client.unwrap(),
            runtime,
        }
    }

    /// The resource's current devices.
    pub fn devices(&self) -> Vec<Device> {
        let mut plugin = self.client.device_plugin();
        let first = async {
            let mut lists = response(plugin.list_and_watch(())).await.unwrap();
            lists.message().await
        };
        self.runtime.block_on(first).unwrap().unwrap().devices
    }

    /// Whether each is healthy, by its ID.
    pub fn health(&self) -> BTreeMap<String, bool> {
        self.devices()
            .into_iter()
            .map(|device| (device.id, device.health == "Healthy"))
            .collect()
    }

    /// The devices that it prefers for one container.
    pub fn prefer(&self, available: &[&str], must_include: &[&str], size: i32) -> Vec<String> {
        let choice = Choice {
            available: owned(available),
            must_include: owned(must_include),
            size,
        };
        let mut plugin = self.client.device_plugin();
        let call = plugin.get_preferred_allocation(PreferenceRequest {
            containers: vec![choice],
        });
        let mut answer = self.runtime.block_on(response(call)).unwrap();
        answer.containers.remove(0).ids
    }

    /// What one container is given, or why not.
    pub fn allocate(&self, ids: &[&str]) -> Result<Allocation, String> {
        let mut plugin = self.client.device_plugin();
        let call = plugin.allocate(AllocateRequest {
            containers: vec![DeviceIds { ids: owned(ids) }],
        });
        self.runtime
            .block_on(response(call))
            .map(|mut answer| answer.containers.remove(0))
            .map_err(|error| error.to_string())
    }

    /// Whether that container may start.
    pub fn pre_start(&self, ids: &[&str]) -> Result<(), String> {
        let mut plugin = self.client.device_plugin();
        let call = plugin.pre_start_container(DeviceIds { ids: owned(ids) });
        self.runtime
            .block_on(response(call))
            .map_err(|error| error.to_string())
    }
}

/// The host's device files in an allocation.
pub fn files(allocation: &Allocation) -> Vec<&str> {
    allocation
        .devices
        .iter()
        .map(|device| device.host_path.as_str())
        .collect()
}
