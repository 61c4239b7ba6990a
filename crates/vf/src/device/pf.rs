//! A VF's settings on its PF, and its two MACs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use netlink::{Errno, Link, LinkChange, Mac, VfLinkState, VfSetting, errno_of};
use topology::DeviceId;

use super::{HostDevices, NetnsHandle};
use crate::{DevicePlan, wait};

/// Some drivers reset the VF when its admin MAC changes, and refuse the link's MAC meanwhile, each with an error of its
/// own.
const MAC_TIMEOUT: Duration = Duration::from_secs(3);

/// Access to a VF's settings on its PF. In switchdev mode the link state is whether the representor is up.
pub struct VfHandle<'a> {
    host: &'a NetnsHandle,
    pf: u32,
    is_infiniband: bool,
    index: u32,
    pub representor: Option<Link>,
}

impl<'a> VfHandle<'a> {
    pub fn new(host: &'a NetnsHandle, pf: &Link, index: u32, representor: Option<Link>) -> Self {
        Self {
            host,
            pf: pf.index,
            is_infiniband: pf.is_infiniband,
            index,
            representor,
        }
    }

    pub fn for_vf(node: &'a HostDevices, device: &DeviceId, index: u32) -> Result<Self> {
        let pf = node.pf_link(device)?;
        let representor = node.representor(device, Some(index))?;
        Ok(Self::new(&node.host, &pf, index, representor))
    }

    pub fn for_plan(node: &'a HostDevices, plan: &DevicePlan) -> Result<Self> {
        let index = plan.index.context("only a VF has settings on its PF")?;
        Self::for_vf(node, &plan.device, index)
    }

    pub fn settings(&self) -> Result<Vec<VfSetting>> {
        wait::through_reset(|| self.read())
    }

    pub fn settings_if_listed(&self) -> Result<Vec<VfSetting>> {
        match self.read() {
            Err(error) if errno_of(&error) == Some(Errno::EAGAIN) => Ok(Vec::new()),
            outcome => outcome,
        }
    }

    fn read(&self) -> Result<Vec<VfSetting>> {
        let mut settings = self.host.netlink.vf_settings(self.pf, self.index)?;
        // IPoIB reports a part of the PF's own address as the VF's MAC.
        settings.retain(|setting| !(self.is_infiniband && matches!(setting, VfSetting::Mac(_))));
        if let Some(Link { is_up, .. }) = self.representor {
            settings.retain(|setting| !matches!(setting, VfSetting::LinkState(_)));
            settings.push(VfSetting::LinkState(if is_up {
                VfLinkState::Enable
            } else {
                VfLinkState::Disable
            }));
        }
        Ok(settings)
    }

    pub fn set(&self, setting: VfSetting) -> Result<()> {
        match (setting, &self.representor) {
            (VfSetting::LinkState(VfLinkState::Disable), Some(link)) => {
                self.host.change_link(link, LinkChange::Down)
            }
            (VfSetting::LinkState(_), Some(link)) => self.host.change_link(link, LinkChange::Up),
            _ => wait::through_reset(|| self.host.netlink.change_vf(self.pf, self.index, setting)),
        }
    }

    fn ensure(&self, setting: VfSetting) -> Result<()> {
        if !self.settings()?.contains(&setting) {
            self.set(setting)?;
        }
        Ok(())
    }
}

/// Sets the admin MAC and the MAC of the link on the host, and reads the link's back.
pub async fn set_macs(
    node: &HostDevices,
    plan: &DevicePlan,
    admin: Option<Mac>,
    own: Option<Mac>,
) -> Result<()> {
    let vf_handle = admin.map(|_| VfHandle::for_plan(node, plan)).transpose()?;
    let mut outcome = Ok(());
    wait::until(MAC_TIMEOUT, || {
        outcome = try_macs(node, &plan.device, vf_handle.as_ref().zip(admin), own);
        let is_final = outcome
            .as_ref()
            .err()
            .is_none_or(|error| errno_of(error) == Some(Errno::EOPNOTSUPP));
        Ok(is_final.then_some(()))
    })
    .await?;
    outcome
}

fn try_macs(
    node: &HostDevices,
    device: &DeviceId,
    admin: Option<(&VfHandle<'_>, Mac)>,
    own: Option<Mac>,
) -> Result<()> {
    let ensure_admin = || {
        admin.map_or(Ok(()), |(vf_handle, mac)| {
            vf_handle.ensure(VfSetting::Mac(mac))
        })
    };
    ensure_admin()?;
    let Some(own) = own else { return Ok(()) };
    let link = node.required_host_link(device)?;
    if link.mac() == Some(own) {
        return Ok(());
    }
    let set_own = || node.host.change_link(&link, LinkChange::Mac(own));
    match (set_own(), admin) {
        // While there is an admin MAC, igb and ixgbe refuse the link any address, even the admin MAC. Without an
        // admin MAC both report the link's MAC instead, so the admin MAC is rewritten whatever is reported.
        (Err(error), Some((vf_handle, mac))) if errno_of(&error) == Some(Errno::EADDRNOTAVAIL) => {
            let outcome = vf_handle
                .set(VfSetting::Mac(Mac::default()))
                .and_then(|()| set_own());
            vf_handle.set(VfSetting::Mac(mac)).and(outcome)?;
        }
        (outcome, _) => outcome.and_then(|()| ensure_admin())?,
    }
    let kept = node
        .host
        .netlink
        .link_at(link.index)?
        .and_then(|link| link.mac());
    ensure!(
        kept == Some(own),
        "the VF's driver did not take it: see the kernel's log"
    );
    Ok(())
}
