//! One resource's answers to the kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{Stream, stream};
use kubelet::DevicePlugin;
use kubelet::messages::{
    self, Allocation, CdiDevice, Choice, DeviceSpec, HEALTHY, Mount, NumaNode, Topology, UNHEALTHY,
};
use model::wait;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use serde_json::json;
use tokio::sync::watch::Sender;
use vf::{AllocatedFiles, AllocationCheckpoint, uverbs_numbers};

use super::container_edits::ContainerEdits;
use super::node_files::{COMMAND_IN_POD, NodeFiles, write_device_info};
use super::prefer;
use crate::agent::cdi;
use crate::report::finding::listed;
use crate::report::samples::MetricLabels;
use crate::resources::config::ResourceName;
use crate::resources::offer::{Device, Offer, Resource};

/// A finished pod's VF is free before its sandbox is gone. The kubelet admits no other pod during this wait.
const RETURN_TIMEOUT: Duration = Duration::from_secs(5);
const FILE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the plugins of all resources share.
pub struct ServerState {
    pub files: NodeFiles,
    pub allocations: Family<MetricLabels<2>, Counter>,
    /// Each Allocate in progress holds a receiver, so that a shutdown can wait for them all.
    pub allocating: Sender<()>,
    pub renumbering: Arc<tokio::sync::Mutex<()>>,
    /// The gRPC thread and the task's thread both write checkpoints and CDI specs.
    pub writing: Mutex<()>,
    /// When each device was last given out.
    pub allocated_at: Sender<BTreeMap<String, Instant>>,
}

impl ServerState {
    fn lock_files(&self) -> MutexGuard<'_, ()> {
        self.writing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct ResourcePlugin {
    pub name: ResourceName,
    resource: Sender<Arc<Resource>>,
    shared: Arc<ServerState>,
}

impl ResourcePlugin {
    pub fn new(name: ResourceName, shared: Arc<ServerState>) -> Self {
        Self {
            name,
            resource: Sender::default(),
            shared,
        }
    }

    pub fn set(&self, resource: Resource) {
        if *self.resource() != resource {
            self.resource.send_replace(Arc::new(resource));
        }
    }

    pub fn is_watched(&self) -> bool {
        self.resource.receiver_count() > 0
    }

    fn resource(&self) -> Arc<Resource> {
        Arc::clone(&self.resource.borrow())
    }

    fn container_edits(&self, resource: &Resource, device: &Device) -> Result<ContainerEdits> {
        match &device.function {
            Some(offer) => ContainerEdits::from_function(&self.shared.files.sysfs, offer),
            None => ContainerEdits::from_hcas(&self.shared.files.sysfs, &resource.hcas),
        }
    }

    async fn wait_until_on_host(&self, offer: &Offer) -> Result<()> {
        let files = &self.shared.files;
        let id = &offer.id;
        let has_device =
            || Ok((!offer.with_rdma || !files.sysfs.rdma_names(id)?.is_empty()).then_some(()));
        let has_returned = wait::until(RETURN_TIMEOUT, has_device).await?.is_some();
        ensure!(
            files.sysfs.instance(id).is_some(),
            "{id} has vanished from the node: create the pod again"
        );
        if !has_returned {
            ensure!(
                files.sysfs.has_rdma(id),
                "{id} has lost its RDMA device: see the kernel's log"
            );
            let holder = files
                .pod_holding(id)
                .map_or("another network namespace".into(), |pod| {
                    format!("pod {pod}")
                });
            bail!(
                "the RDMA device of {id} is still in {holder}: create this pod again once that is gone, or run \
                 `railyard doctor` on the node"
            );
        }
        // The kernel shows a returning device before it makes its files. Some devices have none.
        let has_file =
            || Ok((!offer.with_rdma || has_uverbs(&files.sysfs.rdma_files(id)?)).then_some(()));
        wait::until(FILE_TIMEOUT, has_file).await.map(drop)
    }

