//! Moving, rebinding and making RDMA devices.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use log::warn;
use netlink::{Errno, Guid, LinkChange, Mac, RdmaDevice, VfSetting, errno_of};
use sandbox::Lock;

use super::{HostDevices, LOOPBACK, NetnsHandle, lock_node};
use crate::{LinkState, Plan, RdmaOrigin, wait};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// What the kernel calls a device that it returns from a dead namespace, if its name is taken on the host.
const KERNELS_SPARE_NAME: &str = "ibdev";

/// The name of a device whose own is taken. No other device has its index.
fn spare_name(name: &str, device: &RdmaDevice) -> String {
    format!("{name}_{}", device.index)
}

/// The plan's RDMA device among those of `side`, where it has no function to be known by.
fn find_by_guid(plan: &Plan, side: &NetnsHandle) -> Result<Option<RdmaDevice>> {
    let Some(original) = &plan.original.rdma else {
        return Ok(None);
    };
    // A pod's author chooses the new name, which may be another device's.
    let is_it = |device: &RdmaDevice| {
        let names = [
            &original.name,
            plan.rdma_name().unwrap_or_default(),
            &spare_name(&original.name, device),
        ];
        let has_a_name =
            names.contains(&device.name.as_str()) || device.name.starts_with(KERNELS_SPARE_NAME);
        has_a_name && Guid(device.node_guid) == original.guid
    };
    Ok(side.rdma_core()?.devices()?.into_iter().find(is_it))
}

impl HostDevices {
    /// The plan's RDMA device, under whatever name, if the host sees it.
    pub(super) fn host_rdma(&self, plan: &Plan) -> Result<Option<RdmaDevice>> {
        let names = match &plan.original.rdma {
            _ if plan.adds_soft_rdma() => Vec::from_iter(plan.rdma_name().map(str::to_owned)),
            Some(rdma) if rdma.origin != RdmaOrigin::Function => {
                return find_by_guid(plan, &self.host);
            }
            _ => self.sysfs.rdma_names(&plan.device)?,
        };
        names
            .iter()
            .find_map(|name| self.host.rdma_named(name).transpose())
            .transpose()
    }

    pub(super) fn required_host_rdma(&self, plan: &Plan) -> Result<RdmaDevice> {
        self.host_rdma(plan)?
            .with_context(|| format!("{} has no RDMA device on the host", plan.device))
    }

    pub(super) async fn move_rdma(&self, plan: &Plan, pod: &NetnsHandle) -> Result<()> {
        let device = self.required_host_rdma(plan)?;
        let _lock = self.lock_keeping_uverbs(plan).await?;
        self.host
            .rdma_core()?
            .move_to(device.index, &pod.namespace)?;
        Self::check_uverbs(plan, pod, &device)
    }

    /// Moves the plan's RDMA device to the host if it is in `pod`.
    pub(super) async fn bring_rdma_home(&self, plan: &Plan, pod: &NetnsHandle) -> Result<()> {
        let mut device = plan
            .rdma_name()
            .map_or(Ok(None), |name| pod.rdma_named(name))?;
        if device.is_none() {
            // A privileged pod can rename it.
            device = pod
                .sysfs()?
                .rdma_names(&plan.device)?
                .first()
                .map_or(Ok(None), |name| pod.rdma_named(name))?;
        }
        let Some(device) =
            device.map_or_else(|| find_by_guid(plan, pod), |device| Ok(Some(device)))?
        else {
            return Ok(());
        };
        let _lock = lock_node().await?;
        let (home, name) = (
            &self.host.namespace,
            plan.original
                .rdma
                .as_ref()
                .map_or(&device.name, |rdma| &rdma.name),
        );
        pod.change_rdma(|rdma| match rdma.move_to(device.index, home) {
            // Since Linux 7.3, a device that is bound meanwhile can take the name of one that is in a pod.
            Err(error) if errno_of(&error) == Some(Errno::EEXIST) => {
                rdma.rename(device.index, &spare_name(name, &device))?;
                rdma.move_to(device.index, home)
            }
            outcome => outcome,
        })?;
        if let Err(error) = Self::check_uverbs(plan, &self.host, &device) {
            warn!("{} is back, but {error:#}", device.name);
        }
        Ok(())
    }

