//! The node's NICs and their VFs, as they are at one moment. `doctor` judges this, and `prepare` acts on it.

use anyhow::{Context, Result};
use netlink::{Guid, Link, Rdma, RdmaDevice, VfSetting};
use sandbox::record::Found;
use topology::{DeviceId, Function, PciAddress};
use vf::{HostDevices, JournalKey, JournalStore, Outage, is_userspace_driver};

use crate::report::finding::listed;

/// A physical function.
#[derive(Clone, Debug)]
pub struct Pf {
    pub address: PciAddress,
    pub link: Option<Link>,
    pub outage: Option<Outage>,
    pub has_rdma: bool,
    /// 0 without SR-IOV.
    pub max_vfs: u32,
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

/// An RDMA device's node GUID. The name alone does not tell two devices apart, since each namespace has its own names.
#[derive(Clone, Debug)]
pub struct GuidHolder {
    pub function: Option<DeviceId>,
    pub name: String,
    pub guid: Guid,
}

/// What a PF has for one of its VFs.
#[derive(Clone, Debug, Default)]
pub struct Port {
    pub settings: Vec<VfSetting>,
    pub representor: Option<Link>,
}

impl Pf {
    /// The PFs with these link names or PCI addresses; without names, every NIC.
    pub fn select(node: &HostDevices, names: &[String]) -> Result<Vec<Self>> {
        let all = node
            .sysfs
            .physical_functions()?
            .into_iter()
            .map(|address| Self::observe(node, address));
        let all: Vec<Self> = all.collect::<Result<_>>()?;
        let find = |name: &String| {
            let is_named = |pf: &&Self| {
                name.parse().ok() == Some(pf.address)
                    || pf.link.iter().flat_map(Link::names).any(|own| own == name)
            };
            let remedy = || {
                format!(
                    "--pf is {name:?}, which is no PF here: use {}",
                    listed(all.iter().map(Self::name))
                )
            };
            all.iter().find(is_named).cloned().with_context(remedy)
        };
        if names.is_empty() {
            Ok(all)
        } else {
            names.iter().map(find).collect()
        }
    }

    pub fn observe(node: &HostDevices, address: PciAddress) -> Result<Self> {
        let vfs = node
            .sysfs
            .virtual_functions(address)?
            .into_iter()
            .map(|function| Vf::observe(node, function));
        Ok(Self {
            address,
            link: node.pf_link(&address.into()).ok(),
            outage: vf::outage_of_pf(node, &address.into()).unwrap_or_default(),
            has_rdma: !node.sysfs.rdma_names(&address.into())?.is_empty(),
            max_vfs: node.sysfs.max_vfs(address),
            vfs: vfs.collect::<Result<_>>()?,
        })
    }

    /// The ports of its VFs, in their order.
    pub fn ports(&self, node: &HostDevices) -> Result<Vec<Port>> {
        let Some(link) = &self.link else {
            return Ok(Vec::new());
        };
        let all = node.host.netlink.settings_of_all_vfs(link.index)?;
        let port = |Vf {
                        function: Function { id, index, .. },
                        ..
                    }: &Vf| {
            let settings = all
                .iter()
                .filter(|(vf, _)| Some(*vf) == *index)
                .map(|(_, setting)| *setting)
                .collect();
            Ok(Port {
                settings,
                representor: node.representor(id, *index)?,
            })
        };
        self.vfs.iter().map(port).collect()
    }

    pub fn is_infiniband(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.is_infiniband)
    }

    pub fn name(&self) -> String {
        self.link
            .as_ref()
            .map_or_else(|| self.address.to_string(), |link| link.name.clone())
    }
}

impl Vf {
    pub fn observe(node: &HostDevices, function: Function) -> Result<Self> {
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
        is_userspace_driver(self.driver.as_deref())
    }

    /// What is wrong with its node GUID, among the node's `others`.
    pub fn guid_flaw(&self, others: &[GuidHolder]) -> Option<String> {
        let own = self.rdma.as_ref()?;
        let guid = Guid(own.node_guid);
        if guid.is_blank() {
            return Some(format!("the node GUID of {} is zero ({guid})", own.name));
        }
        let is_another = |other: &&GuidHolder| other.function.as_ref() != Some(&self.function.id);
        let twin = others
            .iter()
            .filter(is_another)
            .find(|other| other.guid == guid)?;
        Some(format!(
            "{} has the node GUID of {} ({guid})",
            own.name, twin.name
        ))
    }
}

impl GuidHolder {
    /// The RDMA devices that the host sees, and those that journals say are in pods.
    pub fn all(node: &HostDevices, journal_store: &JournalStore) -> Result<Vec<Self>> {
        let on_host = |RdmaDevice {
                           name, node_guid, ..
                       }| Self {
            function: node.sysfs.function_of_rdma(&name),
            name,
            guid: Guid(node_guid),
        };
        let devices = node
            .host
            .rdma
            .as_ref()
            .map_or(Ok(Vec::new()), Rdma::devices)?;
        let mut holders: Vec<Self> = devices.into_iter().map(on_host).collect();
        for entry in journal_store.entries()? {
            if node.sysfs.rdma_names(&entry.device)?.is_empty() {
                holders.extend(Self::in_pod(node, journal_store, &entry)?);
            }
        }
        Ok(holders)
    }

    /// The RDMA device that a journal has taken into a pod.
    pub fn in_pod(
        node: &HostDevices,
        journal_store: &JournalStore,
        entry: &JournalKey,
    ) -> Result<Option<Self>> {
        let Found::Whole(journal) = journal_store.read(entry)? else {
            return Ok(None);
        };
        let rdma = journal
            .is_of_present_device(node)?
            .then_some(journal.plan.original.rdma)
            .flatten();
        Ok(rdma.map(|rdma| Self {
            function: Some(entry.device.clone()),
            name: rdma.name,
            guid: rdma.guid,
        }))
    }
}
