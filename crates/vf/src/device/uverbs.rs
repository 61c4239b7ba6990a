//! Keeping a device's `uverbsN`. A move or a rebind frees the number and takes the lowest free one, under a node-wide
//! lock.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use model::ErrorKind;
use netlink::RdmaDevice;
use sandbox::Lock;

use super::rdma::rebind;
use super::{HostDevices, NetnsHandle};
use crate::{AllocatedFiles, DevicePlan, lock, wait};

/// ib-sriov-cni's lock, which guards the same numbers.
const NODE_LOCK: &str = "/var/run/cni/ib-sriov/cni.lock";

/// The kernel leaves a gap for a moment while it returns a dead namespace's device.
const GAP_TIMEOUT: Duration = Duration::from_secs(2);
const REMEDY: &str = "Railyard's device plugin gives the number back if idle VFs allow, and the kubelet tries again; \
                      otherwise delete the pod";

/// Waits for the lock under which `uverbsN` are freed and taken.
pub async fn lock_uverbs_numbers() -> Result<Lock> {
    lock::acquire(Path::new(NODE_LOCK), lock::TIMEOUT).await
}

/// Makes a plan require a `uverbsN` that the container was given, or fails if the device cannot get one.
pub fn require_allocated_uverbs(
    node: &HostDevices,
    allocated: &AllocatedFiles,
    plan: &mut DevicePlan,
) -> Result<()> {
    let given: Vec<String> = allocated
        .uverbs()
        .iter()
        .map(|number| format!("uverbs{number}"))
        .collect();
    let takes_lowest_free = plan.moves_rdma() || plan.rebinds();
    let Some(own) = plan
        .original
        .rdma
        .as_mut()
        .and_then(|rdma| rdma.uverbs.as_mut())
    else {
        return Ok(());
    };
    if given.is_empty() || given.contains(own) {
        return Ok(());
    }
    match node.sysfs.uverbs_gap_below(own)? {
        Some(free) if takes_lowest_free && given.contains(&free) => *own = free,
        _ => {
            let given = given.join(", ");
            let device = &plan.device;
            let message =
                format!("the container was given {given}, and {device} is now {own}. {REMEDY}");
            return Err(ErrorKind::TryLater.error(message));
        }
    }
    Ok(())
}

/// Takes the node's lock, and refuses if the device would come back as another `uverbsN`.
pub async fn lock_keeping_uverbs(node: &HostDevices, plan: &DevicePlan) -> Result<Lock> {
    let lock = lock_uverbs_numbers().await?;
    let Some(expected) = plan.uverbs() else {
        return Ok(lock);
    };
    let mut gap = None;
    wait::until(GAP_TIMEOUT, || {
        gap = node.sysfs.uverbs_gap_below(expected)?;
        Ok(gap.is_none().then_some(()))
    })
    .await?;
    gap.map_or(Ok(lock), |gap| {
        Err(ErrorKind::TryLater.error(format_args!(
            "it would turn /dev/infiniband/{expected}, which the container is given, into the free {gap}: rebind \
             the idle VF with the highest uverbs number to close the gap, as Railyard's device plugin does by \
             itself; or, for pods that mount all of /dev/infiniband, set \"rdma\": {{\"checkUverbs\": false}}"
        )))
    })
}

/// Fails if the RDMA device, which `netns` sees, no longer has the file that the container is given.
pub fn check_uverbs(plan: &DevicePlan, netns: &NetnsHandle, device: &RdmaDevice) -> Result<()> {
    let Some(expected) = plan.uverbs() else {
        return Ok(());
    };
    match netns.rdma_core()?.uverbs_name(device.index)? {
        Some(now) if now == expected => Ok(()),
        now => Err(ErrorKind::TryLater.error(format_args!(
            "/dev/infiniband/{expected}, which the container is given, has become {}. {REMEDY}",
            now.as_deref().unwrap_or("nothing")
        ))),
    }
}

/// Unbinds all of these devices and binds them in this order, in which they take the lowest free numbers.
pub async fn rebind_in_order(node: &HostDevices, plans: &[&DevicePlan]) -> Result<()> {
    let lock = lock_uverbs_numbers().await?;
    for plan in plans {
        node.sysfs.unbind(&plan.device)?;
    }
    for plan in plans {
        rebind(node, plan, &lock).await?;
    }
    Ok(())
}
