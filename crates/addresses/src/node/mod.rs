//! What a node knows of its own attachments: a record and a lock for each, and whether its sandbox lives.

mod device;
mod foreign;
mod labels;
mod local;
mod recent;
mod switches;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use sandbox::{Owner, Sandbox};
use serde::{Deserialize, Serialize};
use topology::DeviceId;

use crate::lease::{AddressKey, DeviceHolder, Lease, PodHolder, Revision, Stored};
pub use device::{CONFIRMED_FOR, DeviceRecord, DeviceState, FREE_AFTER};
pub use foreign::ForeignRanges;
pub use labels::{LabelCache, Labels};
pub use local::LocalNode;
pub(crate) use recent::RecentCalls;
pub use switches::{SwitchPort, Switches};

/// Who a node is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The node's name in Kubernetes.
    pub name: String,
    /// The machine ID, if any.
    pub machine_id: Option<String>,
    /// The ID in the machine's firmware, if any.
    pub product_uuid: Option<String>,
    /// The current boot's ID.
    pub boot_id: String,
}

impl Identity {
    /// This machine, under this node name.
    pub fn for_this_machine(name: String) -> Result<Self> {
        Ok(Self {
            name,
            machine_id: sandbox::machine_id(),
            product_uuid: sandbox::product_uuid(),
            boot_id: sandbox::boot_id()?,
        })
    }

    /// An attachment on this node.
    pub fn pod_holder(
        &self,
        owner: Owner,
        pod: Option<model::Pod>,
        sandbox: Option<Sandbox>,
    ) -> PodHolder {
        PodHolder {
            owner,
            pod,
            node: self.name.clone(),
            machine_id: self.machine_id.clone(),
            product_uuid: self.product_uuid.clone(),
            sandbox,
        }
    }

    /// An idle device of this node.
    pub fn device_holder(&self, device: &DeviceId, data_dir: &Path) -> DeviceHolder {
        DeviceHolder {
            device: device.clone(),
            node: self.name.clone(),
            machine_id: self.machine_id.clone(),
            product_uuid: self.product_uuid.clone(),
            boot_id: self.boot_id.clone(),
            data_dir: data_dir.to_owned(),
            user: None,
        }
    }

    /// Whether the holder's sandbox was made in this boot.
    pub fn shares_boot_with(&self, pod_holder: &PodHolder) -> bool {
        pod_holder
            .sandbox
            .as_ref()
            .is_some_and(|sandbox| sandbox.boot_id == self.boot_id)
    }

    /// Whether the holder is provably of this machine, and not of another that has had the same node name.
    pub fn is_machine_of(&self, pod_holder: &PodHolder) -> bool {
        self.shares_boot_with(pod_holder)
            || self.compare_ids(&pod_holder.product_uuid, &pod_holder.machine_id) == Some(true)
    }

    /// Whether the holder's record and Leases are this node's to change.
    ///
    /// A copy of a machine may have all of its IDs, so under another name only the boot can say so.
    pub fn owns(&self, pod_holder: &PodHolder) -> bool {
        self.shares_boot_with(pod_holder)
            || (pod_holder.node == self.name
                && self.compare_ids(&pod_holder.product_uuid, &pod_holder.machine_id)
                    != Some(false))
    }

    /// Like [`Self::owns`], for a device.
    pub fn owns_device(&self, holder: &DeviceHolder) -> bool {
        holder.boot_id == self.boot_id
            || (holder.node == self.name
                && self.compare_ids(&holder.product_uuid, &holder.machine_id) != Some(false))
    }

    /// Whether the Lease is that of an attachment of this machine, which had this node name at its ADD.
    pub fn holds(&self, lease: &Lease, owner: &Owner, node: &str) -> bool {
        lease.is_held_by(owner, node)
            && lease
                .pod_holder()
                .is_some_and(|pod_holder| self.owns(pod_holder))
    }

    /// The firmware's ID decides where both are known: a new image changes the machine ID, and a clone shares it.
    fn compare_ids(
        &self,
        product_uuid: &Option<String>,
        machine_id: &Option<String>,
    ) -> Option<bool> {
        same(&self.product_uuid, product_uuid).or(same(&self.machine_id, machine_id))
    }
}

/// None unless both are known.
fn same(one: &Option<String>, other: &Option<String>) -> Option<bool> {
    Some(one.as_ref()? == other.as_ref()?)
}

/// An address that an attachment or a device holds, or may hold.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reservation {
    /// The address.
    #[serde(rename = "slot")]
    pub address_key: AddressKey,
    /// The Lease's revision when last seen; none while a write may have landed unseen.
    pub revision: Option<Revision>,
}

impl From<Stored> for Reservation {
    fn from(stored: Stored) -> Self {
        Self {
            address_key: stored.lease.address_key,
            revision: Some(stored.revision),
        }
    }
}

