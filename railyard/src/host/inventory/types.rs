//! The PFs and functions of a node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use addresses::node::Switches;
use addresses::plan::ObservedPf;
use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use netlink::{Guid, Link};
use topology::{DeviceId, PciAddress, PciId, Vdpa};
use vf::Outage;

use crate::host::health::UnhealthyReason;
use crate::host::placement::Placement;
use crate::report::finding::listed;

/// A physical function.
#[derive(Debug)]
pub struct Pf {
    pub address: PciAddress,
    /// None unless the link is on the host.
    pub link: Option<Link>,
    /// Whether the host sees an RDMA device of the PF.
    pub has_rdma: bool,
    /// 0 without SR-IOV.
    pub max_vfs: u32,
    /// The last known names and addresses: a link can lose those with its carrier.
    pub last_known: ObservedPf,
    /// The addresses that the PF has now.
    pub addresses: Vec<IpNetwork>,
    pub is_infiniband: bool,
    /// None if the PF works, or if the host cannot tell.
    pub outage: Option<Outage>,
    pub numa_node: Option<u32>,
    pub placement: Option<Placement>,
}

impl Pf {
    pub fn tor(&self) -> Option<&String> {
        self.placement.as_ref()?.tor.as_ref()
    }

    pub fn rail(&self) -> Option<&String> {
        self.placement.as_ref()?.rail.as_ref()
    }

    /// Why a pod should be given none of the PF's functions.
    pub(super) fn unhealthy_reasons(&self) -> Vec<UnhealthyReason> {
        let mut reasons = Vec::from_iter(self.outage.clone().map(UnhealthyReason::PfOutage));
        let Some(placement) = &self.placement else {
            return reasons;
        };
        if placement.is_lost_among(&self.addresses) {
            reasons.push(UnhealthyReason::NoAddress {
                pf: self.name(),
                lost: listed(&placement.required_addresses),
            });
        }
        reasons
    }

    pub fn name(&self) -> String {
        self.last_known
            .names
            .first()
            .cloned()
            .unwrap_or_else(|| self.address.to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Vf,
    Scalable,
    /// A PF without functions.
    WholeNic,
    /// A VF whose PF is outside this virtual machine.
    GuestVf,
    Accelerator,
}

/// Something that one pod can be given.
#[derive(Clone, Debug)]
pub struct Function {
    pub id: DeviceId,
    pub kind: Kind,
    /// The parent PF. A whole NIC or an accelerator is its own parent.
    pub pf: Arc<Pf>,
    /// The number of a VF or scalable function on its PF.
    pub number: Option<u32>,
    pub vendor: Option<PciId>,
    pub device: Option<PciId>,
    /// The last known driver.
    pub driver: Option<String>,
    pub acpi_index: Option<String>,
    /// The last known partition key.
    pub p_key: Option<PciId>,
    pub vdpa: Option<Vdpa>,
    /// None unless the link is on the host.
    pub link: Option<Link>,
    /// Whether the function has an RDMA device, on the host or in a pod.
    pub has_rdma: bool,
    /// None unless the host sees the RDMA device.
    pub rdma_name: Option<String>,
    /// The last known node GUID.
    pub guid: Option<Guid>,
    pub gpu: Option<usize>,
    /// The gravest first.
    pub unhealthy_reasons: Vec<UnhealthyReason>,
    /// Whether the link or the RDMA device is in a pod, so that the host cannot read every field.
    pub is_hidden: bool,
    pub(super) first_seen: Instant,
    pub(super) seen: Instant,
}

/// A PF with its VFs, in the order of their numbers.
pub struct Nic<'a> {
    pub pf: &'a Pf,
    pub vfs: Vec<&'a Function>,
}

/// Every PF and function, on the host or in a pod.
#[derive(Debug, Default)]
pub struct Inventory {
    pub pfs: BTreeMap<PciAddress, Arc<Pf>>,
    pub functions: BTreeMap<DeviceId, Function>,
}

/// The names of the switches that are on each PF now.
pub type HeardSwitches = BTreeMap<PciAddress, Vec<String>>;

impl Inventory {
    /// The switches that an ADD would find on each PF.
    pub fn heard(&self, switches: &Switches) -> Result<HeardSwitches> {
        let now = sandbox::uptime()?;
        let on_pf = |pf: &Pf| match &pf.link {
            Some(link) => switches.on_link(link, &[], now),
            None => switches.on_name(&pf.name(), now),
        };
        Ok(self
            .pfs
            .iter()
            .map(|(&address, pf)| (address, on_pf(pf)))
            .collect())
    }

    /// The NIC of the PF at `address`.
    pub fn nic(&self, address: PciAddress) -> Result<Nic<'_>> {
        let pf = self
            .pfs
            .get(&address)
            .with_context(|| format!("the PF {address} has vanished"))?;
        let is_own_vf =
            |function: &&Function| function.kind == Kind::Vf && function.pf.address == address;
        let mut vfs: Vec<&Function> = self.functions.values().filter(is_own_vf).collect();
        vfs.sort_by_key(|vf| vf.number);
        Ok(Nic { pf, vfs })
    }

    /// The NICs that `--pf` names, by link name or PCI address; without names, every NIC.
    pub fn select(&self, names: &[String]) -> Result<Vec<Nic<'_>>> {
        if names.is_empty() {
            return self.pfs.keys().map(|&address| self.nic(address)).collect();
        }
        let find = |name: &String| {
            let is_named = |pf: &&Arc<Pf>| {
                name.parse().ok() == Some(pf.address)
                    || pf.link.iter().flat_map(Link::names).any(|own| own == name)
            };
            let pf = self.pfs.values().find(is_named).with_context(|| {
                let known = listed(self.pfs.values().map(|pf| pf.name()));
                format!("--pf is {name:?}, which is no PF here: use {known}")
            })?;
            self.nic(pf.address)
        };
        names.iter().map(find).collect()
    }
}
