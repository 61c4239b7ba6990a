//! PFs, VFs, scalable functions and their RDMA devices, from sysfs.
//!
//! sysfs shows the links and RDMA devices of the namespace that mounted it: the host's, for a plugin.

mod counters;
mod device;
mod driver;
mod mount;
mod pf;
mod rdma;
mod sysfs;
#[cfg(test)]
mod tests;

pub use counters::Counters;
pub use device::{AuxiliaryName, DeviceId, PciAddress};
pub use rdma::Gid;
pub use sysfs::{Function, Sysfs};
