//! Planning a function's settings and its link.

use anyhow::Result;
use cni::{Code, InterfaceName};
use netlink::VfSetting;

use super::{Change, Observed, Request, guid_in};

/// What is changed through the PF.
pub fn settings(request: &Request, observed: &Observed) -> Result<Vec<Change>> {
    let Observed { device, original, .. } = observed;
    if request.needs_vfio && !original.is_vfio() {
        return Err(Code::INVALID_CONFIG.error(format_args!(
            "vfioPciMode is true, and {device} is bound to {}: bind it to vfio-pci, or remove the key",
            original.driver.as_deref().unwrap_or("no driver")
        )));
    }
    let Some(uplink) = &observed.uplink else { return Ok(Vec::new()) };
    let mut settings = request.settings.clone();
    if let Some(guid) = request.guid {
        if !uplink.is_infiniband {
            return Err(Code::UNSUPPORTED_FIELD.error(format_args!(
                "the GUID is {guid}, and {} is Ethernet, where a VF's GUID follows its admin MAC: ask for no GUID",
                uplink.name
            )));
        }
        settings.extend([VfSetting::NodeGuid(guid), VfSetting::PortGuid(guid)]);
    } else if uplink.is_infiniband && !original.is_userspace() {
        require_own_guid(observed)?;
    }
    if observed.index.is_none() {
        // NADs often spell out `"vlan": 0`, which asks for nothing.
        settings.retain(|setting| !matches!(setting, VfSetting::Vlan { id: 0, .. }));
        if let Some(setting) = settings.first() {
            return Err(Code::UNSUPPORTED_FIELD.error(format_args!(
                "the config sets {setting}, and {device} is a scalable function, for which its PF has no such setting: \
                 remove the key, and set it on the function's devlink port"
            )));
        }
    }
    let rebind = (request.guid.is_some() && !original.is_userspace()).then_some(Change::Rebind);
    Ok(settings.into_iter().map(Change::Setting).chain(rebind).collect())
}

/// The subnet manager knows a port by its GUID, so one that is made up here would be in no partition.
fn require_own_guid(observed: &Observed) -> Result<()> {
    let reported = observed.original.settings.iter().copied().find_map(guid_in);
    let guid = observed.original.rdma.as_ref().map(|rdma| rdma.guid).or(reported);
    match guid.filter(|guid| guid.is_blank()) {
        None => Ok(()),
        Some(guid) => Err(Code::INVALID_CONFIG.error(format_args!(
            "{} has the GUID {guid}, which is no GUID: give it one through the infinibandGUID capability or the guid \
             key, or on the node with `ip link set PF vf N node_guid GUID port_guid GUID`",
            observed.device
        ))),
    }
}

/// What is done to the link, up to its move.
pub fn link(request: &Request, observed: &Observed, ifname: &InterfaceName) -> Result<Vec<Change>> {
    let Some(uplink) = &observed.uplink else { return Ok(Vec::new()) };
    if let Some(mac) = request.mac.filter(|_| uplink.is_infiniband) {
        let message =
            format!("mac is {mac}, and {} is InfiniBand, which has none: ask for a GUID instead", uplink.name);
        return Err(Code::UNSUPPORTED_FIELD.error(message));
    }
    let mut mtu = request.mtu;
    if let Some(mtu) = mtu.take_if(|mtu| *mtu > uplink.mtu) {
        let message = format!(
            "mtu is {mtu}, above the {} of the PF {name}: lower it, or run `ip link set {name} mtu {mtu}` on the node",
            uplink.mtu,
            name = uplink.name
        );
        if !request.is_mtu_optional {
            return Err(Code::INVALID_CONFIG.error(message));
        }
        log::warn!("ignored: {message}");
    }
    let mut changes = Vec::from_iter(request.mac.map(Change::Mac));
    if let Some(link) = &observed.original.link {
        let is_taken = |name: &&String| *name == ifname.as_str() || observed.names_in_pod.contains(name);
        let clashing = link.alternative_names.iter().flatten().filter(is_taken);
        changes.extend(mtu.map(Change::Mtu));
        changes.extend(clashing.cloned().map(Change::DropAlternativeName));
        changes.push(Change::MoveLink(ifname.clone()));
    }
    Ok(changes)
}
