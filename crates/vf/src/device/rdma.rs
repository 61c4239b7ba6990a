//! Moving, rebinding and making RDMA devices.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use log::warn;
use netlink::{Errno, Guid, LinkChange, Mac, RdmaDevice, VfSetting, errno_of};
use sandbox::Lock;

use super::link::restore_link;
use super::pf::VfHandle;
use super::uverbs::{check_uverbs, lock_keeping_uverbs};
use super::{HostDevices, LOOPBACK, NetnsHandle, lock_uverbs_numbers};
use crate::{DevicePlan, RdmaOrigin, wait};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// What the kernel calls a device that it returns from a dead namespace, if its name is taken on the host.
const KERNEL_FALLBACK_NAME: &str = "ibdev";

/// The name for a device whose original name is taken. The index makes the name unique.
fn fallback_name(name: &str, device: &RdmaDevice) -> String {
    format!("{name}_{}", device.index)
}

/// The plan's RDMA device among those of `netns`, for a device that sysfs does not tie to a function.
fn find_by_guid(plan: &DevicePlan, netns: &NetnsHandle) -> Result<Option<RdmaDevice>> {
    let Some(original) = &plan.original.rdma else {
        return Ok(None);
    };
    // A pod's author chooses the new name, which may be another device's.
    let matches = |device: &RdmaDevice| {
        let names = [
            &original.name,
            plan.rdma_name().unwrap_or_default(),
            &fallback_name(&original.name, device),
        ];
        let has_a_name =
            names.contains(&device.name.as_str()) || device.name.starts_with(KERNEL_FALLBACK_NAME);
        has_a_name && Guid(device.node_guid) == original.guid
    };
    Ok(netns.rdma_core()?.devices()?.into_iter().find(matches))
}

/// The plan's RDMA device, under whatever name, if the host sees it.
pub fn host_rdma(node: &HostDevices, plan: &DevicePlan) -> Result<Option<RdmaDevice>> {
    let names = match &plan.original.rdma {
        _ if plan.adds_soft_rdma() => Vec::from_iter(plan.rdma_name().map(str::to_owned)),
        Some(rdma) if rdma.origin != RdmaOrigin::Function => {
            return find_by_guid(plan, &node.host);
        }
        _ => node.sysfs.rdma_names(&plan.device)?,
    };
    names
        .iter()
        .find_map(|name| node.host.rdma_named(name).transpose())
        .transpose()
}

pub fn required_host_rdma(node: &HostDevices, plan: &DevicePlan) -> Result<RdmaDevice> {
    host_rdma(node, plan)?
        .with_context(|| format!("{} has no RDMA device on the host", plan.device))
}

pub async fn move_rdma(node: &HostDevices, plan: &DevicePlan, pod: &NetnsHandle) -> Result<()> {
    let device = required_host_rdma(node, plan)?;
    let _lock = lock_keeping_uverbs(node, plan).await?;
    node.host
        .rdma_core()?
        .move_to(device.index, &pod.namespace)?;
    check_uverbs(plan, pod, &device)
}

/// Moves the plan's RDMA device to the host if that device is in `pod`.
pub async fn move_rdma_to_host(
    node: &HostDevices,
    plan: &DevicePlan,
    pod: &NetnsHandle,
) -> Result<()> {
    let mut device = plan
        .rdma_name()
        .map_or(Ok(None), |name| pod.rdma_named(name))?;
    if device.is_none() {
        // A privileged pod can rename the device.
        device = pod
            .sysfs()?
            .rdma_names(&plan.device)?
            .first()
            .map_or(Ok(None), |name| pod.rdma_named(name))?;
    }
    if device.is_none() {
        device = find_by_guid(plan, pod)?;
    }
    let Some(device) = device else { return Ok(()) };
    let _lock = lock_uverbs_numbers().await?;
    let host = &node.host.namespace;
    let name = plan
        .original
        .rdma
        .as_ref()
        .map_or(&device.name, |rdma| &rdma.name);
    pod.change_rdma(|rdma| match rdma.move_to(device.index, host) {
        // Since Linux 7.3, a device that is bound meanwhile can take the name of a device that is in a pod.
        Err(error) if errno_of(&error) == Some(Errno::EEXIST) => {
            rdma.rename(device.index, &fallback_name(name, &device))?;
            rdma.move_to(device.index, host)
        }
        outcome => outcome,
    })?;
    if let Err(error) = check_uverbs(plan, &node.host, &device) {
        warn!("{} is back, but {error:#}", device.name);
    }
    Ok(())
}

