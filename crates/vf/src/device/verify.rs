//! Comparing a plan with the kernel.

use anyhow::{Context, Result, ensure};
use cni::InterfaceName;
use netlink::{Guid, Link, RdmaDevice, RdmaMode, VfSetting};

use super::{Node, Side, is_link_of, roce};
use crate::{Change, Failures, Plan};

impl Node {
    /// Fails with every way in which the device is not as the plan left it.
    pub fn verify(&self, plan: &Plan, pod: &Side, ifname: &InterfaceName) -> Result<()> {
        let driver = self.sysfs.driver(&plan.device)?;
        let shown = driver.as_deref().unwrap_or("no driver");
        ensure!(driver == plan.original.driver, "{} is now bound to {shown}", plan.device);
        let link = pod.netlink.link_named(ifname.as_str())?;
        let mut failures = Failures::default();
        for change in &plan.changes {
            failures.note(self.verify_change(plan, change, pod, link.as_ref()));
        }
        // In exclusive mode, a device that this plan left on the host is a later plugin's to move.
        if plan.rdma_name().is_some() && self.host.rdma_core()?.mode()? == RdmaMode::Shared {
            failures.note(self.required_host_rdma(plan));
        }
        failures.finish()
    }

    fn verify_change(&self, plan: &Plan, change: &Change, pod: &Side, link: Option<&Link>) -> Result<()> {
        match change {
            Change::Setting(setting) => self.verify_setting(plan, *setting)?,
            Change::Mac(mac) => {
                plan.index.map_or(Ok(()), |_| self.verify_setting(plan, VfSetting::Mac(*mac)))?;
                let own = link.and_then(Link::mac).unwrap_or(*mac);
                ensure!(own == *mac, "the link has mac {own}, not {mac}");
            }
            Change::Mtu(mtu) => {
                let own = link.map_or(*mtu, |link| link.mtu);
                ensure!(own == *mtu, "the link has mtu {own}, not {mtu}");
            }
            Change::MoveLink(name) => {
                let link = link.with_context(|| format!("the pod has no link {name}"))?;
                ensure!(is_link_of(link, &plan.device), "{name} is not the link of {}", plan.device);
                ensure!(link.is_up, "{name} is down");
            }
            Change::MoveRdma => {
                let device = rdma_in(pod, plan)?;
                ensure!(!Guid(device.node_guid).is_blank(), "the node GUID of {} is zero", device.name);
                Self::check_uverbs(plan, pod, &device)?;
            }
            Change::RdmaSetting(setting) => {
                let sysfs = if plan.moves_rdma() { pod.sysfs()? } else { self.sysfs.clone() };
                let present = roce::read(&sysfs, plan.rdma_name().unwrap_or_default(), *setting)?;
                ensure!(present == Some(*setting), "the RDMA device has lost {setting}");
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

    fn verify_setting(&self, plan: &Plan, wanted: VfSetting) -> Result<()> {
        let present = wanted.counterpart_in(&self.slot(plan)?.settings()?).unwrap_or(wanted);
        ensure!(present == wanted, "the PF has {present} for it, not {wanted}");
        Ok(())
    }
}

fn rdma_in(pod: &Side, plan: &Plan) -> Result<RdmaDevice> {
    let name = plan.rdma_name().unwrap_or_default();
    pod.rdma_named(name)?.with_context(|| format!("the RDMA device {name} is not in the pod"))
}
