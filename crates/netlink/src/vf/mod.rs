//! A VF's settings, which are read and changed through its PF's link.

mod setting;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, ensure};
use netlink_packet_route::RouteNetlinkMessage::{GetLink, SetLink};
use netlink_packet_route::link::{
    self, LinkAttribute, LinkExtentMask, LinkHeader, LinkMessage, LinkVfInfo, VfInfo, VfInfoGuid,
    VfInfoLinkState, VfInfoMac, VfInfoRate, VfInfoSpoofCheck, VfInfoTrust, VfInfoVlan, VfVlan,
    VfVlanInfo,
};
use nix::libc;
use rtnetlink::LinkUnspec;
use rtnetlink::packet_core::Emitable;

pub use self::setting::{VfLinkState, VfSetting, VlanProtocol};
use crate::link::attributes;
use crate::{Errno, Guid, KernelError, Mac, Netlink};

// `IFLA_VF_*`. Each value starts with the VF's index.
const MAC: u16 = 1;
const SPOOF_CHECK: u16 = 4;
const LINK_STATE: u16 = 5;
const RATE: u16 = 6;
const TRUST: u16 = 9;
const NODE_GUID: u16 = 10;
const PORT_GUID: u16 = 11;
const VLAN_LIST: u16 = 12;
const ATTRIBUTE_HEADER: usize = 4;

impl Netlink {
    /// The settings that the PF with the link index `pf` reports for its VF number `vf`.
    ///
    /// The kernel leaves a VF out of the list if its driver fails to describe it, as during a reset. That is `EAGAIN`.
    pub fn vf_settings(&self, pf: u32, vf: u32) -> Result<Vec<VfSetting>> {
        let read = || {
            let all = self.settings_of_all_vfs(pf)?.into_iter();
            let settings: Vec<VfSetting> = all
                .filter(|(number, _)| *number == vf)
                .map(|(_, setting)| setting)
                .collect();
            let explanation = Some("its PF does not list it".into());
            ensure!(
                !settings.is_empty(),
                KernelError {
                    errno: Errno::EAGAIN,
                    explanation
                }
            );
            Ok(settings)
        };
        read().with_context(|| format!("cannot read the settings of VF {vf}"))
    }

    /// The settings of all of a PF's VFs, each paired with the VF's number.
    pub fn settings_of_all_vfs(&self, pf: u32) -> Result<Vec<(u32, VfSetting)>> {
        let mask = LinkAttribute::ExtMask(vec![LinkExtentMask::Vf, LinkExtentMask::SkipStats]);
        let query = LinkUnspec::new_with_index(pf).append_extra_attribute(mask);
        settings_in(&self.channel.get(GetLink(query.build()))?)
    }

    /// Changes one setting of a VF.
    pub fn change_vf(&self, pf: u32, vf: u32, setting: VfSetting) -> Result<()> {
        self.change(SetLink(request(pf, vf, setting)), 0)
    }
}

fn request(pf: u32, vf: u32, setting: VfSetting) -> LinkMessage {
    let info = match setting {
        VfSetting::Mac(mac) => VfInfo::Mac(VfInfoMac::new(vf, &mac.0)),
        VfSetting::Vlan {
            id,
            qos,
            protocol: VlanProtocol::Dot1Q,
        } => VfInfo::Vlan(VfInfoVlan::new(vf, id.into(), qos.into())),
        VfSetting::Vlan {
            id,
            qos,
            protocol: VlanProtocol::Dot1Ad,
        } => {
            let tag = VfVlanInfo::new(vf, id.into(), qos.into(), link::VlanProtocol::Ieee8021Ad);
            VfInfo::VlanList(vec![VfVlan::Info(tag)])
        }
        VfSetting::Rate { min, max } => VfInfo::Rate(VfInfoRate::new(vf, min, max)),
        VfSetting::SpoofCheck(is_on) => VfInfo::SpoofCheck(VfInfoSpoofCheck::new(vf, is_on)),
        VfSetting::Trust(is_on) => VfInfo::Trust(VfInfoTrust::new(vf, is_on)),
        VfSetting::LinkState(state) => {
            VfInfo::LinkState(VfInfoLinkState::new(vf, (state as u32).into()))
        }
        VfSetting::NodeGuid(guid) => VfInfo::IbNodeGuid(VfInfoGuid::new(vf, guid.0)),
        VfSetting::PortGuid(guid) => VfInfo::IbPortGuid(VfInfoGuid::new(vf, guid.0)),
    };
    let list = LinkAttribute::VfInfoList(vec![LinkVfInfo(vec![info])]);
    LinkUnspec::new_with_index(pf)
        .append_extra_attribute(list)
        .build()
}

/// Decodes the settings by hand, because netlink-packet-route reads the -1 of a setting that the driver lacks as "off".
fn settings_in(payload: &[u8]) -> Result<Vec<(u32, VfSetting)>> {
    let mut settings = Vec::new();
    let body = payload.get(LinkHeader::default().buffer_len()..);
    for list in attributes(body.unwrap_or_default())? {
        if list.kind() != libc::IFLA_VFINFO_LIST {
            continue;
        }
        for entry in attributes(list.value())? {
            for attribute in attributes(entry.value())? {
                settings.extend(setting_in(attribute.kind(), attribute.value()));
            }
        }
    }
    Ok(settings)
}

fn setting_in(kind: u16, value: &[u8]) -> Option<(u32, VfSetting)> {
    // The list of VLANs has one entry.
    let value = if kind == VLAN_LIST {
        value.get(ATTRIBUTE_HEADER..)?
    } else {
        value
    };
    let word = |position: usize| {
        Some(u32::from_ne_bytes(
            *value.get(position * 4..)?.first_chunk()?,
        ))
    };
    let switch = || word(1).filter(|state| *state <= 1).map(|state| state == 1);
    let guid = || Some(Guid(u64::from_ne_bytes(*value.last_chunk()?)));
    let setting = match kind {
        MAC => VfSetting::Mac(Mac(*value.get(4..)?.first_chunk()?)),
        VLAN_LIST => VfSetting::Vlan {
            id: word(1)?.try_into().ok()?,
            qos: word(2)?.try_into().ok()?,
            protocol: VlanProtocol::from_ether_type(u16::from_be_bytes(
                *value.get(12..)?.first_chunk()?,
            )),
        },
        RATE => VfSetting::Rate {
            min: word(1)?,
            max: word(2)?,
        },
        SPOOF_CHECK => VfSetting::SpoofCheck(switch()?),
        TRUST => VfSetting::Trust(switch()?),
        LINK_STATE => VfSetting::LinkState(VfLinkState::from_number(word(1)?)?),
        NODE_GUID => VfSetting::NodeGuid(guid()?),
        PORT_GUID => VfSetting::PortGuid(guid()?),
        _ => return None,
    };
    Some((word(0)?, setting))
}
