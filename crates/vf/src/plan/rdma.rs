//! Planning what becomes of the RDMA device.

use anyhow::{Error, Result};
use model::ErrorKind;
use netlink::RdmaMode;
use topology::DeviceId;

use super::{
    DeviceChange, Isolation, Observed, RdmaName, RdmaOrigin, RdmaRequest, RdmaSetting, Role,
    VfRequest, guid,
};

/// The RDMA device's changes, by where they go among the others.
#[derive(Default)]
pub struct Stages {
    pub assign_guid: Vec<DeviceChange>,
    pub before_link: Vec<DeviceChange>,
    pub after_link: Vec<DeviceChange>,
}

pub fn plan(request: &VfRequest, observed: &Observed) -> Result<Stages> {
    let wanted = &request.rdma;
    let mut stages = Stages::default();
    let is_unasked = *wanted == RdmaRequest::default()
        && request.role == Role::Function
        && !request.compat_mode.is_upstream();
    if wanted.isolation == Isolation::Off || (is_unasked && observed.original.is_userspace()) {
        return Ok(stages);
    }
    let found = observed.original.rdma.as_ref();
    if let Some(rdma) = found {
        stages.assign_guid = guid::assignment(request, observed, rdma)?;
    }
    if wanted.isolation == Isolation::Stays {
        return Ok(stages);
    }
    if found.is_none()
        && (!wanted.is_soft || observed.original.is_userspace() || observed.rdma_mode.is_none())
    {
        return Err(no_device(observed));
    }
    let name = wanted
        .name
        .as_ref()
        .map(|name| name.for_function(&observed.device, observed.index));
    let (class, defaults) = settings(wanted, observed)?;
    let is_moved = moves(wanted.isolation, observed.rdma_mode)?;
    if let Some(link) = &observed.link
        && link.is_infiniband
        && request.role == Role::RdmaOnly
        && is_moved
    {
        return Err(ErrorKind::InvalidConfig.error(format_args!(
            "type is \"rdma\", and moving the RDMA device of {} would destroy the IPoIB link {} with its addresses: \
             remove rdma from the chain, and set \"rdmaIsolation\": true in the plugin before it",
            observed.device, link.name
        )));
    }
    let stage = match found {
        Some(rdma) if rdma.origin != RdmaOrigin::SoftRoce || request.role == Role::RdmaOnly => {
            let new_name = name.filter(|name| *name != rdma.name);
            stages
                .before_link
                .extend(new_name.map(DeviceChange::RenameRdma));
            &mut stages.before_link
        }
        _ => {
            if found.is_some() {
                stages.before_link.push(DeviceChange::RemoveSoftRdma);
            }
            let name = name.or(found.map(|rdma| rdma.name.clone()));
            let name = name.unwrap_or_else(|| soft_name(&observed.device));
            stages.after_link.push(DeviceChange::AddSoftRdma(name));
            &mut stages.after_link
        }
    };
    // A move resets rdma_cm's defaults, and takes the traffic class's file out of the host's sysfs.
    stage.extend(class.into_iter().map(DeviceChange::RdmaSetting));
    if is_moved {
        stage.push(DeviceChange::MoveRdma);
    }
    stage.extend(defaults.into_iter().map(DeviceChange::RdmaSetting));
    Ok(stages)
}

/// The end of the function's ID, which is what tells functions apart.
fn soft_name(device: &DeviceId) -> String {
    const PREFIX: &str = "rxe_";
    let id = device
        .to_string()
        .replace(|letter: char| !letter.is_ascii_alphanumeric(), "");
    let start = id
        .len()
        .saturating_sub(RdmaName::MAX_FOR_UCX - PREFIX.len());
    format!("{PREFIX}{}", &id[start..])
}

fn no_device(observed: &Observed) -> Error {
    const LOAD_DRIVER: &str = "load the NIC's RDMA driver, such as mlx5_ib, or use \"rdma\": {\"soft\": true} for development";
    let remedy = match observed.original.driver.as_deref() {
        Some(driver) if observed.original.is_userspace() => &format!("take it off {driver}"),
        _ if observed.rdma_mode.is_none() => "load ib_core and the NIC's RDMA driver",
        Some("iavf") => "Linux's iavf gives a VF none, so install Intel's own driver",
        _ => LOAD_DRIVER,
    };
    ErrorKind::InvalidConfig.error(format_args!(
        "deviceID is \"{}\", which has no RDMA device on the host: {remedy}, or set \"rdma\": {{\"isolation\": \"off\"}}",
        observed.device
    ))
}

fn moves(isolation: Isolation, mode: Option<RdmaMode>) -> Result<bool> {
    let is_exclusive = mode == Some(RdmaMode::Exclusive);
    if isolation == Isolation::Required && !is_exclusive {
        return Err(ErrorKind::InvalidConfig.error(
            "rdma.isolation is \"required\", and the node's RDMA namespace mode is shared: put `options ib_core \
             netns_mode=0` in /etc/modprobe.d and reboot, or run `rdma system set netns exclusive` while the node has \
             no pods, or use \"rdma\": {\"isolation\": \"auto\"}",
        ));
    }
    Ok(is_exclusive)
}

/// The traffic class, and rdma_cm's defaults.
fn settings(
    wanted: &RdmaRequest,
    observed: &Observed,
) -> Result<(Vec<RdmaSetting>, Vec<RdmaSetting>)> {
    let is_class = |setting: &RdmaSetting| !setting.is_kept_by_rdma_cm();
    let (mut class, defaults): (Vec<_>, _) = wanted.settings.iter().copied().partition(is_class);
    let has_classes = observed
        .original
        .rdma
        .as_ref()
        .is_some_and(|rdma| rdma.settings.iter().any(is_class));
    if !has_classes
        && let Some(class) = class.pop()
        && !wanted.is_traffic_class_optional
    {
        return Err(ErrorKind::UnsupportedField.error(format_args!(
            "the config sets {class}, and the RDMA driver of {} has no tc/1/traffic_class: use rdma.tos, or install \
             the vendor's driver",
            observed.device
        )));
    }
    Ok((class, defaults))
}
