//! One resource's answers to the kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{Stream, stream};
use kubelet::DevicePlugin;
use kubelet::messages::{
    self, Allocation, CdiDevice, Choice, DeviceSpec, HEALTHY, Mount, NumaNode, Topology, UNHEALTHY,
};
use model::wait;
use serde_json::json;
use tokio::sync::watch::Sender;
use vf::{AllocatedFiles, AllocationCheckpoint, uverbs_numbers};

use super::container_edits::Grant;
use super::node_files::Host;
use super::prefer;
use crate::report::finding::listed;
use crate::resources::config::ResourceName;
use crate::resources::offer::{Device, Offer, Resource};

const COMMAND_IN_POD: &str = "/usr/local/bin/railyard";
/// A finished pod's VF is free before its sandbox is gone. The kubelet admits no other pod during this wait.
const RETURN_TIMEOUT: Duration = Duration::from_secs(5);
const FILE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Plugin {
    pub name: ResourceName,
    resource: Sender<Arc<Resource>>,
    host: Arc<Host>,
}

impl Plugin {
    pub fn new(name: ResourceName, host: Arc<Host>) -> Self {
        Self {
            name,
            resource: Sender::default(),
            host,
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

    fn grant(&self, resource: &Resource, device: &Device) -> Result<Grant> {
        match &device.function {
            Some(offer) => Grant::from_function(&self.host.sysfs, offer),
            None => Grant::from_hcas(&self.host.sysfs, &resource.hcas),
        }
    }

    async fn ensure_home(&self, offer: &Offer) -> Result<()> {
        let (sysfs, id) = (&self.host.sysfs, &offer.id);
        let is_ready = || Ok(!offer.with_rdma || !sysfs.rdma_names(id)?.is_empty());
        let is_ready = wait::until(RETURN_TIMEOUT, || {
            is_ready().map(|is_ready| is_ready.then_some(()))
        })
        .await?;
        match is_ready {
            _ if sysfs.instance(id).is_none() => {
                bail!("{id} has vanished from the node: create the pod again")
            }
            Some(()) => {
                // The kernel shows a returning device before it makes its files. Some devices have none.
                let has_file =
                    || Ok((!offer.with_rdma || has_uverbs(&sysfs.rdma_files(id)?)).then_some(()));
                wait::until(FILE_TIMEOUT, has_file).await.map(drop)
            }
            None if !sysfs.has_rdma(id) => {
                bail!("{id} has lost its RDMA device: see the kernel's log")
            }
            None => bail!(
                "the RDMA device of {id} is still in {}: create this pod again once that is gone, or run `railyard \
                 doctor` on the node",
                self.host
                    .holder_of(id)
                    .map_or("another network namespace".into(), |pod| format!(
                        "pod {pod}"
                    ))
            ),
        }
    }

    async fn try_allocate(&self, ids: &[String]) -> Result<Allocation> {
        let (resource, mut ids) = (self.resource(), ids.to_vec());
        // In the order in which Multus gives them to the pod's networks.
        ids.sort();
        let find = |id: &String| {
            resource
                .device(id)
                .with_context(|| format!("{id:?} is no longer one of its devices"))
        };
        let devices: Vec<&Device> = ids.iter().map(find).collect::<Result<_>>()?;
        for offer in devices.iter().filter_map(|device| device.function.as_ref()) {
            self.ensure_home(offer).await?;
        }
        let (mut files, mut cdi_names, mut info) =
            (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        let promises = self.host.promises();
        for device in devices {
            let grant = self.grant(&resource, device)?;
            promises.record(
                self.name.as_str(),
                &device.id,
                &AllocatedFiles {
                    files: grant.on_host(),
                    cdi: resource.cdi,
                },
            )?;
            grant
                .device_info
                .iter()
                .try_for_each(|it| self.host.write_device_info(&self.name, &device.id, it))?;
            if resource.cdi {
                cdi_names.extend(self.host.write_cdi_spec(&self.name, device, &grant.files)?);
            } else {
                files.extend(grant.files);
            }
            info.extend(
                device
                    .function
                    .is_some()
                    .then_some((&device.id, grant.info)),
            );
        }
        let command = |host_path| Mount {
            container_path: COMMAND_IN_POD.into(),
            host_path,
            read_only: true,
        };
        let spec = |(host_path, container_path)| DeviceSpec {
            container_path,
            host_path,
            permissions: "rw".into(),
        };
        Ok(Allocation {
            envs: if info.is_empty() {
                BTreeMap::new()
            } else {
                self.variables(&ids, &json!(info).to_string())
            },
            mounts: self.host.command().map(command).into_iter().collect(),
            devices: files.into_iter().map(spec).collect(),
            cdi_devices: cdi_names
                .into_iter()
                .map(|name| CdiDevice { name })
                .collect(),
        })
    }

    /// Makes the CDI specs of these devices true. A kubelet that has restarted may start a container without asking.
    pub fn refresh_cdi_specs<'a>(&self, ids: impl Iterator<Item = &'a String>) -> Result<()> {
        let resource = self.resource();
        if !resource.cdi {
            return Ok(());
        }
        let promises = self.host.promises();
        for device in ids.filter_map(|id| resource.device(id)) {
            if let Some(promise) = promises
                .for_device(self.name.as_str(), &device.id, &[])
                .ok()
                .flatten()
                .filter(|it| it.cdi)
            {
                self.refresh_cdi_spec(
                    &promises,
                    device,
                    &promise,
                    &self.grant(&resource, device)?,
                )?;
            }
        }
        Ok(())
    }

    fn refresh_cdi_spec(
        &self,
        promises: &AllocationCheckpoint,
        device: &Device,
        earlier: &AllocatedFiles,
        grant: &Grant,
    ) -> Result<()> {
        self.host.write_cdi_spec(&self.name, device, &grant.files)?;
        let now = AllocatedFiles {
            files: grant.on_host(),
            cdi: true,
        };
        if now == *earlier {
            Ok(())
        } else {
            promises.record(self.name.as_str(), &device.id, &now)
        }
    }

    /// Upstream's keep a name's hyphens, which no shell can read, so they are also given with underscores.
    fn variables(&self, ids: &[String], info: &str) -> BTreeMap<String, String> {
        let name = format!("PCIDEVICE_{}", self.name)
            .to_uppercase()
            .replace(['/', '.'], "_");
        let both = |name: String| {
            [
                (format!("{name}_INFO"), info.to_owned()),
                (name, ids.join(",")),
            ]
        };
        [name.replace('-', "_"), name]
            .into_iter()
            .flat_map(both)
            .collect()
    }
}

fn has_uverbs(files: &[String]) -> bool {
    !uverbs_numbers(files).is_empty()
}

/// Whether a file can pass to another device. Upstream's device plugin also gives `issmN` and `ucmN`, and we do not.
fn is_numbered(file: &&String) -> bool {
    file.ends_with(|last: char| last.is_ascii_digit())
        && !file.contains("/issm")
        && !file.contains("/ucm")
}

fn listing(device: &Device) -> messages::Device {
    messages::Device {
        id: device.id.clone(),
        health: if device.flaw.is_none() {
            HEALTHY
        } else {
            UNHEALTHY
        }
        .into(),
        topology: device.numa_node.map(|node| Topology {
            nodes: vec![NumaNode { id: node.into() }],
        }),
    }
}

impl DevicePlugin for Plugin {
    fn devices(&self) -> impl Stream<Item = Vec<messages::Device>> + Send + 'static {
        let mut changes = self.resource.subscribe();
        changes.mark_changed();
        stream::unfold(changes, |mut changes| async {
            changes.changed().await.ok()?;
            let devices = changes
                .borrow_and_update()
                .devices
                .iter()
                .map(listing)
                .collect();
            Some((devices, changes))
        })
    }

    fn prefer(&self, choice: &Choice) -> Vec<String> {
        prefer::choose(&self.resource(), choice, |offer| self.host.is_away(offer))
    }

    async fn allocate(&self, ids: &[String]) -> Result<Allocation> {
        let outcome = self
            .try_allocate(ids)
            .await
            .with_context(|| self.name.clone());
        self.host.count(&self.name, outcome.is_ok());
        outcome.inspect_err(|error| log::warn!("refused a pod: {error:#}"))
    }

    fn pre_start(&self, ids: &[String]) -> Result<()> {
        let (resource, promises) = (self.resource(), self.host.promises());
        // The container has the files of all its devices, so these may have traded theirs.
        let (mut given, mut now) = (BTreeSet::new(), BTreeSet::new());
        for id in ids {
            let promise = promises.for_device(self.name.as_str(), id, ids)?;
            let Some(device) = resource.device(id) else {
                // It has left the resource, as after a change of config, and only its RDMA files can still be told.
                let uverbs = Vec::from_iter(
                    promise
                        .into_iter()
                        .flat_map(|it| it.files)
                        .filter(|it| it.contains("/uverbs")),
                );
                let sysfs = &self.host.sysfs;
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
            let grant = self.grant(&resource, device)?;
            match promise {
                Some(promise) if promise.cdi => {
                    self.refresh_cdi_spec(&promises, device, &promise, &grant)?
                }
                Some(promise) => {
                    given.extend(promise.files);
                    now.extend(grant.on_host());
                }
                None => {}
            }
        }
        let (given, now) = (Vec::from_iter(given), Vec::from_iter(now));
        let sorted = |files: &[String]| {
            let (uverbs, others): (Vec<_>, Vec<_>) = files
                .iter()
                .cloned()
                .partition(|file| file.contains("/uverbs"));
            listed([uverbs, others].concat())
        };
        ensure!(
            given
                .iter()
                .filter(is_numbered)
                .all(|file| now.contains(file))
                && has_uverbs(&given) == has_uverbs(&now),
            "the container was given {} for device {}, whose files are now {}: delete the pod, so that the next one is \
             given those",
            sorted(&given),
            listed(ids),
            sorted(&now)
        );
        Ok(())
    }
}
