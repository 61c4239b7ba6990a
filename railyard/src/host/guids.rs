//! Finding node GUIDs that are zero, or that two functions share. On Ethernet two such functions also share a MAC.

use std::collections::HashMap;

use anyhow::Result;
use netlink::{Guid, Rdma, RdmaDevice};
use sandbox::record::Found;
use topology::DeviceId;
use vf::{HostDevices, JournalKey, JournalStore, Role};

use super::health::UnhealthyReason;
use super::inventory::{Function, Inventory, Kind};

/// An RDMA device's node GUID. The name alone does not tell two devices apart, since each namespace has its own names.
#[derive(Clone, Debug)]
pub struct GuidHolder {
    pub function: Option<DeviceId>,
    pub name: String,
    pub guid: Guid,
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

/// What is wrong with the node GUID of a VF whose RDMA device the host sees, among the node's `others`.
pub fn problem(vf: &Function, others: &[GuidHolder]) -> Option<String> {
    let (name, guid) = (vf.rdma_name.as_ref()?, vf.guid?);
    if guid.is_blank() {
        return Some(format!("the node GUID of {name} is zero ({guid})"));
    }
    let is_another = |other: &&GuidHolder| other.function.as_ref() != Some(&vf.id);
    let other = others
        .iter()
        .filter(is_another)
        .find(|other| other.guid == guid)?;
    Some(format!(
        "{name} has the node GUID of {} ({guid})",
        other.name
    ))
}

/// A twin that a pod has already is left to that pod. Its GUID is known from its journal.
pub fn flag_shared(inventory: &mut Inventory, node: &HostDevices, journal_store: &JournalStore) {
    let mut holders: HashMap<Guid, Vec<DeviceId>> = HashMap::new();
    for function in inventory
        .functions
        .values_mut()
        .filter(|function| function.unhealthy_reasons.first() != Some(&UnhealthyReason::Gone))
    {
        if function.guid.is_none() && function.has_rdma {
            let holder = |role| {
                GuidHolder::in_pod(
                    node,
                    journal_store,
                    &JournalKey {
                        role,
                        device: function.id.clone(),
                    },
                )
                .ok()?
            };
            function.guid = [Role::Function, Role::RdmaOnly]
                .into_iter()
                .find_map(holder)
                .map(|holder| holder.guid);
        }
        if let Some(guid) = function.guid.filter(|guid| !guid.is_blank()) {
            holders.entry(guid).or_default().push(function.id.clone());
        }
    }
    for function in inventory
        .functions
        .values_mut()
        .filter(|function| function.kind == Kind::Vf && !function.is_hidden)
    {
        let mut sharing = function
            .guid
            .and_then(|guid| holders.get(&guid))
            .into_iter()
            .flatten();
        function.unhealthy_reasons.extend(
            sharing
                .find(|id| **id != function.id)
                .cloned()
                .map(UnhealthyReason::SharedGuid),
        );
    }
}
