//! The host's RDMA devices, which many pods can use at once in shared mode.

use anyhow::Result;
use netlink::{Link, RdmaDevice, RdmaMode, RdmaPort};
use topology::{DeviceId, PciId, Sysfs};
use vf::HostDevices;

use super::rails::function_of;

/// An RDMA device. A Soft-RoCE device has the PCI details of its link.
#[derive(Debug)]
pub struct Hca {
    pub name: String,
    /// The function that the device or its link belongs to.
    pub function: Option<DeviceId>,
    pub vendor: Option<PciId>,
    pub device: Option<PciId>,
    pub driver: Option<String>,
    /// Every link by which a config may name the device.
    pub links: Vec<Link>,
    pub is_infiniband: bool,
    pub is_active: bool,
}

impl Hca {
    fn from_device(sysfs: &Sysfs, ports: &[RdmaPort], device: RdmaDevice, all: &[Link]) -> Self {
        let parent = sysfs.function_of_rdma(&device.name);
        let names = parent
            .as_ref()
            .and_then(|parent| sysfs.link_names(parent).ok())
            .unwrap_or_default();
        let is_own = |link: &&Link| {
            names.contains(&link.name) || ports.iter().any(|port| port.link == Some(link.index))
        };
        let own: Vec<&Link> = all.iter().filter(is_own).collect();
        let is_own_bond = |link: &&Link| {
            let is_above =
                |own: &&Link| own.index == link.index || own.controller == Some(link.index);
            link.kind.as_deref() == Some("bond") && own.iter().any(is_above)
        };
        let bonds: Vec<&Link> = all.iter().filter(is_own_bond).collect();
        // Where the NIC bonds its ports, one RDMA device serves them all, and the others' functions have none.
        let is_served_port = |link: &&Link| {
            bonds.iter().any(|bond| link.controller == Some(bond.index))
                && function_of(link).is_none_or(|function| !sysfs.has_rdma(&function))
        };
        let served = all.iter().filter(is_served_port);
        let links: Vec<Link> = own
            .iter()
            .chain(&bonds)
            .copied()
            .chain(served)
            .cloned()
            .collect();
        let function = parent.or_else(|| links.iter().find_map(function_of));
        let pci_id = |file: &str| sysfs.attribute(function.as_ref()?, file)?.try_into().ok();
        Self {
            name: device.name,
            vendor: pci_id("vendor"),
            device: pci_id("device"),
            driver: function
                .as_ref()
                .and_then(|function| sysfs.driver(function).ok()?),
            function,
            links,
            is_infiniband: device.protocol.as_deref() == Some("ib"),
            is_active: ports.iter().any(|port| port.is_active),
        }
    }
}

#[derive(Debug, Default)]
pub struct Hcas {
    pub all: Vec<Hca>,
    /// None if the kernel has no RDMA core.
    pub mode: Option<RdmaMode>,
}

impl Hcas {
    pub fn observe(node: &HostDevices) -> Result<Self> {
        let Some(rdma) = &node.host.rdma else {
            return Ok(Self::default());
        };
        let links = node.host.netlink.links()?;
        let mut all = Vec::new();
        for device in rdma.devices()? {
            // A device may vanish while it is read.
            if let Ok(ports) = rdma.ports(device.index) {
                all.push(Hca::from_device(&node.sysfs, &ports, device, &links));
            }
        }
        Ok(Self {
            all,
            mode: Some(rdma.mode()?),
        })
    }
}