    async fn try_allocate(&self, ids: &[String]) -> Result<Allocation> {
        let resource = self.resource();
        // The order in which Multus gives devices to the pod's networks.
        let mut ids = ids.to_vec();
        ids.sort();
        let find = |id: &String| {
            resource
                .device(id)
                .with_context(|| format!("{id:?} is no longer one of its devices"))
        };
        let devices: Vec<&Device> = ids.iter().map(find).collect::<Result<_>>()?;
        let _numbers_stay = self.shared.renumbering.lock().await;
        for offer in devices.iter().filter_map(|device| device.function.as_ref()) {
            self.shared.files.ensure_unclaimed(&offer.id)?;
            self.wait_until_on_host(offer).await?;
        }
        let now = ids.iter().map(|id| (id.clone(), Instant::now()));
        self.shared.allocated_at.send_modify(|all| all.extend(now));
        let mut files = BTreeSet::new();
        let mut cdi_names = BTreeSet::new();
        let mut info = BTreeMap::new();
        let _writing = self.shared.lock_files();
        let checkpoint = self.shared.files.checkpoint();
        for device in devices {
            let edits = self.container_edits(&resource, device)?;
            let allocated = AllocatedFiles {
                files: edits.on_host(),
                cdi: resource.cdi,
            };
            checkpoint.record(self.name.as_str(), &device.id, &allocated)?;
            if let Some(content) = &edits.device_info {
                write_device_info(&self.name, &device.id, content)?;
            }
            if resource.cdi {
                cdi_names.extend(cdi::write_spec(&self.name, device, &edits.files)?);
            } else {
                files.extend(edits.files);
            }
            if device.function.is_some() {
                info.insert(&device.id, edits.info);
            }
        }
        let mut allocation = Allocation::default();
        if !info.is_empty() {
            allocation.envs = self.variables(&ids, &json!(info).to_string());
        }
        if let Some(host_path) = self.shared.files.command() {
            allocation.mounts.push(Mount {
                container_path: COMMAND_IN_POD.into(),
                host_path,
                read_only: true,
            });
        }
        for (host_path, container_path) in files {
            allocation.devices.push(DeviceSpec {
                container_path,
                host_path,
                permissions: "rw".into(),
            });
        }
        for name in cdi_names {
            allocation.cdi_devices.push(CdiDevice { name });
        }
        Ok(allocation)
    }

    /// Updates the CDI specs of these devices. A kubelet that has restarted may start a container without asking.
    pub fn refresh_cdi_specs<'a>(&self, ids: impl Iterator<Item = &'a String>) -> Result<()> {
        let resource = self.resource();
        if !resource.cdi {
            return Ok(());
        }
        let _writing = self.shared.lock_files();
        let checkpoint = self.shared.files.checkpoint();
        for device in ids.filter_map(|id| resource.device(id)) {
            if let Ok(Some(allocated)) = checkpoint.for_device(self.name.as_str(), &device.id, &[])
                && allocated.cdi
            {
                let edits = self.container_edits(&resource, device)?;
                self.refresh_cdi_spec(&checkpoint, device, &allocated, &edits)?;
            }
        }
        Ok(())
    }

    fn refresh_cdi_spec(
        &self,
        checkpoint: &AllocationCheckpoint,
        device: &Device,
        earlier: &AllocatedFiles,
        edits: &ContainerEdits,
    ) -> Result<()> {
        cdi::write_spec(&self.name, device, &edits.files)?;
        let now = AllocatedFiles {
            files: edits.on_host(),
            cdi: true,
        };
        if now == *earlier {
            Ok(())
        } else {
            checkpoint.record(self.name.as_str(), &device.id, &now)
        }
    }

    /// Upstream's variables keep a name's hyphens, which no shell can read, so each variable is also set with underscores.
    fn variables(&self, ids: &[String], info: &str) -> BTreeMap<String, String> {
        let name = format!("PCIDEVICE_{}", self.name)
            .to_uppercase()
            .replace(['/', '.'], "_");
        let mut variables = BTreeMap::new();
        for name in [name.replace('-', "_"), name] {
            variables.insert(format!("{name}_INFO"), info.to_owned());
            variables.insert(name, ids.join(","));
        }
        variables
    }
}

