//! A pod's links and RDMA devices, as the node sees them.

use anyhow::Result;
use netlink::{Link, Namespace, Rdma, RdmaMode};
use topology::Sysfs;
use vf::{HostDevices, NetnsHandle};

use super::rails::RdmaLink;

/// A pod's network namespace, seen from the node.
pub struct PodNamespace {
    pub netns: NetnsHandle,
    pub sysfs: Sysfs,
    /// The sysfs that shows the pod's RDMA devices in full. In shared mode that is the host's.
    pub rdma_sysfs: Sysfs,
    pub rails: Vec<RdmaLink>,
}

impl PodNamespace {
    pub fn rail_on(&self, link: &Link) -> Option<&RdmaLink> {
        self.rails.iter().find(|rail| rail.link.index == link.index)
    }

    pub fn enter(node: &HostDevices, namespace: Namespace) -> Result<Self> {
        let netns = NetnsHandle::enter(&namespace)?;
        let sysfs = netns.sysfs()?;
        let is_shared = netns.rdma.as_ref().map(Rdma::mode).transpose()? == Some(RdmaMode::Shared);
        let rdma_sysfs = if is_shared { &node.sysfs } else { &sysfs };
        Ok(Self {
            rails: RdmaLink::all(&netns, rdma_sysfs)?,
            rdma_sysfs: rdma_sysfs.clone(),
            netns,
            sysfs,
        })
    }
}
