//! Making a live pod's Lease again from its record, as after a restore of etcd, and its record from its Leases.

use anyhow::Result;

use super::Allocator;
use crate::deadline::Patience;
use crate::lease::{Holder, Lease, Slot, Stored, Tenant};
use crate::node::{Claim, Node, Noted, Record, Verdict};
use crate::store::Store;

/// What was found about one of a live pod's addresses.
#[derive(Debug, PartialEq, Eq)]
pub enum Repair {
    /// Its Lease had vanished, and is back.
    Recreated(Lease),
    /// Its Lease had vanished, and this holder has taken the address since.
    Conflict(Lease, Holder),
    /// Its record had vanished, and is back.
    Recorded(Lease),
}

impl<S: Store, P: Patience, N: Node> Allocator<'_, S, P, N> {
    /// Asks the store only where the records and `known`, this node's Leases, disagree. A stale `known` does no harm.
    pub async fn repair(&self, known: &[Stored], is_dry_run: bool) -> Result<Vec<Repair>> {
        let (records, mut repairs) = (self.node.attached()?, Vec::new());
        for record in &records {
            repairs.extend(self.restore_leases(record, known, is_dry_run).await?);
        }
        let mut seen = Vec::from_iter(records.iter().map(|record| &record.tenant.owner));
        for tenant in known.iter().filter_map(|stored| stored.lease.tenant()) {
            if self.node.identity().shares_boot_with(tenant) && !seen.contains(&&tenant.owner) {
                seen.push(&tenant.owner);
                repairs.extend(self.restore_record(tenant, known, is_dry_run).await?);
            }
        }
        Ok(repairs)
    }

    /// A sandbox that cannot be judged may still use its address, and one Lease too many is only a leak.
    pub(super) fn may_be_alive(&self, tenant: &Tenant) -> Result<bool> {
        Ok(self
            .node
            .judge(&Vec::from_iter(&tenant.sandbox))?
            .iter()
            .any(|verdict| *verdict != Verdict::Gone))
    }

    async fn restore_leases(
        &self,
        record: &Record,
        known: &[Stored],
        is_dry_run: bool,
    ) -> Result<Vec<Repair>> {
        let (tenant, key, mut repairs) = (&record.tenant, record.tenant.owner.key(), Vec::new());
        let is_kept = |slot: &Slot| {
            known.iter().any(|it| {
                it.lease.slot == *slot && it.lease.is_held_by(&tenant.owner, &tenant.node)
            })
        };
        let missing: Vec<&Slot> = record.given().filter(|slot| !is_kept(slot)).collect();
        // Under its lock no DEL can come between the look and the create.
        if !missing.is_empty()
            && self.may_be_alive(tenant)?
            && let Some(_guard) = self.node.try_lock(&key)?
            && self.node.load(&key)? == Noted::Attached(record.clone())
        {
            for slot in missing {
                repairs.extend(self.restore_lease(slot, tenant, is_dry_run).await?);
            }
        }
        Ok(repairs)
    }

    async fn restore_lease(
        &self,
        slot: &Slot,
        tenant: &Tenant,
        is_dry_run: bool,
    ) -> Result<Option<Repair>> {
        let lease = Lease::of(slot, tenant);
        loop {
            let written = match self.session.get(slot).await? {
                Some(found) if found.lease.is_held_by(&tenant.owner, &tenant.node) => {
                    return Ok(None);
                }
                Some(found) if found.lease.expires.is_none() => {
                    return Ok(Some(Repair::Conflict(lease, found.lease.holder)));
                }
                _ if is_dry_run => return Ok(Some(Repair::Recreated(lease))),
                // Another pod has declined the address, because this one answered.
                Some(declined) => self.session.replace(&lease, &declined.revision).await?,
                None => self.session.create(&lease, &mut false).await?,
            };
            if written.is_some() {
                return Ok(Some(Repair::Recreated(lease)));
            }
        }
    }

    async fn restore_record(
        &self,
        tenant: &Tenant,
        known: &[Stored],
        is_dry_run: bool,
    ) -> Result<Vec<Repair>> {
        let key = tenant.owner.key();
        let is_lost = || matches!(self.node.load(&key), Ok(Noted::Nothing | Noted::Damaged));
        let is_its = |stored: &Stored| stored.lease.tenant() == Some(tenant);
        let mut claims = Vec::new();
        if is_lost()
            && self.node.judge(&Vec::from_iter(&tenant.sandbox))? == [Verdict::Alive]
            && let Some(_guard) = self.node.try_lock(&key)?
            && is_lost()
        {
            for Stored { lease, .. } in known.iter().filter(|stored| is_its(stored)) {
                // Its DEL may have ended since the list.
                let found = self.session.get(&lease.slot).await?.filter(is_its);
                claims.extend(found.map(|it| Claim {
                    slot: it.lease.slot,
                    revision: Some(it.revision),
                }));
            }
            if !is_dry_run && !claims.is_empty() {
                self.node.save(
                    &key,
                    &Record {
                        tenant: tenant.clone(),
                        is_given: true,
                        claims: claims.clone(),
                    },
                )?;
            }
        }
        Ok(claims
            .iter()
            .map(|claim| Repair::Recorded(Lease::of(&claim.slot, tenant)))
            .collect())
    }
}
