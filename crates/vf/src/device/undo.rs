//! Undoing a plan, however much of it was applied or already undone.
//!
//! Nothing is remembered of what was done: each step looks at the kernel, and changes what differs from the original.

use std::time::Duration;

use anyhow::{Context, Result};
use log::warn;
use model::ErrorKind;
use netlink::{Errno, Guid, Mac, RdmaDevice, VfSetting, errno_of};
use sandbox::Liveness;

use super::{HostDevices, NetnsHandle, lock_node, roce, tos};
use crate::{Change, LinkState, Plan, RdmaOrigin, RdmaState, wait};
use model::Failures;

/// The kernel returns a dead namespace's devices from a queue, which a node full of ending pods makes long.
const RETURN_TIMEOUT: Duration = Duration::from_secs(20);
/// For a namespace that may be dying at this very moment.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// Where a plan's devices may be, other than on the host.
#[derive(Debug)]
pub enum DeviceLocation {
    /// In this namespace.
    Pod(NetnsHandle),
    /// On their way back from a namespace that has died.
    Returning,
    /// In a namespace that cannot be entered, for this reason.
    OutOfReach(String),
}

impl DeviceLocation {
    /// The place of the devices of a sandbox.
    pub fn from_liveness(liveness: Liveness) -> Result<Self> {
        Ok(match liveness {
            Liveness::Alive(namespace) => Self::Pod(NetnsHandle::enter(namespace)?),
            Liveness::Gone => Self::Returning,
            Liveness::Unknown(reason) => Self::OutOfReach(reason),
        })
    }

    async fn wait_for<T>(&self, what: &str, look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let (timeout, reason) = match self {
            Self::Pod(_) => (LAST_CHANCE, "the pod has moved it to another namespace"),
            Self::Returning => (
                RETURN_TIMEOUT,
                "its namespace is gone, and the kernel has not returned it yet",
            ),
            Self::OutOfReach(reason) => (LAST_CHANCE, reason.as_str()),
        };
        let found = wait::until(timeout, look).await?;
        found.ok_or_else(|| {
            ErrorKind::TryLater.error(format_args!("{what} is not back on the host: {reason}"))
        })
    }
}

/// Whether something exists, or does once its driver has had a moment to make it anew.
async fn exists_soon(exists: impl Fn() -> bool) -> Result<bool> {
    Ok(wait::until(LAST_CHANCE, || Ok(exists().then_some(())))
        .await?
        .is_some())
}

impl HostDevices {
    /// The whole undo, for a plan that holds no address.
    pub async fn undo(&self, plan: &Plan, place: &DeviceLocation) -> Result<()> {
        self.recall(plan, place).await?;
        self.restore(plan, place).await
    }

    /// The first half of undo: gets the link back to the host, which takes its addresses off it.
    ///
    /// If this fails the device may be in use, so nothing more may be undone.
    pub async fn recall(&self, plan: &Plan, place: &DeviceLocation) -> Result<()> {
        if plan.rebinds() && self.sysfs.driver(&plan.device)?.is_none() {
            self.rebind(plan, &lock_node().await?).await?;
        }
        if let Some(name) = plan.rdma_name().filter(|_| plan.adds_soft_rdma()) {
            self.end_soft_rdma(plan, name, place)
                .await
                .context("cannot remove the Soft-RoCE device")?;
        }
        let Some(link) = &plan.original.link else {
            return Ok(());
        };
        if !self.has_original_driver(plan)? {
            return Ok(());
        }
        if let DeviceLocation::Pod(pod) = place {
            self.bring_link_home(&plan.device, pod, &link.name)
                .context("cannot move the link back to the host")?;
        }
        // IPoIB fails to make its link anew if the process that moves the RDMA device is killed meanwhile.
        if !exists_soon(|| self.sysfs.has_link(&plan.device)).await? {
            warn!("{} has lost its link, and is rebound", plan.device);
            self.rebind(plan, &lock_node().await?).await?;
        }
        place
            .wait_for("the link", || self.host_link(&plan.device))
            .await
            .map(drop)
    }

    /// The name alone does not make it this plan's: the ADD may have failed because another pod's device has it.
    async fn end_soft_rdma(&self, plan: &Plan, name: &str, place: &DeviceLocation) -> Result<()> {
        let DeviceLocation::Pod(pod) = place else {
            // The kernel removes it soon after its link has left, and the next pod may want the name.
            return wait::until(LAST_CHANCE, || {
                Ok(self.host.rdma_named(name)?.is_none().then_some(()))
            })
            .await
            .map(drop);
        };
        let Some(link) = pod.link_of(&plan.device)? else {
            return Ok(());
        };
        let Some(mac) = link.mac() else { return Ok(()) };
        for side in [pod, &self.host] {
            if side
                .sysfs()?
                .rdma_name_on_link(&link.name, mac.0)?
                .as_deref()
                == Some(name)
            {
                return self.remove_soft_rdma(name, side).await;
            }
        }
        Ok(())
    }

