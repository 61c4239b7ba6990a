//! The attachments on this node, from the VFs' journals and the IPAM's records.

use std::collections::BTreeMap;
use std::time::Duration;

use addresses::lease::AddressKey;
use addresses::node::{
    AttachmentRecord, DeviceState, Identity, LocalNode, NodeState as _, RecordState, Scope,
};
use addresses::store::Location;
use anyhow::Result;
use model::Pod;
use sandbox::record::Found;
use sandbox::{Owner, Sandbox};
use vf::{Journal, JournalStore};

use super::node;

/// One interface of one pod, with a journal, a record or both, depending on its network's plugins.
pub struct NodeAttachment {
    pub owner: Owner,
    pub pod: Option<Pod>,
    pub sandbox: Sandbox,
    pub journal: Option<Journal>,
    pub record: Option<(Location, AttachmentRecord)>,
    /// The addresses that the attachment holds or may hold, by its own record or its device's.
    pub addresses: Vec<AddressKey>,
}

pub fn journal_store(node: &node::Options) -> JournalStore {
    JournalStore::new(&node.data_dir)
}

/// Every attachment that has had no DEL. No lock is taken, so an attachment may be incomplete.
pub fn all(node: &node::Options) -> Result<Vec<NodeAttachment>> {
    let mut found = BTreeMap::new();
    let journal_store = journal_store(node);
    // A function's journal comes after that of its RDMA device alone, and so replaces it.
    for entry in journal_store.entries()? {
        if let Found::Whole(journal) = journal_store.read(&entry)?
            && !journal.is_released
        {
            let attachment = NodeAttachment {
                owner: journal.owner.clone(),
                pod: journal.pod.clone(),
                sandbox: journal.sandbox.clone(),
                journal: Some(journal),
                record: None,
                addresses: Vec::new(),
            };
            found.insert(attachment.owner.clone(), attachment);
        }
    }
    let identity = Identity::for_this_machine(node.name_or_host()?)?;
    let usual_store = Location::Kubeconfig(node.plugin_kubeconfig());
    let records = || {
        LocalNode::new(
            identity.clone(),
            &node.data_dir,
            usual_store.clone(),
            Duration::ZERO,
        )
    };
    for key in records().keys(Scope::All)? {
        let records = records().with_store_of_record(&key)?;
        if let RecordState::Attached(record) = records.load(&key)?
            && let Some(sandbox) = record.pod_holder.sandbox.clone()
        {
            let owner = record.pod_holder.owner.clone();
            let without_journal = NodeAttachment {
                owner: owner.clone(),
                pod: record.pod_holder.pod.clone(),
                sandbox,
                journal: None,
                record: None,
                addresses: Vec::new(),
            };
            let attachment = found.entry(owner).or_insert(without_journal);
            attachment.addresses = addresses_of(&record, &records);
            attachment.record = Some((records.store().clone(), record));
        }
    }
    Ok(found.into_values().collect())
}

fn addresses_of(record: &AttachmentRecord, records: &LocalNode) -> Vec<AddressKey> {
    let own = record.reservations.iter();
    let mut addresses: Vec<AddressKey> = own
        .map(|reservation| reservation.address_key.clone())
        .collect();
    if let Some(device) = &record.device
        && let Ok(DeviceState::Recorded(device)) = records.load_device(device)
        && device.is_used_by(&record.pod_holder.owner)
    {
        addresses.extend(device.given);
    }
    addresses
}

/// The attachments of each network namespace.
pub fn group_by_sandbox(
    attachments: impl IntoIterator<Item = NodeAttachment>,
) -> Vec<(Sandbox, Vec<NodeAttachment>)> {
    let mut groups = BTreeMap::new();
    for attachment in attachments {
        let sandbox = attachment.sandbox.clone();
        let key = (sandbox.boot_id.clone(), sandbox.cookie);
        let (_, group) = groups.entry(key).or_insert((sandbox, Vec::new()));
        group.push(attachment);
    }
    groups.into_values().collect()
}