impl DevicePlugin for ResourcePlugin {
    fn devices(&self) -> impl Stream<Item = Vec<messages::Device>> + Send + 'static {
        let mut changes = self.resource.subscribe();
        changes.mark_changed();
        stream::unfold(changes, |mut changes| async {
            changes.changed().await.ok()?;
            let devices = changes
                .borrow_and_update()
                .devices
                .iter()
                .map(to_message)
                .collect();
            Some((devices, changes))
        })
    }

    fn prefer(&self, choice: &Choice) -> Vec<String> {
        prefer::choose(&self.resource(), choice, |offer| {
            self.shared.files.is_in_a_pod(offer)
        })
    }

    async fn allocate(&self, ids: &[String]) -> Result<Allocation> {
        let _in_progress = self.shared.allocating.subscribe();
        let outcome = self
            .try_allocate(ids)
            .await
            .with_context(|| self.name.clone());
        let label = if outcome.is_ok() { "ok" } else { "failed" };
        let labels = [
            ("resource", self.name.to_string()),
            ("outcome", label.into()),
        ];
        self.shared.allocations.get_or_create(&labels).inc();
        outcome.inspect_err(|error| log::warn!("refused a pod: {error:#}"))
    }

    fn pre_start(&self, ids: &[String]) -> Result<()> {
        let resource = self.resource();
        let _writing = self.shared.lock_files();
        let checkpoint = self.shared.files.checkpoint();
        // The container has the files of all its devices, so the devices may have swapped files.
        let mut given = BTreeSet::new();
        let mut now = BTreeSet::new();
        for id in ids {
            let allocated = checkpoint.for_device(self.name.as_str(), id, ids)?;
            let Some(device) = resource.device(id) else {
                // The device has left the resource, as after a change of config, so only its RDMA files can be checked.
                let mut uverbs = allocated.unwrap_or_default().files;
                uverbs.retain(|file| file.contains("/uverbs"));
                let sysfs = &self.shared.files.sysfs;
                let own = id.parse().map_or_else(
                    |_| sysfs.rdma_files_of_names(&resource.hcas),
                    |id| sysfs.rdma_files(&id),
                )?;
                if !uverbs.is_empty() {
                    now.extend(own);
                    given.extend(uverbs);
                }
                continue;
            };
            let edits = self.container_edits(&resource, device)?;
            match allocated {
                Some(allocated) if allocated.cdi => {
                    self.refresh_cdi_spec(&checkpoint, device, &allocated, &edits)?
                }
                Some(allocated) => {
                    given.extend(allocated.files);
                    now.extend(edits.on_host());
                }
                None => {}
            }
        }
        let given = uverbs_first(given);
        let now = uverbs_first(now);
        ensure!(
            given
                .iter()
                .all(|file| !is_numbered(file) || now.contains(file))
                && has_uverbs(&given) == has_uverbs(&now),
            "the container was given {} for device {}, whose files are now {}: delete the pod, so that the next one is \
             given those",
            listed(given),
            listed(ids),
            listed(now)
        );
        Ok(())
    }
}

fn uverbs_first(files: BTreeSet<String>) -> Vec<String> {
    let mut files = Vec::from_iter(files);
    files.sort_by_key(|file| !file.contains("/uverbs"));
    files
}

fn has_uverbs(files: &[String]) -> bool {
    !uverbs_numbers(files).is_empty()
}

/// Whether a file can pass to another device. Upstream's device plugin also gives `issmN` and `ucmN`, and Railyard does not.
fn is_numbered(file: &str) -> bool {
    file.ends_with(|last: char| last.is_ascii_digit())
        && !file.contains("/issm")
        && !file.contains("/ucm")
}

fn to_message(device: &Device) -> messages::Device {
    let health = match device.unhealthy_reason {
        None => HEALTHY,
        Some(_) => UNHEALTHY,
    };
    messages::Device {
        id: device.id.clone(),
        health: health.into(),
        topology: device.numa_node.map(|node| Topology {
            nodes: vec![NumaNode { id: node.into() }],
        }),
    }
}
