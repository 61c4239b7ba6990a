//! The `rdma` object, and the keys by which rdma-cni and ib-sriov-cni say the same things.

use anyhow::Result;
use model::{Config, ErrorKind, UnknownKeys};
use schemars::JsonSchema;
use serde::Deserialize;
use vf::{Isolation, RdmaName, RdmaRequest, RdmaSetting, RoceMode};

use super::{DeviceCompatMode, PodArgs};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RdmaObject {
    isolation: Option<Isolation>,
    soft: bool,
    name: Option<RdmaName>,
    roce_mode: Option<RoceMode>,
    tos: Option<u8>,
    traffic_class: Option<u8>,
    check_uverbs: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RdmaCniKeys {
    #[serde(rename = "rdmaQoS")]
    qos: Option<Qos>,
    args: PodArgs<PodRdmaKeys>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct PodRdmaKeys {
    #[serde(rename = "rdmaDeviceName")]
    name: Option<RdmaName>,
    #[serde(rename = "rdmaQoS")]
    qos: Option<Qos>,
}

/// Upstream writes what is left out as 0, which is every device's default, so 0 asks for nothing.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Qos {
    tos: u8,
    tc: u8,
}

pub fn parse(compat_mode: DeviceCompatMode, config: &Config) -> Result<RdmaRequest> {
    let object: Option<RdmaObject> = config.section("rdma", UnknownKeys::Refuse)?;
    let isolation = isolation(compat_mode, config, object.as_ref())?;
    let object = object.unwrap_or_default();
    let is_used = isolation.needs_device();
    let upstream = if is_used && compat_mode.reads_keys_of(DeviceCompatMode::Rdma) {
        config.decode()?
    } else {
        RdmaCniKeys::default()
    };
    // The network's owner decides a pod's share of the fabric, so the pod's own values come last.
    let Qos { tos, tc } = upstream.qos.or(upstream.args.cni.qos).unwrap_or_default();
    let settings = [
        object.roce_mode.map(RdmaSetting::RoceMode),
        object
            .tos
            .or((tos != 0).then_some(tos))
            .map(RdmaSetting::Tos),
        object
            .traffic_class
            .or((tc != 0).then_some(tc))
            .map(|class| RdmaSetting::TrafficClass(Some(class))),
    ];
    let request = RdmaRequest {
        isolation,
        is_soft: object.soft,
        name: upstream.args.cni.name.or(object.name),
        settings: settings.into_iter().flatten().collect(),
        is_traffic_class_optional: object.traffic_class.is_none() && tc != 0,
        may_renumber: object.check_uverbs == Some(false),
    };
    if !is_used && (request.is_soft || request.name.is_some() || !request.settings.is_empty()) {
        return Err(ErrorKind::InvalidConfig.error(
            "rdma.isolation is \"off\", which leaves RDMA alone: use \"auto\", or remove the other keys of rdma",
        ));
    }
    Ok(request)
}

fn isolation(
    compat_mode: DeviceCompatMode,
    config: &Config,
    object: Option<&RdmaObject>,
) -> Result<Isolation> {
    let mut flag = None;
    if compat_mode.reads_keys_of(DeviceCompatMode::IbSriov) {
        flag = config.section("rdmaIsolation", UnknownKeys::Ignore)?;
    }
    if let Some(given) = object.and_then(|object| object.isolation) {
        return Ok(given);
    }
    Ok(match (flag, compat_mode) {
        (Some(true), _) | (_, DeviceCompatMode::Rdma) => Isolation::Required,
        _ if object.is_some() => Isolation::Auto,
        (None, DeviceCompatMode::Railyard) => Isolation::Auto,
        _ => Isolation::Stays,
    })
}
