//! Addresses that stay with a device from one pod to the next, so that ADD and DEL make no request.
//!
//! A pod may get an address whose revision is in the device's record, while the record's confirmation lasts. The node
//! removes that revision before it sends a delete, and others wait out the confirmation, so no delete can hit an address
//! that may be given. A device's record changes only under its lock, which is taken after the attachment's.

mod add;
mod confirm;
mod release;
mod restore;

use anyhow::Result;
use sandbox::hex_digest;
use topology::DeviceId;

use super::{Allocator, Repair};
use crate::deadline::RetryPolicy;
use crate::lease::Stored;
use crate::node::{DeviceRecord, DeviceState, NodeState, RecordState};
use crate::store::Store;

fn lock_key(device: &DeviceId) -> String {
    hex_digest(&[&device.to_string()])
}

impl<S: Store, P: RetryPolicy, N: NodeState> Allocator<'_, S, P, N> {
    /// The records of this node's devices, as they stand in this boot.
    pub fn devices(&self) -> Result<Vec<DeviceRecord>> {
        let records = self.node.devices()?.into_iter();
        Ok(records
            .filter_map(|record| self.in_this_boot(record))
            .collect())
    }

    /// A device's record as it stands in this boot, or a new one. None if the device's addresses are in another store.
    fn device(&self, device: &DeviceId) -> Result<Option<DeviceRecord>> {
        let own = match self.node.load_device(device)? {
            DeviceState::InOtherStore => return Ok(None),
            DeviceState::Recorded(record) => self.in_this_boot(*record),
            DeviceState::Missing => None,
        };
        let new = || {
            DeviceRecord::new(
                self.node
                    .identity()
                    .device_holder(device, self.node.data_dir()),
            )
        };
        Ok(Some(own.unwrap_or_else(new)))
    }

    /// A reboot ends the user and the confirmation. None for another machine's record, as on a copy of its disk.
    fn in_this_boot(&self, record: DeviceRecord) -> Option<DeviceRecord> {
        let identity = self.node.identity();
        if record.holder.boot_id == identity.boot_id {
            return Some(record);
        }
        identity.owns_device(&record.holder).then(|| DeviceRecord {
            reservations: record.reservations,
            ..DeviceRecord::new(
                identity.device_holder(&record.holder.device, &record.holder.data_dir),
            )
        })
    }

    /// The record, without a user that has had its DEL or whose sandbox is proven gone.
    fn without_ended_user(&self, record: DeviceRecord) -> Result<DeviceRecord> {
        let Some(user) = &record.holder.user else {
            return Ok(record);
        };
        // A DEL that cannot write the device's record leaves its own record as released.
        let has_had_del = matches!(self.node.load(&user.owner.key())?, RecordState::Released(_));
        if !has_had_del && self.may_be_alive(user)? {
            return Ok(record);
        }
        Ok(record.without_user())
    }

    /// The record of a device that no other call is working on, with its lock.
    fn try_lock_device(&self, device: &DeviceId) -> Result<Option<(DeviceRecord, N::Guard)>> {
        let Some(guard) = self.node.try_lock(&lock_key(device))? else {
            return Ok(None);
        };
        Ok(self.device(device)?.map(|record| (record, guard)))
    }

    /// Confirms the devices' Leases, and puts back those that the store or the records have lost.
    pub(super) async fn repair_devices(
        &self,
        known: &[Stored],
        is_dry_run: bool,
    ) -> Result<Vec<Repair>> {
        let mut records = self.devices()?;
        // A slow store may use up the time before the last device's turn.
        records.sort_by_key(|record| record.confirmed_until);
        let mut repairs = self
            .restore_device_records(&records, known, is_dry_run)
            .await?;
        for record in records {
            repairs.extend(self.confirm_device(record, known, is_dry_run).await?);
        }
        Ok(repairs)
    }
}
