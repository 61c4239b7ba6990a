//! What taking an address needs of a record, be it an attachment's or a device's.

use anyhow::Result;

use crate::lease::{AddressKey, Lease, Revision};
use crate::node::{AttachmentRecord, DeviceRecord, Identity, NodeState, Reservation};

/// The node's record of one holder of Leases.
pub(super) trait HolderRecord {
    /// A name that the holder's successor shares.
    fn holder_name(&self) -> String;

    /// The holder's Lease of an address.
    fn lease(&self, address_key: &AddressKey) -> Lease;

    /// Whether a Lease is the holder's.
    fn holds(&self, identity: &Identity, lease: &Lease) -> bool;

    /// Whether a pod may be using the address.
    fn has_given(&self, address_key: &AddressKey) -> bool;

    /// Keeps a failure from freeing the holder's addresses.
    fn keep_on_failure(&mut self) {}

    fn reservations(&self) -> &[Reservation];

    fn reservations_mut(&mut self) -> &mut Vec<Reservation>;

    fn save(&self, node: &impl NodeState) -> Result<()>;

    fn is_reserved(&self, address_key: &AddressKey) -> bool {
        self.reservations()
            .iter()
            .any(|reservation| reservation.address_key == *address_key)
    }

    /// Adds an address, or changes its revision.
    fn note(&mut self, address_key: &AddressKey, revision: Option<Revision>) {
        let reservations = self.reservations_mut();
        match reservations
            .iter_mut()
            .find(|reservation| reservation.address_key == *address_key)
        {
            Some(reservation) => reservation.revision = revision,
            None => reservations.push(Reservation {
                address_key: address_key.clone(),
                revision,
            }),
        }
    }

    fn remove(&mut self, address_key: &AddressKey) {
        self.reservations_mut()
            .retain(|reservation| reservation.address_key != *address_key);
    }
}

impl HolderRecord for AttachmentRecord {
    fn holder_name(&self) -> String {
        self.pod_holder.to_string()
    }

    fn lease(&self, address_key: &AddressKey) -> Lease {
        Lease::for_pod(address_key, &self.pod_holder)
    }

    fn holds(&self, identity: &Identity, lease: &Lease) -> bool {
        identity.holds(lease, &self.pod_holder.owner, &self.pod_holder.node)
    }

    fn has_given(&self, address_key: &AddressKey) -> bool {
        self.given().any(|given| given == address_key)
    }

    fn keep_on_failure(&mut self) {
        self.is_given = true;
    }

    fn reservations(&self) -> &[Reservation] {
        &self.reservations
    }

    fn reservations_mut(&mut self) -> &mut Vec<Reservation> {
        &mut self.reservations
    }

    fn save(&self, node: &impl NodeState) -> Result<()> {
        node.save(&self.pod_holder.owner.key(), self)
    }
}

impl HolderRecord for DeviceRecord {
    fn holder_name(&self) -> String {
        self.holder.to_string()
    }

    fn lease(&self, address_key: &AddressKey) -> Lease {
        Lease::for_device(address_key, &self.holder)
    }

    fn holds(&self, identity: &Identity, lease: &Lease) -> bool {
        lease.device_holder().is_some_and(|holder| {
            holder.device == self.holder.device
                && holder.node == self.holder.node
                && holder.data_dir == self.holder.data_dir
                && identity.owns_device(holder)
        })
    }

    fn has_given(&self, address_key: &AddressKey) -> bool {
        self.given.contains(address_key)
    }

    fn reservations(&self) -> &[Reservation] {
        &self.reservations
    }

    fn reservations_mut(&mut self) -> &mut Vec<Reservation> {
        &mut self.reservations
    }

    fn save(&self, node: &impl NodeState) -> Result<()> {
        node.save_device(self)
    }
}
