//! Making a Lease again that vanished under a live pod, as it does when etcd is restored from a backup.

use addresses::lease::{Holder, Lease, Slot, Stored, Tenant};
use addresses::node::{LocalNode, Node, Noted, Record, Scope, Verdict};
use addresses::protocol::Session;
use addresses::store::Store;
use anyhow::Result;

use super::NodeSweep;
use crate::ip::ledger::deadline;
use crate::ip::outcome::{Action, Outcome};

impl NodeSweep<'_> {
    /// Asks the store only about addresses that `known`, this node's Leases, lacks.
    pub(super) async fn repair<S: Store>(&mut self, store: &S, records: &LocalNode, known: &[Stored]) -> Result<()> {
        for key in records.keys(Scope::All)? {
            let Ok(Noted::Attached(record)) = records.load(&key) else { continue };
            let missing = missing(&record, known);
            if missing.is_empty() || !may_be_alive(records, &record.tenant)? {
                continue;
            }
            // Under its lock no DEL can come between the look and the create.
            let Some(_guard) = records.try_lock(&key)? else { continue };
            if records.load(&key)? == Noted::Attached(record.clone()) {
                for slot in missing {
                    let outcome = self.restore(store, slot, &record.tenant).await;
                    self.note(slot.address, outcome);
                }
            }
        }
        Ok(())
    }

    async fn restore<S: Store>(&self, store: &S, slot: &Slot, tenant: &Tenant) -> Result<Option<Outcome>> {
        let session = Session { store, patience: &deadline() };
        let lease = Lease::new(slot.clone(), Holder::Tenant(Box::new(tenant.clone())));
        loop {
            match session.get(slot).await?.map(|stored| stored.lease) {
                Some(found) if found.is_held_by(&tenant.owner, &tenant.node) => return Ok(None),
                Some(found) => {
                    let note = format!("its Lease vanished, and {} now holds it: replace this pod", found.holder);
                    let victim = tenant.pod.clone();
                    return Ok(Some(Outcome { victim, ..Outcome::of(&lease, Action::Conflict, note) }));
                }
                None if self.is_dry_run || session.create(&lease, &mut false).await?.is_some() => {
                    return Ok(Some(Outcome::of(&lease, Action::Recreated, "its Lease had vanished")));
                }
                None => {}
            }
        }
    }
}

/// The addresses that the pod was given, and that no known Lease keeps for it.
fn missing<'a>(Record { tenant, is_given, claims }: &'a Record, known: &[Stored]) -> Vec<&'a Slot> {
    let is_kept = |slot: &&Slot| {
        known.iter().any(|Stored { lease, .. }| lease.slot == **slot && lease.is_held_by(&tenant.owner, &tenant.node))
    };
    let given = claims.iter().filter(|claim| *is_given && claim.revision.is_some());
    given.map(|claim| &claim.slot).filter(|slot| !is_kept(slot)).collect()
}

/// A sandbox that cannot be judged may still use its address, and one Lease too many is only a leak.
fn may_be_alive(records: &LocalNode, tenant: &Tenant) -> Result<bool> {
    Ok(records.judge(&Vec::from_iter(&tenant.sandbox))?.iter().any(|verdict| *verdict != Verdict::Gone))
}
