//! Looking into a pod from the node.

use anyhow::Result;
use netlink::{Namespace, Rdma, RdmaMode};
use topology::Sysfs;
use vf::{HostDevices, NetnsHandle};

use super::rails::Rail;

/// A pod's network namespace, seen from the node.
pub struct PodNamespace {
    pub side: NetnsHandle,
    pub sysfs: Sysfs,
    /// The view that has its RDMA devices in full: in shared mode, the host's.
    pub rdma_sysfs: Sysfs,
    pub rails: Vec<Rail>,
}

impl PodNamespace {
    pub fn enter(node: &HostDevices, namespace: Namespace) -> Result<Self> {
        let side = NetnsHandle::enter(&namespace)?;
        let sysfs = side.sysfs()?;
        let is_shared = side.rdma.as_ref().map(Rdma::mode).transpose()? == Some(RdmaMode::Shared);
        let rdma_sysfs = if is_shared {
            node.sysfs.clone()
        } else {
            sysfs.clone()
        };
        Ok(Self {
            rails: Rail::all(&side, &rdma_sysfs)?,
            side,
            sysfs,
            rdma_sysfs,
        })
    }
}
