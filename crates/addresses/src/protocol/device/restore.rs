//! Writing a device's record again from its Leases, as on a node that has lost its disk.

use anyhow::Result;
use topology::DeviceId;

use crate::deadline::RetryPolicy;
use crate::lease::{AddressKey, Lease, Stored};
use crate::node::{DeviceRecord, NodeState};
use crate::protocol::holder_record::HolderRecord;
use crate::protocol::take::RunningAdd;
use crate::protocol::{Allocator, Repair};
use crate::store::Store;

impl<S: Store, P: RetryPolicy, N: NodeState> Allocator<'_, S, P, N> {
    /// Records each of the `known` Leases of this node's devices that the `records` lack. Deleting it would be wrong,
    /// since a pod may be using the address.
    pub(super) async fn restore_device_records(
        &self,
        records: &[DeviceRecord],
        known: &[Stored],
        is_dry_run: bool,
    ) -> Result<Vec<Repair>> {
        let identity = self.node.identity();
        let mut repairs = Vec::new();
        for Stored { lease, .. } in known {
            let is_recorded = |record: &DeviceRecord| {
                record.is_reserved(&lease.address_key) && record.holds(identity, lease)
            };
            if let Some(holder) = lease.device_holder()
                && identity.owns_device(holder)
                && holder.data_dir == self.node.data_dir()
                && !records.iter().any(is_recorded)
            {
                let restored =
                    self.restore_reservation(&holder.device, &lease.address_key, is_dry_run);
                repairs.extend(restored.await?.map(Repair::Recorded));
            }
        }
        Ok(repairs)
    }

    async fn restore_reservation(
        &self,
        device: &DeviceId,
        address_key: &AddressKey,
        is_dry_run: bool,
    ) -> Result<Option<Lease>> {
        let Some((mut record, _guard)) = self.try_lock_device(device)? else {
            return Ok(None);
        };
        if record.is_reserved(address_key) {
            return Ok(None);
        }
        // The address may have been given back since the list.
        let found = self.session.get(address_key).await?;
        let Some(Stored { lease, .. }) =
            found.filter(|found| record.holds(self.node.identity(), &found.lease))
        else {
            return Ok(None);
        };
        if is_dry_run {
            return Ok(Some(lease));
        }
        if let Some(user) = lease.user() {
            if record.reservations.is_empty() {
                record.holder.user = Some(user.clone());
            }
            if record.is_used_by(&user.owner) {
                record.given.push(address_key.clone());
            }
        }
        record.note(address_key, None);
        RunningAdd::start(self, &mut record)?
            .take(address_key)
            .await?;
        self.node.save_device(&record)?;
        Ok(Some(lease))
    }
}