    /// The second half: makes the device as it was. It goes on past a step that fails.
    pub async fn restore(&self, plan: &Plan, place: &DeviceLocation) -> Result<()> {
        let mut failures = Failures::default();
        let has_driver = self.has_original_driver(plan)?;
        let rdma = plan.original.rdma.as_ref().filter(|_| has_driver);
        if let Some(rdma) = rdma.filter(|_| !plan.adds_soft_rdma()) {
            failures.note(self.restore_rdma(plan, rdma, place).await);
        }
        if let DeviceLocation::Pod(pod) = place {
            failures.note(tos::withdraw(plan, pod));
        }
        failures.note(self.restore_settings(plan));
        // A rebind that ADD refused or never reached must not happen now: it could renumber the device's file.
        let shown = failures
            .note(self.host_rdma(plan))
            .flatten()
            .map(|device| Guid(device.node_guid));
        let shows_first_guid = rdma.is_some_and(|rdma| shown == Some(rdma.guid));
        if has_driver && plan.changes.contains(&Change::Rebind) && !shows_first_guid {
            failures.note(async { self.rebind(plan, &lock_node().await?).await }.await);
        }
        let mended = failures.note(self.mac_of_mended_guid(plan)).flatten();
        let admin = mended.or(plan.lasting_admin_mac());
        match plan.original.link.as_ref().filter(|_| has_driver) {
            Some(link) => {
                let link = LinkState {
                    mac: mended.or(link.mac),
                    ..link.clone()
                };
                failures.note(self.restore_link(plan, &link, admin).await)
            }
            None => failures.note(
                self.set_macs(plan, admin, None)
                    .await
                    .context("cannot restore the admin MAC"),
            ),
        };
        if let (Some(rdma), Some(link)) = (rdma, &plan.original.link)
            && plan.changes.contains(&Change::RemoveSoftRdma)
            && self.host.rdma_named(&rdma.name)?.is_none()
        {
            let made = self.add_soft_rdma(&rdma.name, &self.host, &link.name).await;
            failures.note(made.context("cannot make the host's Soft-RoCE device again"));
        }
        failures.finish()
    }

    /// Whoever gave the device to another driver has removed its link and its RDMA device with that.
    fn has_original_driver(&self, plan: &Plan) -> Result<bool> {
        Ok(self.sysfs.driver(&plan.device)? == plan.original.driver)
    }

    async fn restore_rdma(
        &self,
        plan: &Plan,
        original: &RdmaState,
        place: &DeviceLocation,
    ) -> Result<()> {
        let mut device = self.host_rdma(plan)?;
        if device.is_none() && plan.moves_rdma() {
            if let DeviceLocation::Pod(pod) = place {
                self.bring_rdma_home(plan, pod)
                    .await
                    .context("cannot move the RDMA device back to the host")?;
            }
            device = match original.origin {
                RdmaOrigin::Function => self.wait_for_rdma(plan, place).await?,
                // It may have ended with its link.
                RdmaOrigin::Link | RdmaOrigin::SoftRoce => self.host_rdma(plan)?,
            };
        }
        let Some(device) = device else { return Ok(()) };
        let mut failures = Failures::default();
        for setting in &original.settings {
            let restored = roce::write(&self.sysfs, &device.name, *setting);
            failures.note(restored.with_context(|| format!("cannot restore {setting}")));
        }
        failures.note(self.restore_rdma_name(&device, &original.name));
        failures.finish()
    }

    /// Some drivers end the RDMA device when its link moves. It is then in no namespace, and a rebind makes it again.
    async fn wait_for_rdma(
        &self,
        plan: &Plan,
        place: &DeviceLocation,
    ) -> Result<Option<RdmaDevice>> {
        if exists_soon(|| self.sysfs.has_rdma(&plan.device)).await? {
            return place
                .wait_for("the RDMA device", || self.host_rdma(plan))
                .await
                .map(Some);
        }
        // The link of a plan that has only the RDMA device is another plugin's, and a rebind would take it away.
        if plan.original.link.is_some()
            && let Err(error) = self.rebind(plan, &lock_node().await?).await
        {
            warn!(
                "{} has lost its RDMA device, and after a rebind {error:#}",
                plan.device
            );
        }
        self.host_rdma(plan)
    }

    fn restore_settings(&self, plan: &Plan) -> Result<()> {
        let mut wanted = plan.lasting_settings();
        if wanted.is_empty() {
            return Ok(());
        }
        let vf_handle = self.vf_handle(plan)?;
        // A representor belongs to whatever bridges it, unless the config has a link_state.
        if vf_handle.representor.is_some() && !plan.sets_link_state() {
            wanted.retain(|setting| !matches!(setting, VfSetting::LinkState(_)));
        }
        let mut present = vf_handle.settings()?;
        // bnxt reports 802.1q whatever tag it uses.
        present.retain(|setting| {
            !(matches!(setting, VfSetting::Vlan { .. }) && plan.sets_outer_vlan())
        });
        let mut failures = Failures::default();
        for setting in wanted
            .into_iter()
            .filter(|setting| !present.contains(setting))
        {
            match vf_handle.set(setting) {
                // The NIC's mode has no such setting, so no pod is affected by it, and no later try would pass.
                Err(error)
                    if matches!(errno_of(&error), Some(Errno::EOPNOTSUPP | Errno::EPERM)) =>
                {
                    warn!("{} stays without {setting}: {error:#}", plan.device);
                }
                outcome => {
                    _ = failures.note(outcome.with_context(|| format!("cannot restore {setting}")))
                }
            }
        }
        failures.finish()
    }

    /// The MAC from which the GUID was mended, if it was. It stays, since the GUID would be lost with it at the next bind.
    fn mac_of_mended_guid(&self, plan: &Plan) -> Result<Option<Mac>> {
        let (Some(mac), Some(original)) = (plan.mending_mac(), &plan.original.rdma) else {
            return Ok(None);
        };
        let shown = self.host_rdma(plan)?.map(|device| Guid(device.node_guid));
        Ok(shown
            .filter(|guid| !guid.is_blank() && *guid != original.guid)
            .map(|_| mac))
    }
}