/// Rebinds the driver for an ADD. The new link and RDMA device are made like the old ones, but for the MAC.
pub async fn rebind_for_pod(
    node: &HostDevices,
    plan: &DevicePlan,
    guid_mac: Option<Mac>,
) -> Result<()> {
    let lock = lock_keeping_uverbs(node, plan).await?;
    if let Some(mac) = guid_mac {
        VfHandle::for_plan(node, plan)?.set(VfSetting::Mac(mac))?;
    }
    rebind(node, plan, &lock).await?;
    if let Some(link) = &plan.original.link {
        restore_link(node, plan, link, guid_mac, guid_mac.or(link.mac)).await?;
    }
    if plan.original.rdma.is_some() {
        check_uverbs(plan, &node.host, &required_host_rdma(node, plan)?)?;
    }
    Ok(())
}

/// Binds the original driver afresh, and waits for the link and the RDMA device, which gets its name back.
pub async fn rebind(node: &HostDevices, plan: &DevicePlan, _node_lock: &Lock) -> Result<()> {
    let DevicePlan {
        device, original, ..
    } = plan;
    if node.sysfs.driver(device)?.is_some() {
        node.sysfs.unbind(device)?;
    }
    let driver = original.driver.as_deref();
    node.sysfs
        .bind(device, driver.context("the device had no driver")?)?;
    let link = wait::until(PROBE_TIMEOUT, || node.host_link(device)).await?;
    ensure!(
        link.is_some(),
        "its link did not come back: see the kernel's log"
    );
    let Some(rdma) = &original.rdma else {
        return Ok(());
    };
    let found = wait::until(PROBE_TIMEOUT, || host_rdma(node, plan)).await?;
    restore_rdma_name(
        node,
        &found.context("its RDMA device did not come back: see the kernel's log")?,
        &rdma.name,
    )
}

pub async fn assign_guid(node: &HostDevices, plan: &DevicePlan, mac: Mac) -> Result<()> {
    const REMEDY: &str = "give the VF a GUID of its own with the vendor's tools, and rebind it";
    rebind_for_pod(node, plan, Some(mac)).await?;
    let assigned = required_host_rdma(node, plan)?;
    ensure!(
        !Guid(assigned.node_guid).is_blank(),
        "the driver derives none from the admin MAC: {REMEDY}"
    );
    for other in node.host.rdma_core()?.devices()? {
        ensure!(
            other.node_guid != assigned.node_guid || other.index == assigned.index,
            "the admin MAC {mac} gave it the GUID of {}: {REMEDY}",
            other.name
        );
    }
    Ok(())
}

/// If another device has taken the name, a similar name is used: the pod's name must be free for the next pod.
pub fn restore_rdma_name(node: &HostDevices, device: &RdmaDevice, name: &str) -> Result<()> {
    if device.name == name {
        return Ok(());
    }
    let rename = |name: &str| node.host.rdma_core()?.rename(device.index, name);
    let outcome = match rename(name) {
        Err(error) if errno_of(&error) == Some(Errno::EEXIST) => {
            let fallback = fallback_name(name, device);
            warn!("another RDMA device has taken the name {name}: using {fallback}");
            rename(&fallback)
        }
        outcome => outcome,
    };
    outcome.with_context(|| format!("cannot give the RDMA device its name {name} back"))
}

pub async fn add_soft_rdma(name: &str, netns: &NetnsHandle, link_name: &str) -> Result<()> {
    // Traffic between two queue pairs of one device goes through the loopback link.
    netns.netlink.change_link(LOOPBACK, LinkChange::Up)?;
    let _lock = lock_uverbs_numbers().await?;
    netns.change_rdma(|rdma| rdma.add_soft_roce(name, link_name))
}

/// Removes a Soft-RoCE device if `netns` sees it.
pub async fn remove_soft_rdma(name: &str, netns: &NetnsHandle) -> Result<()> {
    let Some(device) = netns.rdma_named(name)? else {
        return Ok(());
    };
    let _lock = lock_uverbs_numbers().await?;
    let removed = netns.change_rdma(|rdma| rdma.delete(device.index));
    // The kernel removes the device too, once its link has left the namespace.
    if netns.rdma_named(name)?.is_none() {
        Ok(())
    } else {
        removed
    }
}
