//! The kernel's side of a plan: observing, applying, comparing and undoing.

mod apply;
mod carrier;
mod link;
mod observe;
mod pf;
mod rdma;
mod roce;
mod stray;
mod tos;
mod undo;
mod uverbs;
mod verify;

use anyhow::{Context, Result};
use netlink::{Link, LinkChange, Namespace, Netlink, Rdma, RdmaDevice};
use topology::{DeviceId, Sysfs};

use crate::wait;
pub(crate) use apply::RDMA_NAME_REMEDY;
pub use carrier::Outage;
pub use tos::published_tos;
pub use undo::DeviceLocation;
pub use uverbs::lock_node;
pub use verify::spoof_check_mismatch;

const LOOPBACK: u32 = 1;
const NO_RDMA_CORE: &str = "the kernel has no RDMA core: load ib_core";

/// The host's devices.
#[derive(Debug)]
pub struct HostDevices {
    /// The host's sysfs.
    pub sysfs: Sysfs,
    /// The host's namespace.
    pub host: NetnsHandle,
}

/// A network namespace with its connections, which keep it alive.
#[derive(Debug)]
pub struct NetnsHandle {
    /// The namespace.
    pub namespace: Namespace,
    /// Its links, addresses and routes.
    pub netlink: Netlink,
    /// Its RDMA devices; none if the kernel has no RDMA core.
    pub rdma: Option<Rdma>,
}

impl HostDevices {
    /// The node of the calling thread's namespace.
    pub fn open() -> Result<Self> {
        let host = NetnsHandle {
            namespace: Namespace::current()?,
            netlink: Netlink::open()?,
            rdma: Rdma::open()?,
        };
        Ok(Self {
            sysfs: Sysfs::default(),
            host,
        })
    }
}

impl NetnsHandle {
    /// Connects to a pod's namespace.
    pub fn enter(namespace: Namespace) -> Result<Self> {
        let (netlink, rdma) = namespace.run(|| Ok((Netlink::open()?, Rdma::open()?)))?;
        Ok(Self {
            namespace,
            netlink,
            rdma,
        })
    }

    /// sysfs as this namespace sees it.
    pub fn sysfs(&self) -> Result<Sysfs> {
        self.namespace.run(Sysfs::for_current_namespace)
    }

    /// A device's link, under whatever name it has here. An IPoIB link's children have the same device.
    pub fn link_of(&self, device: &DeviceId) -> Result<Option<Link>> {
        Ok(self
            .netlink
            .links()?
            .into_iter()
            .find(|link| is_link_of(link, device)))
    }

    /// The RDMA device of this name, if it is in sight.
    pub fn rdma_named(&self, name: &str) -> Result<Option<RdmaDevice>> {
        self.rdma
            .as_ref()
            .map_or(Ok(None), |rdma| rdma.device_named(name))
    }

    fn change_link(&self, link: &Link, change: LinkChange<'_>) -> Result<()> {
        wait::through_reset(|| self.netlink.change_link(link.index, change))
    }

    fn rdma_core(&self) -> Result<&Rdma> {
        self.rdma.as_ref().context(NO_RDMA_CORE)
    }

    /// The kernel takes a change to an RDMA device only from a thread in that device's namespace.
    fn change_rdma(&self, change: impl FnOnce(Rdma) -> Result<()> + Send) -> Result<()> {
        self.namespace
            .run(|| change(Rdma::open()?.context(NO_RDMA_CORE)?))
    }
}

fn is_link_of(link: &Link, device: &DeviceId) -> bool {
    link.lower.is_none() && link.device.as_deref() == Some(&device.to_string())
}
