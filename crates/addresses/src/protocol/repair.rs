//! Making a live pod's Lease again from its record, as after a restore of etcd, and its record from its Leases.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Allocator;
use crate::deadline::RetryPolicy;
use crate::lease::{AddressKey, Holder, Lease, PodHolder, Stored};
use crate::node::{AttachmentRecord, NodeState, RecordState, Reservation, SandboxState};
use crate::store::Store;

/// What was found about an address of a live pod or of a device.
#[derive(Debug, PartialEq, Eq)]
pub enum Repair {
    /// The Lease had vanished, and is back.
    Recreated(Lease),
    /// The Lease had vanished, and this holder has taken the address since.
    Conflict(Lease, Holder),
    /// The node record had vanished, and is back.
    Recorded(Lease),
    /// An idle device's Lease had vanished, and this holder has taken the address since.
    Lost(Lease, Holder),
    /// An idle device has given up the address, because an operator asked to exclude it.
    Excluded(Lease),
}

impl<S: Store, P: RetryPolicy, N: NodeState> Allocator<'_, S, P, N> {
    /// Asks the store only where the records and `known`, this node's Leases, disagree. A stale `known` does no harm.
    pub async fn repair(&self, known: &[Stored], is_dry_run: bool) -> Result<Vec<Repair>> {
        let records = self.node.attached()?;
        let mut repairs = Vec::new();
        for record in &records {
            repairs.extend(self.restore_leases(record, known, is_dry_run).await?);
        }
        let mut seen = BTreeSet::from_iter(records.iter().map(|record| &record.pod_holder.owner));
        for pod_holder in known.iter().filter_map(|stored| stored.lease.pod_holder()) {
            if self.node.identity().shares_boot_with(pod_holder) && seen.insert(&pod_holder.owner) {
                repairs.extend(self.restore_record(pod_holder, known, is_dry_run).await?);
            }
        }
        repairs.extend(self.repair_devices(known, is_dry_run).await?);
        Ok(repairs)
    }

    /// A sandbox of unknown liveness may still use its address, and one Lease too many is only a leak.
    pub(super) fn may_be_alive(&self, pod_holder: &PodHolder) -> Result<bool> {
        Ok(self
            .node
            .liveness(&Vec::from_iter(&pod_holder.sandbox))?
            .iter()
            .any(|liveness| *liveness != SandboxState::Gone))
    }

    async fn restore_leases(
        &self,
        record: &AttachmentRecord,
        known: &[Stored],
        is_dry_run: bool,
    ) -> Result<Vec<Repair>> {
        let pod_holder = &record.pod_holder;
        let key = pod_holder.owner.key();
        let mut repairs = Vec::new();
        let is_kept = |address_key: &AddressKey| {
            known.iter().any(|stored| {
                stored.lease.address_key == *address_key
                    && stored.lease.is_held_by(&pod_holder.owner, &pod_holder.node)
            })
        };
        let missing: Vec<&AddressKey> = record
            .given()
            .filter(|address_key| !is_kept(address_key))
            .collect();
        // Under the attachment's lock, no DEL can come between the check and the create.
        if !missing.is_empty()
            && self.may_be_alive(pod_holder)?
            && let Some(_guard) = self.node.try_lock(&key)?
            && self.node.load(&key)? == RecordState::Attached(record.clone())
        {
            for address_key in missing {
                repairs.extend(
                    self.restore_lease(address_key, pod_holder, is_dry_run)
                        .await?,
                );
            }
        }
        Ok(repairs)
    }

    async fn restore_lease(
        &self,
        address_key: &AddressKey,
        pod_holder: &PodHolder,
        is_dry_run: bool,
    ) -> Result<Option<Repair>> {
        let lease = Lease::for_pod(address_key, pod_holder);
        loop {
            let written = match self.session.get(address_key).await? {
                Some(found) if found.lease.is_held_by(&pod_holder.owner, &pod_holder.node) => {
                    return Ok(None);
                }
                Some(found) if found.lease.expires.is_none() => {
                    return Ok(Some(Repair::Conflict(lease, found.lease.holder)));
                }
                _ if is_dry_run => return Ok(Some(Repair::Recreated(lease))),
                // Another pod has declined the address, because this pod answered.
                Some(declined) => self.session.replace(&lease, &declined.revision).await?,
                None => self.session.create(&lease).await?,
            };
            if written.is_some() {
                return Ok(Some(Repair::Recreated(lease)));
            }
        }
    }

    async fn restore_record(
        &self,
        pod_holder: &PodHolder,
        known: &[Stored],
        is_dry_run: bool,
    ) -> Result<Vec<Repair>> {
        let key = pod_holder.owner.key();
        let is_lost = || {
            matches!(
                self.node.load(&key),
                Ok(RecordState::Missing | RecordState::Damaged)
            )
        };
        let is_own = |stored: &Stored| stored.lease.pod_holder() == Some(pod_holder);
        let mut reservations = Vec::new();
        if is_lost()
            && self.node.liveness(&Vec::from_iter(&pod_holder.sandbox))? == [SandboxState::Alive]
            && let Some(_guard) = self.node.try_lock(&key)?
            && is_lost()
        {
            for listed in known {
                // The attachment's DEL may have ended since the list.
                if is_own(listed)
                    && let Some(current) = self.session.get(&listed.lease.address_key).await?
                    && is_own(&current)
                {
                    reservations.push(Reservation::from(current));
                }
            }
            if !is_dry_run && !reservations.is_empty() {
                self.node.save(
                    &key,
                    &AttachmentRecord {
                        pod_holder: pod_holder.clone(),
                        is_given: true,
                        reservations: reservations.clone(),
                        device: None,
                    },
                )?;
            }
        }
        Ok(reservations
            .iter()
            .map(|reservation| {
                Repair::Recorded(Lease::for_pod(&reservation.address_key, pod_holder))
            })
            .collect())
    }
}
