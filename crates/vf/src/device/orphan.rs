//! Recovering an orphaned VF, which is in a pod although its journal is lost.

use anyhow::Result;
use model::InterfaceName;
use netlink::{VfLinkState, VfSetting, VlanProtocol};
use topology::DeviceId;

use super::{HostDevices, NetnsHandle, is_link_of};
use crate::plan::admits_only_admin_mac;
use crate::{DeviceChange, DevicePlan, Original, OriginalLink, RdmaState};

/// A plan whose undo takes `device` out of `pod`, if the device is the link `ifname` there.
///
/// The original state is unknown, so the VF gets a name made from its ID, and a new VF's values for the `settings` that
/// the config sets.
pub fn plan_for_orphan(
    node: &HostDevices,
    device: &DeviceId,
    settings: &[VfSetting],
    pod: &NetnsHandle,
    ifname: &InterfaceName,
) -> Result<Option<DevicePlan>> {
    let link = pod
        .netlink
        .link_named(ifname.as_str())?
        .filter(|link| is_link_of(link, device));
    let (Some(link), Ok(function)) = (link, node.sysfs.function(device)) else {
        return Ok(None);
    };
    let name = format!("vf{:08x}", sandbox::digest(&[&device.to_string()]) >> 96);
    let rdma = pod
        .sysfs()?
        .rdma_names(device)?
        .pop()
        .map(|name| RdmaState {
            name,
            ..RdmaState::default()
        });
    let changes = settings
        .iter()
        .copied()
        .map(DeviceChange::Setting)
        .chain([DeviceChange::MoveRdma])
        .collect();
    let mut settings = Vec::from_iter(
        settings
            .iter()
            .filter_map(|setting| function.index.and(value_when_new(*setting))),
    );
    let driver = node.sysfs.driver(device)?;
    if admits_only_admin_mac(driver.as_deref(), &settings) {
        settings.extend(link.mac().map(VfSetting::Mac));
    }
    let original = Original {
        driver,
        settings,
        link: Some(OriginalLink {
            name,
            ..OriginalLink::default()
        }),
        rdma,
    };
    Ok(Some(DevicePlan {
        device: function.id,
        index: function.index,
        original,
        changes,
    }))
}

fn value_when_new(setting: VfSetting) -> Option<VfSetting> {
    match setting {
        VfSetting::Vlan { .. } => Some(VfSetting::Vlan {
            id: 0,
            qos: 0,
            protocol: VlanProtocol::Dot1Q,
        }),
        VfSetting::Rate { .. } => Some(VfSetting::Rate { min: 0, max: 0 }),
        VfSetting::Trust(_) => Some(VfSetting::Trust(false)),
        VfSetting::LinkState(_) => Some(VfSetting::LinkState(VfLinkState::Auto)),
        // Drivers differ in their default, and checking is the safe choice.
        VfSetting::SpoofCheck(_) => Some(VfSetting::SpoofCheck(true)),
        VfSetting::Mac(_) | VfSetting::NodeGuid(_) | VfSetting::PortGuid(_) => None,
    }
}
