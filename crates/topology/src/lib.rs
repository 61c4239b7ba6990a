//! PFs, VFs, scalable functions, their RDMA devices and the GPUs beside them, from sysfs.
//!
//! sysfs shows the links and RDMA devices of the namespace that mounted it: the host's, for a plugin.

mod acs;
mod affinity;
mod counters;
mod device;
mod driver;
mod files;
mod guest;
mod mount;
mod partition;
mod pci;
mod pci_id;
mod pf;
mod rdma;
mod sysfs;
#[cfg(test)]
mod tests;

pub use affinity::Affinity;
pub use counters::Counters;
pub use device::{AuxiliaryName, ChildId, DeviceId, PciAddress};
pub use files::Vdpa;
pub use mount::PrivateMount;
pub use partition::Partition;
pub use pci::PciDevices;
pub use pci_id::PciId;
pub use rdma::Gid;
pub use sysfs::{Sysfs, SysfsFunction};
