//! One resource's answers to the kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{Stream, stream};
use kubelet::DevicePlugin;
use kubelet::messages::{self, Allocation, CdiDevice, Choice, DeviceSpec, HEALTHY, List, Mount, NumaNode, UNHEALTHY};
use serde_json::json;
use tokio::sync::watch::Sender;
use vf::wait;

use super::grant::Grant;
use super::host::Host;
use super::prefer;
use super::promise::{Promise, has_uverbs};
use crate::resources::config::ResourceName;
use crate::resources::offer::{Device, Offer, Resource};

const COMMAND_IN_POD: &str = "/usr/local/bin/railyard";
/// A finished pod's VF is free before its sandbox is gone. The kubelet admits no other pod during this wait.
const RETURN_PATIENCE: Duration = Duration::from_secs(5);
const FILE_PATIENCE: Duration = Duration::from_secs(1);

pub struct Plugin {
    pub name: ResourceName,
    resource: Sender<Arc<Resource>>,
    host: Arc<Host>,
}

impl Plugin {
    pub fn new(name: ResourceName, host: Arc<Host>) -> Self {
        Self { name, resource: Sender::default(), host }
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
            Some(offer) => Grant::of_function(&self.host.sysfs, offer),
            None => Grant::of_hcas(&self.host.sysfs, &resource.hcas),
        }
    }

    async fn ensure_home(&self, offer: &Offer) -> Result<()> {
        let (sysfs, id) = (&self.host.sysfs, &offer.id);
        let is_ready = || Ok(!offer.with_rdma || !sysfs.rdma_names(id)?.is_empty());
        let is_ready = wait::until(RETURN_PATIENCE, || is_ready().map(|is_ready| is_ready.then_some(()))).await?;
        match is_ready {
            _ if sysfs.instance(id).is_none() => bail!("{id} has vanished from the node: create the pod again"),
            Some(()) => {
                // The kernel shows a returning device before it makes its files. Some devices have none.
                let has_file = || Ok((!offer.with_rdma || has_uverbs(&sysfs.rdma_files(id)?)).then_some(()));
                wait::until(FILE_PATIENCE, has_file).await.map(drop)
            }
            None if !sysfs.has_rdma(id) => bail!("{id} has lost its RDMA device: see the kernel's log"),
            None => bail!(
                "the RDMA device of {id} is still in {}: create this pod again once that is gone, or run `railyard \
                 doctor` on the node",
                self.host.holder_of(id).map_or("another network namespace".into(), |pod| format!("pod {pod}"))
            ),
        }
    }

    async fn try_allocate(&self, ids: &[String]) -> Result<Allocation> {
        let (resource, mut ids) = (self.resource(), ids.to_vec());
        // In the order in which Multus gives them to the pod's networks.
        ids.sort();
        let find = |id: &String| resource.device(id).with_context(|| format!("{id:?} is no longer one of its devices"));
        let devices: Vec<&Device> = ids.iter().map(find).collect::<Result<_>>()?;
        for offer in devices.iter().filter_map(|device| device.function.as_ref()) {
            self.ensure_home(offer).await?;
        }
        let (mut files, mut cdi_names, mut info) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        for device in devices {
            let grant = self.grant(&resource, device)?;
            let promised = grant.files.iter().map(|(on_host, _)| on_host.clone()).collect();
            self.host.remember(&self.name, &device.id, &Promise { files: promised, cdi: resource.cdi });
            grant.device_info.iter().try_for_each(|it| self.host.write_device_info(&self.name, &device.id, it))?;
            if resource.cdi {
                cdi_names.extend(self.host.write_cdi_spec(&self.name, device, &grant.files)?);
            } else {
                files.extend(grant.files);
            }
            info.extend(device.function.is_some().then_some((&device.id, grant.info)));
        }
        let command = |host_path| Mount { container_path: COMMAND_IN_POD.into(), host_path, read_only: true };
        let spec = |(host_path, container_path)| DeviceSpec { container_path, host_path, permissions: "rw".into() };
        Ok(Allocation {
            envs: if info.is_empty() { BTreeMap::new() } else { self.variables(&ids, &json!(info).to_string()) },
            mounts: self.host.command().map(command).into_iter().collect(),
            devices: files.into_iter().map(spec).collect(),
            cdi_devices: cdi_names.into_iter().map(|name| CdiDevice { name }).collect(),
        })
    }

    /// Upstream's keep a name's hyphens, which no shell can read, so they are also given with underscores.
    fn variables(&self, ids: &[String], info: &str) -> BTreeMap<String, String> {
        let name = format!("PCIDEVICE_{}", self.name).to_uppercase().replace(['/', '.'], "_");
        let both = |name: String| [(format!("{name}_INFO"), info.to_owned()), (name, ids.join(","))];
        [name.replace('-', "_"), name].into_iter().flat_map(both).collect()
    }
}

fn listing(device: &Device) -> messages::Device {
    messages::Device {
        id: device.id.clone(),
        health: if device.flaw.is_none() { HEALTHY } else { UNHEALTHY }.into(),
        topology: device.numa_node.map(|node| List::from_iter([NumaNode { id: node.into() }])),
    }
}

impl DevicePlugin for Plugin {
    fn devices(&self) -> impl Stream<Item = Vec<messages::Device>> + Send + 'static {
        let mut changes = self.resource.subscribe();
        changes.mark_changed();
        stream::unfold(changes, |mut changes| async {
            changes.changed().await.ok()?;
            let devices = changes.borrow_and_update().devices.iter().map(listing).collect();
            Some((devices, changes))
        })
    }

    fn prefer(&self, choice: &Choice) -> Vec<String> {
        prefer::choose(&self.resource(), choice, |offer| self.host.is_away(offer))
    }

    async fn allocate(&self, ids: &[String]) -> Result<Allocation> {
        let outcome = self.try_allocate(ids).await.with_context(|| self.name.clone());
        self.host.count(&self.name, outcome.is_ok());
        outcome.inspect_err(|error| log::warn!("refused a pod: {error:#}"))
    }

    fn pre_start(&self, ids: &[String]) -> Result<()> {
        let resource = self.resource();
        for device in ids.iter().filter_map(|id| resource.device(id)) {
            let Some(promise) = self.host.recall(&self.name, &device.id) else { continue };
            let files = self.grant(&resource, device)?.files;
            if promise.cdi {
                self.host.write_cdi_spec(&self.name, device, &files)?;
            } else {
                promise.ensure_kept(&device.id, &files)?;
            }
        }
        Ok(())
    }
}
