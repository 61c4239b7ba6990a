//! Plans, applies and undoes the changes that give a VF to a pod.
//!
//! A [`VfRequest`] and what was [`Observed`] of a device give a [`DevicePlan`], which is data. [`apply`] makes a plan's
//! changes, [`verify`] compares them with the kernel, and [`undo`] reverts them. A [`Journal`] keeps each plan with its
//! owner, from before the first change until the device and its addresses are back. The `attach` crate runs these steps
//! in order; [`idle`] changes VFs that no pod has.

mod allocation;
mod device;
pub mod idle;
mod journal;
mod lock;
mod plan;
mod wait;

pub use allocation::{AllocatedFiles, AllocationCheckpoint, record_renumbering, uverbs_numbers};
pub use device::{
    DeviceLocation, HostDevices, NetnsHandle, Outage, RDMA_NAME_REMEDY, apply, check_uverbs,
    checked_vf_index, current_settings, device_of, is_link_of, lock_uverbs_numbers, observe,
    outage_of_pf, plan_for_orphan, published_tos, recall, require_allocated_uverbs, restore,
    spoof_check_mismatch, undo, verify, verify_changes, why_no_carrier,
};
pub use idle::UverbsNumber;
pub use journal::{IpamCall, Journal, JournalKey, JournalStore, PendingRelease};
pub use lock::{DeviceLock, lock_named};
pub use plan::{
    DeviceChange, DeviceCompatMode, DevicePlan, GuidRepair, InfinibandGuids, Isolation, Observed,
    Original, OriginalLink, PfLink, RdmaName, RdmaOrigin, RdmaRequest, RdmaSetting, RdmaState,
    RoceMode, Role, VfRequest, admin_mac_in, is_userspace_driver,
};