    /// Rebinds the driver for an ADD. The new link and RDMA device are made like the old ones, but for the MAC.
    pub(super) async fn rebind_for_pod(&self, plan: &Plan, mending: Option<Mac>) -> Result<()> {
        let lock = self.lock_keeping_uverbs(plan).await?;
        if let Some(mac) = mending {
            self.vf_handle(plan)?.set(VfSetting::Mac(mac))?;
        }
        self.rebind(plan, &lock).await?;
        if let Some(link) = &plan.original.link {
            self.restore_link(
                plan,
                &LinkState {
                    mac: mending.or(link.mac),
                    ..link.clone()
                },
                mending,
            )
            .await?;
        }
        plan.original.rdma.as_ref().map_or(Ok(()), |_| {
            Self::check_uverbs(plan, &self.host, &self.required_host_rdma(plan)?)
        })
    }

    /// Binds the original driver afresh, and waits for the link and the RDMA device, which gets its name back.
    pub(super) async fn rebind(&self, plan: &Plan, _node: &Lock) -> Result<()> {
        let Plan {
            device, original, ..
        } = plan;
        if self.sysfs.driver(device)?.is_some() {
            self.sysfs.unbind(device)?;
        }
        self.sysfs.bind(
            device,
            original
                .driver
                .as_deref()
                .context("the device had no driver")?,
        )?;
        let link = wait::until(PROBE_TIMEOUT, || self.host_link(device)).await?;
        ensure!(
            link.is_some(),
            "its link did not come back: see the kernel's log"
        );
        let Some(rdma) = &original.rdma else {
            return Ok(());
        };
        let found = wait::until(PROBE_TIMEOUT, || self.host_rdma(plan)).await?;
        self.restore_rdma_name(
            &found.context("its RDMA device did not come back: see the kernel's log")?,
            &rdma.name,
        )
    }

    pub(super) async fn mend_guid(&self, plan: &Plan, mac: Mac) -> Result<()> {
        const REMEDY: &str = "give the VF a GUID of its own with the vendor's tools, and rebind it";
        self.rebind_for_pod(plan, Some(mac)).await?;
        let mended = self.required_host_rdma(plan)?;
        ensure!(
            !Guid(mended.node_guid).is_blank(),
            "the driver derives none from the admin MAC: {REMEDY}"
        );
        let siblings = self.host.rdma_core()?.devices()?;
        match siblings
            .iter()
            .find(|other| other.node_guid == mended.node_guid && other.index != mended.index)
        {
            Some(twin) => bail!(
                "the admin MAC {mac} gave it the GUID of {}: {REMEDY}",
                twin.name
            ),
            None => Ok(()),
        }
    }

    /// If another device has taken the name, one like it serves: the pod's name must be free for the next pod.
    pub(super) fn restore_rdma_name(&self, device: &RdmaDevice, name: &str) -> Result<()> {
        if device.name == name {
            return Ok(());
        }
        let rename = |name: &str| self.host.rdma_core()?.rename(device.index, name);
        let outcome = match rename(name) {
            Err(error) if errno_of(&error) == Some(Errno::EEXIST) => {
                let spare = spare_name(name, device);
                warn!("another RDMA device has taken the name {name}: using {spare}");
                rename(&spare)
            }
            outcome => outcome,
        };
        outcome.with_context(|| format!("cannot give the RDMA device its name {name} back"))
    }

    pub(super) async fn add_soft_rdma(
        &self,
        name: &str,
        side: &NetnsHandle,
        link_name: &str,
    ) -> Result<()> {
        // Traffic between two queue pairs of one device goes through the loopback link.
        side.netlink.change_link(LOOPBACK, LinkChange::Up)?;
        let _lock = lock_node().await?;
        side.change_rdma(|rdma| rdma.add_soft_roce(name, link_name))
    }

    /// Removes a Soft-RoCE device if `side` sees it.
    pub(super) async fn remove_soft_rdma(&self, name: &str, side: &NetnsHandle) -> Result<()> {
        let Some(device) = side.rdma_named(name)? else {
            return Ok(());
        };
        let _lock = lock_node().await?;
        let removed = side.change_rdma(|rdma| rdma.delete(device.index));
        // The kernel removes it too, once its link has left the namespace.
        if side.rdma_named(name)?.is_none() {
            Ok(())
        } else {
            removed
        }
    }
}
