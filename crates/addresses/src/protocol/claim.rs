//! Taking one given address for an attachment, and keeping its record true meanwhile.

use anyhow::Result;

use super::Allocator;
use crate::deadline::Patience;
use crate::lease::{Lease, Revision, Slot};
use crate::node::{Claim, Node, Noted, Record};
use crate::store::Store;

/// One ADD, under its attachment's lock.
pub(super) struct Claimant<'a, S, P, N> {
    pub allocator: &'a Allocator<'a, S, P, N>,
    pub key: String,
    pub record: Record,
    /// The node's other attachments. Their addresses are in use even if the store has lost their Leases.
    pub neighbours: Vec<Record>,
}

impl<S: Store, P: Patience, N: Node> Claimant<'_, S, P, N> {
    pub fn is_mine(&self, lease: &Lease) -> bool {
        self.allocator.node.identity().holds(
            lease,
            &self.record.tenant.owner,
            &self.record.tenant.node,
        )
    }

    /// The Leases that live neighbours should have, by their records, among the slots that are `wanted`.
    pub fn of_neighbours(&self, wanted: impl Fn(&Slot) -> bool) -> Result<Vec<Lease>> {
        let is_wanted = |slot: &&Slot| wanted(slot) && self.record.given().all(|own| own != *slot);
        let mut leases = Vec::new();
        for earlier in self
            .neighbours
            .iter()
            .filter(|record| record.given().any(|slot| is_wanted(&slot)))
        {
            if let Ok(Noted::Attached(record)) =
                self.allocator.node.load(&earlier.tenant.owner.key())
                && self.allocator.may_be_alive(&record.tenant)?
            {
                leases.extend(
                    record
                        .given()
                        .filter(is_wanted)
                        .map(|slot| Lease::of(slot, &record.tenant)),
                );
            }
        }
        Ok(leases)
    }

    pub fn save(&self) -> Result<()> {
        self.allocator.node.save(&self.key, &self.record)
    }

    /// Takes over a Lease of this attachment's that its record does not know.
    pub async fn recover(&mut self, slot: &Slot) -> Result<bool> {
        // An earlier ADD may have given it to the pod, so a failure from here on must not free it.
        self.record.is_given |= self.record.claims.iter().all(|claim| claim.slot != *slot);
        self.note(slot, None);
        self.take(slot).await
    }

    /// Creates the slot's Lease, or adopts it if it is this attachment's. False if it is another's.
    pub async fn take(&mut self, slot: &Slot) -> Result<bool> {
        if !self.of_neighbours(|other| other == slot)?.is_empty() {
            return Ok(false);
        }
        let mut is_in_doubt = self.record.claims.iter().any(|claim| claim.slot == *slot);
        if !is_in_doubt {
            self.note(slot, None);
        }
        let outcome = async {
            self.save()?;
            self.write(slot, &mut is_in_doubt).await
        };
        let outcome = outcome.await;
        match &outcome {
            Ok(Some(revision)) => self.note(slot, Some(revision.clone())),
            // A create that is still on its way may land once the other holder has left, so DEL must look again.
            Ok(None) if is_in_doubt => self.note(slot, None),
            Err(_) if is_in_doubt => {}
            Ok(None) | Err(_) => self.record.claims.retain(|claim| claim.slot != *slot),
        }
        Ok(outcome?.is_some())
    }

    async fn write(&self, slot: &Slot, is_in_doubt: &mut bool) -> Result<Option<Revision>> {
        let session = &self.allocator.session;
        let lease = Lease::of(slot, &self.record.tenant);
        loop {
            // Without doubt a conflict is another's Lease, and is not worth a request.
            let existing = if *is_in_doubt {
                session.get(slot).await?
            } else {
                None
            };
            let written = match existing {
                None => session.create(&lease, is_in_doubt).await?,
                Some(stored) if self.is_mine(&stored.lease) => {
                    let adopted = Lease {
                        holder: lease.holder.clone(),
                        ..stored.lease.adopted()
                    };
                    session.replace(&adopted, &stored.revision).await?
                }
                Some(_) => return Ok(None),
            };
            if written.is_some() || !*is_in_doubt {
                return Ok(written);
            }
        }
    }

    fn note(&mut self, slot: &Slot, revision: Option<Revision>) {
        match self
            .record
            .claims
            .iter_mut()
            .find(|claim| claim.slot == *slot)
        {
            Some(claim) => claim.revision = revision,
            None => self.record.claims.push(Claim {
                slot: slot.clone(),
                revision,
            }),
        }
    }
}
