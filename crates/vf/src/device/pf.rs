//! A VF's settings on its PF, and its two MACs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use netlink::{Errno, Link, LinkChange, Mac, Netlink, VfSetting, errno_of};
use topology::DeviceId;

use super::Node;
use crate::{Plan, wait};

/// Some drivers reset the VF when its admin MAC changes, and refuse everything until that is over.
const MAC_PATIENCE: Duration = Duration::from_secs(3);

/// A VF as its PF knows it.
pub struct Slot<'a> {
    netlink: &'a Netlink,
    pf: u32,
    index: u32,
}

impl Slot<'_> {
    pub fn settings(&self) -> Result<Vec<VfSetting>> {
        self.netlink.vf_settings(self.pf, self.index)
    }

    pub fn set(&self, setting: VfSetting) -> Result<()> {
        self.netlink.change_vf(self.pf, self.index, setting)
    }

    fn ensure(&self, setting: VfSetting) -> Result<()> {
        if self.settings()?.contains(&setting) { Ok(()) } else { self.set(setting) }
    }
}

impl Node {
    /// The link of a device's PF.
    pub fn pf_link(&self, device: &DeviceId) -> Result<Link> {
        let name = self.sysfs.pf_link_name(device).with_context(|| format!("deviceID is \"{device}\""))?;
        self.host.netlink.link_named(&name)?.with_context(|| format!("the PF's link {name} is gone: try again"))
    }

    pub(super) fn slot(&self, plan: &Plan) -> Result<Slot<'_>> {
        let index = plan.index.context("only a VF has settings on its PF")?;
        Ok(Slot { netlink: &self.host.netlink, pf: self.pf_link(&plan.device)?.index, index })
    }

    /// Sets the admin MAC and the MAC of the link on the host, and reads the link's back.
    pub(super) async fn set_macs(&self, plan: &Plan, admin: Option<Mac>, own: Option<Mac>) -> Result<()> {
        let slot = admin.map(|_| self.slot(plan)).transpose()?;
        let mut outcome = Ok(());
        wait::until(MAC_PATIENCE, || {
            outcome = self.try_macs(&plan.device, slot.as_ref().zip(admin), own);
            let is_final = outcome.as_ref().err().is_none_or(|error| errno_of(error) == Some(Errno::EOPNOTSUPP));
            Ok(is_final.then_some(()))
        })
        .await?;
        outcome
    }

    fn try_macs(&self, device: &DeviceId, admin: Option<(&Slot<'_>, Mac)>, own: Option<Mac>) -> Result<()> {
        let ensure_admin = || admin.map_or(Ok(()), |(slot, mac)| slot.ensure(VfSetting::Mac(mac)));
        ensure_admin()?;
        let Some(own) = own else { return Ok(()) };
        let link = self.required_host_link(device)?;
        if link.mac() == Some(own) {
            return Ok(());
        }
        let set_own = || self.host.netlink.change_link(link.index, LinkChange::Mac(own));
        match (set_own(), admin) {
            // While there is an admin MAC, igb and ixgbe refuse the link any address, even that one. Without one they
            // report the link's in its place, so it is written again whatever is reported.
            (Err(error), Some((slot, mac))) if errno_of(&error) == Some(Errno::EADDRNOTAVAIL) => {
                let outcome = slot.set(VfSetting::Mac(Mac::default())).and_then(|()| set_own());
                slot.set(VfSetting::Mac(mac)).and(outcome)?;
            }
            (outcome, _) => outcome.and_then(|()| ensure_admin())?,
        }
        let kept = self.host.netlink.link_at(link.index)?.and_then(|link| link.mac());
        ensure!(kept == Some(own), "the VF's driver did not take it: see the kernel's log");
        Ok(())
    }
}
