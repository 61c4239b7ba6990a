//! Telling a pod's programs the ToS of its RDMA devices. rdma_cm's own value is in configfs, which no pod can read.
//!
//! The ToS is published as an alternative name of the pod's loopback link, such as `tos-106-mlx5_2`. Anyone in the pod
//! can read the name, and unlike a mark on the VF the name cannot outlive the pod.

use anyhow::{Context, Result};
use netlink::LinkChange;

use super::{LOOPBACK, NetnsHandle};
use crate::{DeviceChange, DevicePlan, RdmaSetting};

/// The loopback link's names that describe an RDMA device, each with its ToS.
fn published_names(pod: &NetnsHandle, device: &str) -> Result<Vec<(String, u8)>> {
    let names = pod
        .netlink
        .link_at(LOOPBACK)?
        .map(|link| link.alternative_names)
        .unwrap_or_default();
    let tos_in = |name: &str| {
        name.strip_prefix("tos-")?
            .strip_suffix(device)?
            .strip_suffix('-')?
            .parse()
            .ok()
    };
    Ok(names
        .into_iter()
        .filter_map(|name| tos_in(&name).map(|tos| (name, tos)))
        .collect())
}

/// The ToS that ADD has given an RDMA device of this namespace, if any.
pub fn published_tos(pod: &NetnsHandle, device: &str) -> Result<Option<u8>> {
    Ok(published_names(pod, device)?.pop().map(|(_, tos)| tos))
}

pub fn publish(pod: &NetnsHandle, device: &str, tos: u8) -> Result<()> {
    remove(pod, device)?;
    pod.netlink.change_link(
        LOOPBACK,
        LinkChange::AddAlternativeName(&format!("tos-{tos}-{device}")),
    )
}

pub fn withdraw(plan: &DevicePlan, pod: &NetnsHandle) -> Result<()> {
    if plan.has_change(|change| matches!(change, DeviceChange::RdmaSetting(RdmaSetting::Tos(_))))
        && let Some(device) = plan.rdma_name()
    {
        remove(pod, device).context("cannot remove the ToS that was published in the pod")?;
    }
    Ok(())
}

fn remove(pod: &NetnsHandle, device: &str) -> Result<()> {
    for (name, _) in published_names(pod, device)? {
        pod.netlink
            .change_link(LOOPBACK, LinkChange::RemoveAlternativeName(&name))?;
    }
    Ok(())
}