/// The node's record of one attachment. The record only saves requests: the Leases are authoritative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachmentRecord {
    /// The attachment.
    #[serde(rename = "tenant")]
    pub pod_holder: PodHolder,
    /// Whether an ADD has succeeded, so that the pod may be using the addresses.
    pub is_given: bool,
    /// Each address is noted before its Lease is created.
    #[serde(rename = "claims")]
    pub reservations: Vec<Reservation>,
    /// The device whose addresses the pod was given. They are not among `reservations`, so no DEL frees them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<DeviceId>,
}

impl AttachmentRecord {
    /// The addresses that the pod was given.
    pub fn given(&self) -> impl Iterator<Item = &AddressKey> {
        self.reservations
            .iter()
            .filter(|reservation| self.is_given && reservation.revision.is_some())
            .map(|reservation| &reservation.address_key)
    }
}

/// What a node has under an attachment's key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum RecordState {
    /// No record.
    Missing,
    /// A file that cannot be read as a record.
    Damaged,
    /// A record whose Leases are in another store.
    InOtherStore,
    /// A record that another node wrote, as on a copy of its disk. Such a record is left alone.
    Foreign(AttachmentRecord),
    /// The record of an attachment that has had no DEL.
    Attached(AttachmentRecord),
    /// The record of an attachment that has ended, whose Leases are still to be deleted.
    Released(AttachmentRecord),
}

/// Which attachments to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// The attachments with a released record, of which there are usually none.
    Released,
    /// All attachments that have left any file.
    All,
}

/// What can be proven of a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SandboxState {
    /// The sandbox exists.
    Alive,
    /// The sandbox does not exist. No other state frees an address.
    Gone,
    /// Neither can be shown, for this reason.
    Unknown(String),
}

/// A node as the protocol sees it. A key is [`sandbox::Owner::key`], and its record is touched only under its lock.
#[allow(async_fn_in_trait, reason = "callers run on one thread")]
pub trait NodeState {
    /// Holds a lock until dropped.
    type Guard;

    /// Who this node is.
    fn identity(&self) -> &Identity;

    /// The `dataDir` that has the records.
    fn data_dir(&self) -> &Path;

    /// Waits for an attachment's lock.
    async fn lock(&self, key: &str) -> Result<Self::Guard>;

    /// Takes an attachment's lock if it is free.
    fn try_lock(&self, key: &str) -> Result<Option<Self::Guard>>;

    /// The keys of attachments, sorted.
    fn keys(&self, scope: Scope) -> Result<Vec<String>>;

    /// Reads a record, whoever wrote it. Only [`NodeState::load`] calls this.
    fn load_any(&self, key: &str) -> Result<RecordState>;

    /// Reads a record, and asks whether this node wrote it.
    fn load(&self, key: &str) -> Result<RecordState> {
        Ok(match self.load_any(key)? {
            RecordState::Attached(record) | RecordState::Released(record)
                if !self.identity().owns(&record.pod_holder) =>
            {
                RecordState::Foreign(record)
            }
            state => state,
        })
    }

    /// The readable records of this boot's attachments that have had no DEL.
    fn attached(&self) -> Result<Vec<AttachmentRecord>>;

    /// Writes a record, as attached.
    fn save(&self, key: &str, record: &AttachmentRecord) -> Result<()>;

    /// Marks a record as released.
    fn mark_released(&self, key: &str) -> Result<()>;

    /// Removes a record.
    fn forget(&self, key: &str) -> Result<()>;

    /// The readable records of this store's devices, whoever wrote them.
    fn devices(&self) -> Result<Vec<DeviceRecord>>;

    /// Reads a device's record, whoever wrote it.
    fn load_device(&self, device: &DeviceId) -> Result<DeviceState>;

    /// The records of this node's devices, as they stand in this boot.
    fn own_devices(&self) -> Result<Vec<DeviceRecord>> {
        let records = self.devices()?.into_iter();
        Ok(records
            .filter_map(|record| record.in_boot_of(self.identity()))
            .collect())
    }

    /// A device's record as it stands in this boot, or a new one. None if the device's addresses are in another store.
    fn own_device(&self, device: &DeviceId) -> Result<Option<DeviceRecord>> {
        let own = match self.load_device(device)? {
            DeviceState::InOtherStore => return Ok(None),
            DeviceState::Recorded(record) => record.in_boot_of(self.identity()),
            DeviceState::Missing => None,
        };
        let new = || DeviceRecord::new(self.identity().device_holder(device, self.data_dir()));
        Ok(Some(own.unwrap_or_else(new)))
    }

    /// Writes a device's record, or removes one that has no address left.
    fn save_device(&self, record: &DeviceRecord) -> Result<()>;

    /// How long ago this boot began.
    fn uptime(&self) -> Result<Duration>;

    /// The liveness of sandboxes of this machine, from a fresh observation.
    fn liveness(&self, sandboxes: &[&Sandbox]) -> Result<Vec<SandboxState>>;
}
