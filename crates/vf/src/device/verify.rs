//! Comparing a plan with the kernel.

use anyhow::{Context, Result, bail, ensure};
use model::InterfaceName;
use netlink::{Guid, Link, RdmaDevice, RdmaMode, VfSetting, VlanProtocol};

use super::{HostDevices, NetnsHandle, is_link_of, roce};
use crate::plan::{admin_mac_in, admits_only_admin_mac};
use crate::{Change, Plan};
use model::Failures;

/// What an attachment is like at one moment.
struct Present<'a> {
    pod: &'a NetnsHandle,
    link: Option<Link>,
    settings: &'a [VfSetting],
}

impl HostDevices {
    /// What the PF holds for a plan's VF now. Failing to read that is "try later", and says nothing of the VF.
    pub fn present_settings(&self, plan: &Plan) -> Result<Vec<VfSetting>> {
        if plan.original.settings.is_empty() {
            Ok(Vec::new())
        } else {
            self.vf_handle(plan)?.settings()
        }
    }

    /// Fails with every way in which the device is not as the plan left it. `settings` are the present ones.
    pub fn verify(
        &self,
        plan: &Plan,
        settings: &[VfSetting],
        pod: &NetnsHandle,
        ifname: &InterfaceName,
    ) -> Result<()> {
        let driver = self.sysfs.driver(&plan.device)?;
        let shown = driver.as_deref().unwrap_or("no driver");
        ensure!(
            driver == plan.original.driver,
            "{} is now bound to {shown}",
            plan.device
        );
        let mut failures = Failures::default();
        failures.note(self.verify_changes(plan, settings, pod, ifname));
        // In exclusive mode, a device that this plan left on the host is a later plugin's to move.
        if plan.rdma_name().is_some() && self.host.rdma_core()?.mode()? == RdmaMode::Shared {
            failures.note(self.required_host_rdma(plan));
        }
        failures.finish()
    }

    /// The part of [`HostDevices::verify`] that looks at what the plan has changed.
    pub fn verify_changes(
        &self,
        plan: &Plan,
        settings: &[VfSetting],
        pod: &NetnsHandle,
        ifname: &InterfaceName,
    ) -> Result<()> {
        let present = Present {
            pod,
            link: pod.netlink.link_named(ifname.as_str())?,
            settings,
        };
        let mut failures = Failures::default();
        for change in &plan.changes {
            failures.note(self.verify_change(plan, change, &present));
        }
        let driver = plan.original.driver.as_deref();
        if let Some(mismatch) = present
            .link
            .as_ref()
            .and_then(|link| spoof_check_mismatch(driver, settings, link))
        {
            failures.note::<()>(Err(anyhow::anyhow!(mismatch)));
        }
        failures.finish()
    }

    fn verify_change(&self, plan: &Plan, change: &Change, present: &Present<'_>) -> Result<()> {
        let Present {
            pod,
            link,
            settings,
        } = present;
        match change {
            Change::Setting(setting) => verify_setting(settings, *setting)?,
            Change::Mac(mac) => {
                verify_setting(settings, VfSetting::Mac(*mac))?;
                let own = link.as_ref().and_then(Link::mac).unwrap_or(*mac);
                ensure!(own == *mac, "the link has mac {own}, not {mac}");
            }
            Change::Mtu(mtu) => {
                let own = link.as_ref().map_or(*mtu, |link| link.mtu);
                ensure!(own == *mtu, "the link has mtu {own}, not {mtu}");
            }
            Change::MoveLink(name) => {
                let link = link
                    .as_ref()
                    .with_context(|| format!("the pod has no link {name}"))?;
                ensure!(
                    is_link_of(link, &plan.device),
                    "{name} is not the link of {}",
                    plan.device
                );
                ensure!(link.is_up, "{name} is down");
            }
            Change::MoveRdma => {
                let device = rdma_in(pod, plan)?;
                verify_guid(plan, &device)?;
                Self::check_uverbs(plan, pod, &device)?;
            }
            Change::RdmaSetting(setting) => {
                let sysfs = if plan.moves_rdma() {
                    pod.sysfs()?
                } else {
                    self.sysfs.clone()
                };
                let present = roce::read(&sysfs, plan.rdma_name().unwrap_or_default(), *setting)?;
                ensure!(
                    present == Some(*setting),
                    "the RDMA device has lost {setting}"
                );
            }
            Change::RenameRdma(_) => _ = rdma_in(pod, plan)?,
            // These show in the checks above, or leave nothing to compare.
            Change::MendGuid { .. }
            | Change::Rebind
            | Change::DropAlternativeName(_)
            | Change::RemoveSoftRdma
            | Change::AddSoftRdma(_) => {}
        }
        Ok(())
    }
}

/// Says so if the spoof check drops the link's frames, for its MAC is not the admin MAC. `driver` is the VF's.
pub fn spoof_check_mismatch(
    driver: Option<&str>,
    settings: &[VfSetting],
    link: &Link,
) -> Option<String> {
    let (admin, own) = (admin_mac_in(settings)?, link.mac()?);
    (admits_only_admin_mac(driver, settings) && admin != own).then(|| {
        format!(
            "spoofchk is on, and {} has mac {own} while the PF has {admin} for it, so its frames are dropped",
            link.name
        )
    })
}

fn verify_setting(settings: &[VfSetting], wanted: VfSetting) -> Result<()> {
    let present = wanted.counterpart_in(settings).unwrap_or(wanted);
    // bnxt reports 802.1q whatever tag it uses.
    let as_reported = match wanted {
        VfSetting::Vlan { id, qos, .. } => VfSetting::Vlan {
            id,
            qos,
            protocol: VlanProtocol::Dot1Q,
        },
        _ => wanted,
    };
    ensure!(
        [wanted, as_reported].contains(&present),
        "the PF has {present} for it, not {wanted}"
    );
    Ok(())
}

fn verify_guid(plan: &Plan, device: &RdmaDevice) -> Result<()> {
    let (name, shown) = (&device.name, Guid(device.node_guid));
    let mut may_be_zero = plan
        .original
        .rdma
        .as_ref()
        .is_some_and(|rdma| rdma.guid.is_blank());
    for change in &plan.changes {
        match change {
            Change::Setting(VfSetting::NodeGuid(given)) if *given != shown => {
                bail!("the node GUID of {name} is {shown}, not {given}")
            }
            Change::MendGuid { is_optional, .. } => may_be_zero &= is_optional,
            _ => {}
        }
    }
    ensure!(
        may_be_zero || !shown.is_blank(),
        "the node GUID of {name} is zero"
    );
    Ok(())
}

fn rdma_in(pod: &NetnsHandle, plan: &Plan) -> Result<RdmaDevice> {
    let name = plan.rdma_name().unwrap_or_default();
    pod.rdma_named(name)?
        .with_context(|| format!("the RDMA device {name} is not in the pod"))
}
