//! PFs and VFs, from sysfs.
//!
//! sysfs shows the links and RDMA devices of the namespace that mounted it: the host's, for a plugin.

mod device;
mod sysfs;

pub use device::PciAddress;
pub use sysfs::{Sysfs, VirtualFunction};
