//! The node's NICs and their VFs, as they are at one moment. `doctor` judges this, and `prepare` acts on it.

use anyhow::{Context, Result};
use netlink::{Guid, Link, RdmaDevice};
use topology::{Function, PciAddress};
use vf::{Node, Original};

use super::report::listed;

/// A physical function.
#[derive(Clone, Debug)]
pub struct Pf {
    pub address: PciAddress,
    pub link: Option<Link>,
    pub has_rdma: bool,
    /// 0 without SR-IOV.
    pub most_vfs: u32,
    pub vfs: Vec<Vf>,
}

#[derive(Clone, Debug)]
pub struct Vf {
    pub function: Function,
    pub driver: Option<String>,
    /// None unless it is on the host.
    pub link: Option<Link>,
    /// None unless the host sees it.
    pub rdma: Option<RdmaDevice>,
}

impl Pf {
    /// The PFs with these link names or PCI addresses; without names, every NIC.
    pub fn select(node: &Node, names: &[String]) -> Result<Vec<Self>> {
        let all = node.sysfs.physical_functions()?.into_iter().map(|address| Self::observe(node, address));
        let all: Vec<Self> = all.collect::<Result<_>>()?;
        let find = |name: &String| {
            let is_named = |pf: &&Self| {
                name.parse().ok() == Some(pf.address) || pf.link.iter().flat_map(Link::names).any(|own| own == name)
            };
            let remedy =
                || format!("--pf is {name:?}, which is no PF here: use {}", listed(all.iter().map(Self::name)));
            all.iter().find(is_named).cloned().with_context(remedy)
        };
        if names.is_empty() { Ok(all) } else { names.iter().map(find).collect() }
    }

    pub fn observe(node: &Node, address: PciAddress) -> Result<Self> {
        let vfs = node.sysfs.virtual_functions(address)?.into_iter().map(|function| Vf::observe(node, function));
        Ok(Self {
            address,
            link: node.pf_link(&address.into()).ok(),
            has_rdma: !node.sysfs.rdma_names(&address.into())?.is_empty(),
            most_vfs: node.sysfs.most_vfs(address),
            vfs: vfs.collect::<Result<_>>()?,
        })
    }

    pub fn name(&self) -> String {
        self.link.as_ref().map_or_else(|| self.address.to_string(), |link| link.name.clone())
    }
}

impl Vf {
    pub fn observe(node: &Node, function: Function) -> Result<Self> {
        let name = node.sysfs.rdma_names(&function.id)?.into_iter().next();
        Ok(Self {
            driver: node.sysfs.driver(&function.id)?,
            link: node.host_link(&function.id)?,
            rdma: name.map_or(Ok(None), |name| node.host.rdma_named(&name))?,
            function,
        })
    }

    /// Whether a program such as DPDK or a hypervisor drives it.
    pub fn is_userspace(&self) -> bool {
        Original { driver: self.driver.clone(), ..Original::default() }.is_userspace()
    }

    /// What is wrong with its node GUID, among the node's `others`.
    pub fn guid_flaw(&self, others: &[RdmaDevice]) -> Option<String> {
        let own = self.rdma.as_ref()?;
        let guid = Guid(own.node_guid);
        if guid.is_blank() {
            return Some(format!("the node GUID of {} is zero ({guid})", own.name));
        }
        let twin = others.iter().find(|other| other.node_guid == own.node_guid && other.name != own.name)?;
        Some(format!("{} has the node GUID of {} ({guid})", own.name, twin.name))
    }
}

/// The RDMA devices that the host sees, and those that journals say are in pods.
pub fn rdma_devices(node: &Node, ledger: &vf::Ledger) -> Result<Vec<RdmaDevice>> {
    let mut devices = node.host.rdma.as_ref().map_or(Ok(Vec::new()), netlink::Rdma::devices)?;
    for entry in ledger.entries()? {
        if let sandbox::record::Found::Whole(journal) = ledger.read(&entry)?
            && node.sysfs.rdma_names(&entry.device)?.is_empty()
            && journal.is_of_present_device(node)?
            && let Some(rdma) = journal.plan.original.rdma
        {
            devices.push(RdmaDevice { index: 0, name: rdma.name, node_guid: rdma.guid.0, protocol: None });
        }
    }
    Ok(devices)
}
