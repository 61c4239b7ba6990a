//! Planning what becomes of the RDMA device.

use anyhow::{Error, Result};
use model::ErrorKind;
use netlink::RdmaMode;
use topology::DeviceId;

use super::{
    Change, Isolation, Observed, RdmaName, RdmaOrigin, RdmaRequest, RdmaSetting, Role, VfRequest,
    guid,
};

/// The RDMA device's changes, by where they go among the others.
#[derive(Default)]
pub struct Stages {
    pub assign_guid: Vec<Change>,
    pub before_link: Vec<Change>,
    pub after_link: Vec<Change>,
}

pub fn plan(request: &VfRequest, observed: &Observed) -> Result<Stages> {
    let wanted = &request.rdma;
    let is_unasked = *wanted == RdmaRequest::default()
        && request.role == Role::Function
        && !request.compat_mode.is_upstream();
    if wanted.isolation == Isolation::Off || (is_unasked && observed.original.is_userspace()) {
        return Ok(Stages::default());
    }
    let found = observed.original.rdma.as_ref();
    let assign_guid = found.map_or(Ok(Vec::new()), |rdma| {
        guid::assignment(request, observed, rdma)
    })?;
    if wanted.isolation == Isolation::Stays {
        return Ok(Stages {
            assign_guid,
            ..Stages::default()
        });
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
    let moving =
        Vec::from_iter(moves(wanted.isolation, observed.rdma_mode)?.then_some(Change::MoveRdma));
    if let Some(link) = observed
        .link
        .as_ref()
        .filter(|link| link.is_infiniband && request.role == Role::RdmaOnly)
        && !moving.is_empty()
    {
        return Err(ErrorKind::InvalidConfig.error(format_args!(
            "type is \"rdma\", and moving the RDMA device of {} would destroy the IPoIB link {} with its addresses: \
             remove rdma from the chain, and set \"rdmaIsolation\": true in the plugin before it",
            observed.device, link.name
        )));
    }
    // A move resets rdma_cm's defaults, and takes the traffic class's file out of the host's sysfs.
    let rest = [class, moving, defaults].concat();
    Ok(match found {
        Some(rdma) if rdma.origin != RdmaOrigin::SoftRoce || request.role == Role::RdmaOnly => {
            let rename = name
                .filter(|name| *name != rdma.name)
                .map(Change::RenameRdma);
            Stages {
                assign_guid,
                before_link: rename.into_iter().chain(rest).collect(),
                after_link: Vec::new(),
            }
        }
        _ => {
            let name = name.or(found.map(|rdma| rdma.name.clone()));
            let name = name.unwrap_or_else(|| soft_name(&observed.device));
            let before_link = Vec::from_iter(found.map(|_| Change::RemoveSoftRdma));
            Stages {
                assign_guid,
                before_link,
                after_link: [Change::AddSoftRdma(name)]
                    .into_iter()
                    .chain(rest)
                    .collect(),
            }
        }
    })
}

/// The end of the function's ID, which is what tells functions apart.
fn soft_name(device: &DeviceId) -> String {
    const PREFIX: &str = "rxe_";
    let id = device
        .to_string()
        .replace(|letter: char| !letter.is_ascii_alphanumeric(), "");
    format!(
        "{PREFIX}{}",
        &id[id
            .len()
            .saturating_sub(RdmaName::MAX_FOR_UCX - PREFIX.len())..]
    )
}

fn no_device(observed: &Observed) -> Error {
    let remedy = match (&observed.original.driver, observed.rdma_mode) {
        (Some(driver), _) if observed.original.is_userspace() => format!("take it off {driver}"),
        (_, None) => "load ib_core and the NIC's RDMA driver".into(),
        (Some(driver), _) if driver == "iavf" => "Linux's iavf gives a VF none, so install Intel's own driver".into(),
        _ => "load the NIC's RDMA driver, such as mlx5_ib, or use \"rdma\": {\"soft\": true} for development".into(),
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
fn settings(wanted: &RdmaRequest, observed: &Observed) -> Result<(Vec<Change>, Vec<Change>)> {
    let is_class = |setting: &RdmaSetting| !setting.is_of_rdma_cm();
    let (mut class, defaults): (Vec<RdmaSetting>, Vec<_>) =
        wanted.settings.iter().copied().partition(is_class);
    let has_classes = observed
        .original
        .rdma
        .as_ref()
        .is_some_and(|rdma| rdma.settings.iter().any(is_class));
    if let Some(class) = class
        .pop_if(|_| !has_classes)
        .filter(|_| !wanted.is_traffic_class_optional)
    {
        return Err(ErrorKind::UnsupportedField.error(format_args!(
            "the config sets {class}, and the RDMA driver of {} has no tc/1/traffic_class: use rdma.tos, or install \
             the vendor's driver",
            observed.device
        )));
    }
    let changes =
        |settings: Vec<RdmaSetting>| settings.into_iter().map(Change::RdmaSetting).collect();
    Ok((changes(class), changes(defaults)))
}
