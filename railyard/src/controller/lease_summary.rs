//! The little that the controller keeps in memory of each of a cluster's Leases.

use std::collections::HashMap;

use addresses::lease::Holder;
use addresses::store::object::Object;

use crate::cluster::holders::NodeSummary;
use crate::cluster::leases::LeaseEntry;
use crate::cluster::range_usage::Taken;

/// All that is remembered of a Lease.
pub struct LeaseSummary {
    pub taken: Taken,
    /// The node of the Lease's pod, device or PF.
    pub node: Option<Box<str>>,
    /// A digest of the ID that tells the holder's machine from others.
    machine: Option<u64>,
    /// The whole Lease, if it is marked as orphaned or will expire, since every run checks such a Lease.
    pub whole: Option<Box<LeaseEntry>>,
    pub resource_version: Box<str>,
}

impl LeaseSummary {
    pub fn from_object(object: Object) -> Option<Self> {
        let entry = LeaseEntry::from_object(object)?;
        let lease = &entry.stored.lease;
        let id = match &lease.holder {
            Holder::Pod(holder) => holder.product_uuid.as_ref().or(holder.machine_id.as_ref()),
            Holder::Device(holder) => holder.product_uuid.as_ref().or(holder.machine_id.as_ref()),
            _ => None,
        };
        let is_timed = entry.orphaned_since.is_some() || lease.expires.is_some();
        Some(Self {
            taken: (&entry).into(),
            node: entry.node().map(Into::into),
            machine: id.map(|id| digest(id)),
            resource_version: entry.stored.revision.resource_version.as_str().into(),
            whole: is_timed.then(|| entry.into()),
        })
    }

    /// Whether the Lease's node may be out of service. Only the whole Lease can tell for sure.
    pub fn may_be_orphaned(&self, nodes: &HashMap<String, NodeSummary>) -> bool {
        let is_in_service = |node: &NodeSummary| {
            let mut ids = node
                .identity
                .product_uuid
                .iter()
                .chain(&node.identity.machine_id)
                .peekable();
            let is_same_machine = ids.peek().is_none()
                || self
                    .machine
                    .is_none_or(|own| ids.any(|id| digest(id) == own));
            is_same_machine && !node.is_out_of_service
        };
        self.node
            .as_deref()
            .is_some_and(|node| !nodes.get(node).is_some_and(is_in_service))
    }
}

fn digest(id: &str) -> u64 {
    (sandbox::digest(&[id]) >> 64) as u64
}
