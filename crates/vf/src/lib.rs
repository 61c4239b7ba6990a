//! A VF's journal: what to change, and how to undo it.
//!
//! A [`Request`] and what was [`Observed`] of a device give a [`Plan`], which is data. A [`HostDevices`] applies a plan,
//! compares it with the kernel, and undoes it. A [`JournalStore`] keeps each plan in a [`Journal`] with its owner, from
//! before the first change until the device and its addresses are back.

mod device;
mod journal;
mod plan;
mod promise;
pub mod upstream;
pub mod wait;

pub use device::{
    DeviceLocation, HostDevices, NetnsHandle, Outage, lock_node, published_tos,
    spoof_check_mismatch,
};
pub use journal::{
    DeviceLock, Entry, IdentityLocks, IpamCall, Journal, JournalStore, PendingRelease, UverbsNumber,
};
pub use plan::{
    Change, GuidRepair, InfinibandGuids, Isolation, LinkState, Observed, Original, Plan, RdmaName,
    RdmaOrigin, RdmaRequest, RdmaSetting, RdmaState, Request, RoceMode, Role, Uplink,
    is_userspace_driver,
};
pub use promise::{AllocatedFiles, AllocationCheckpoint, uverbs_numbers};
