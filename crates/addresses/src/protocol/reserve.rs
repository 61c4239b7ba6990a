//! Taking one given address for an attachment, and keeping its record true meanwhile.

use anyhow::Result;

use super::Allocator;
use crate::deadline::RetryPolicy;
use crate::lease::{AddressKey, Lease, Revision};
use crate::node::{AttachmentRecord, NodeState, RecordState, Reservation};
use crate::store::Store;

/// One ADD, under its attachment's lock.
pub(super) struct Allocation<'a, S, P, N> {
    pub allocator: &'a Allocator<'a, S, P, N>,
    pub key: String,
    pub record: AttachmentRecord,
    /// The node's other attachments. Their addresses are in use even if the store has lost their Leases.
    pub neighbours: Vec<AttachmentRecord>,
}

impl<S: Store, P: RetryPolicy, N: NodeState> Allocation<'_, S, P, N> {
    pub fn is_own(&self, lease: &Lease) -> bool {
        self.allocator.node.identity().holds(
            lease,
            &self.record.pod_holder.owner,
            &self.record.pod_holder.node,
        )
    }

    /// The Leases that live neighbours should have, by their records, among the slots that are `wanted`.
    pub fn neighbour_leases(&self, wanted: impl Fn(&AddressKey) -> bool) -> Result<Vec<Lease>> {
        let is_wanted = |address_key: &&AddressKey| {
            wanted(address_key) && self.record.given().all(|own| own != *address_key)
        };
        let mut leases = Vec::new();
        for earlier in self
            .neighbours
            .iter()
            .filter(|record| record.given().any(|address_key| is_wanted(&address_key)))
        {
            if let Ok(RecordState::Attached(record)) =
                self.allocator.node.load(&earlier.pod_holder.owner.key())
                && self.allocator.may_be_alive(&record.pod_holder)?
            {
                leases.extend(
                    record
                        .given()
                        .filter(is_wanted)
                        .map(|address_key| Lease::for_pod(address_key, &record.pod_holder)),
                );
            }
        }
        Ok(leases)
    }

    pub fn save(&self) -> Result<()> {
        self.allocator.node.save(&self.key, &self.record)
    }

    /// Takes over a Lease of this attachment's that its record does not know.
    pub async fn recover(&mut self, address_key: &AddressKey) -> Result<bool> {
        // An earlier ADD may have given it to the pod, so a failure from here on must not free it.
        self.record.is_given |= self
            .record
            .reservations
            .iter()
            .all(|reservation| reservation.address_key != *address_key);
        self.note(address_key, None);
        self.take(address_key).await
    }

    /// Creates the slot's Lease, or adopts it if it is this attachment's. False if it is another's.
    pub async fn take(&mut self, address_key: &AddressKey) -> Result<bool> {
        if !self
            .neighbour_leases(|other| other == address_key)?
            .is_empty()
        {
            return Ok(false);
        }
        let mut is_in_doubt = self
            .record
            .reservations
            .iter()
            .any(|reservation| reservation.address_key == *address_key);
        if !is_in_doubt {
            self.note(address_key, None);
        }
        let outcome = async {
            self.save()?;
            self.write(address_key, &mut is_in_doubt).await
        };
        let outcome = outcome.await;
        match &outcome {
            Ok(Some(revision)) => self.note(address_key, Some(revision.clone())),
            // A create that is still on its way may land once the other holder has left, so DEL must look again.
            Ok(None) if is_in_doubt => self.note(address_key, None),
            Err(_) if is_in_doubt => {}
            Ok(None) | Err(_) => self
                .record
                .reservations
                .retain(|reservation| reservation.address_key != *address_key),
        }
        Ok(outcome?.is_some())
    }

    async fn write(
        &self,
        address_key: &AddressKey,
        is_in_doubt: &mut bool,
    ) -> Result<Option<Revision>> {
        let session = &self.allocator.session;
        let lease = Lease::for_pod(address_key, &self.record.pod_holder);
        loop {
            // Without doubt a conflict is another's Lease, and is not worth a request.
            let existing = if *is_in_doubt {
                session.get(address_key).await?
            } else {
                None
            };
            let written = match existing {
                None => session.create_noting_doubt(&lease, is_in_doubt).await?,
                Some(stored) if self.is_own(&stored.lease) => {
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

    fn note(&mut self, address_key: &AddressKey, revision: Option<Revision>) {
        match self
            .record
            .reservations
            .iter_mut()
            .find(|reservation| reservation.address_key == *address_key)
        {
            Some(reservation) => reservation.revision = revision,
            None => self.record.reservations.push(Reservation {
                address_key: address_key.clone(),
                revision,
            }),
        }
    }
}
