//! Taking addresses for an attachment, and keeping its record true meanwhile.

use std::net::IpAddr;
use std::slice;

use anyhow::Result;
use model::ErrorKind;

use super::Allocator;
use super::search::take_any;
use crate::deadline::RetryPolicy;
use crate::lease::{AddressKey, Lease, Revision};
use crate::node::{AttachmentRecord, NodeState, RecordState, Reservation};
use crate::plan::Want;
use crate::store::Store;

/// One ADD, under its attachment's lock.
pub(super) struct RunningAdd<'a, S, P, N> {
    pub allocator: &'a Allocator<'a, S, P, N>,
    pub key: String,
    pub record: AttachmentRecord,
    /// The node's other attachments. Their addresses are in use even if the store has lost their Leases.
    pub neighbours: Vec<AttachmentRecord>,
}

impl<S: Store, P: RetryPolicy, N: NodeState> RunningAdd<'_, S, P, N> {
    /// Takes an address for each want, and records that the pod has them.
    pub async fn take_all(&mut self, space: &str, wants: &[Want]) -> Result<Vec<IpAddr>> {
        let mut given = Vec::new();
        for Want { pool, requested } in wants {
            given.push(match *requested {
                Some(address) => {
                    self.take_requested(&AddressKey::new(space, address))
                        .await?
                }
                None => take_any(self, space, pool, &given).await?,
            });
        }
        self.allocator.node.save(
            &self.key,
            &AttachmentRecord {
                is_given: true,
                ..self.record.clone()
            },
        )?;
        Ok(given)
    }

    async fn take_requested(&mut self, address_key: &AddressKey) -> Result<IpAddr> {
        let mut has_swept = false;
        let taken = |lease: Lease| {
            Err(ErrorKind::AddressTaken.error(format_args!(
                "the requested address {} is held by {}: request another, or free that one",
                lease.address_key.address, lease.holder
            )))
        };
        while !self.take(address_key).await? {
            if let Some(lease) = self.neighbour_leases(|other| other == address_key)?.pop() {
                return taken(lease);
            }
            let Some(stored) = self.allocator.session.get(address_key).await? else {
                continue;
            };
            if self.is_own(&stored.lease) {
                if self.recover(address_key).await? {
                    break;
                }
            } else if !has_swept && self.allocator.sweep_among(slice::from_ref(&stored)).await? {
                has_swept = true;
            } else {
                return taken(stored.lease);
            }
        }
        Ok(address_key.address)
    }

    pub fn is_own(&self, lease: &Lease) -> bool {
        self.allocator.node.identity().holds(
            lease,
            &self.record.pod_holder.owner,
            &self.record.pod_holder.node,
        )
    }

    /// The Leases that live neighbours should have, by their records, among the addresses that are `wanted`.
    pub fn neighbour_leases(&self, wanted: impl Fn(&AddressKey) -> bool) -> Result<Vec<Lease>> {
        let is_wanted = |key: &AddressKey| wanted(key) && self.record.given().all(|own| own != key);
        let mut leases = Vec::new();
        for neighbour in &self.neighbours {
            if neighbour.given().any(is_wanted)
                && let Ok(RecordState::Attached(record)) =
                    self.allocator.node.load(&neighbour.pod_holder.owner.key())
                && self.allocator.may_be_alive(&record.pod_holder)?
            {
                for key in record.given().filter(|key| is_wanted(key)) {
                    leases.push(Lease::for_pod(key, &record.pod_holder));
                }
            }
        }
        Ok(leases)
    }

    /// Takes over a Lease of this attachment's that its record does not know.
    pub async fn recover(&mut self, address_key: &AddressKey) -> Result<bool> {
        // An earlier ADD may have given the address to the pod, so a failure from here on must not free it.
        self.record.is_given |= !self.is_reserved(address_key);
        self.note(address_key, None);
        self.take(address_key).await
    }

    /// Creates the address's Lease, or adopts this attachment's own. Returns false if another holder has the address.
    pub async fn take(&mut self, address_key: &AddressKey) -> Result<bool> {
        if !self
            .neighbour_leases(|other| other == address_key)?
            .is_empty()
        {
            return Ok(false);
        }
        let mut is_in_doubt = self.is_reserved(address_key);
        if !is_in_doubt {
            self.note(address_key, None);
        }
        let outcome = self.save_and_write(address_key, &mut is_in_doubt).await;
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

    async fn save_and_write(
        &self,
        address_key: &AddressKey,
        is_in_doubt: &mut bool,
    ) -> Result<Option<Revision>> {
        self.allocator.node.save(&self.key, &self.record)?;
        let session = &self.allocator.session;
        let lease = Lease::for_pod(address_key, &self.record.pod_holder);
        loop {
            // Unless an earlier write is in doubt, a conflict is another holder's Lease, and is not worth a request.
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

    fn is_reserved(&self, address_key: &AddressKey) -> bool {
        self.record
            .reservations
            .iter()
            .any(|reservation| reservation.address_key == *address_key)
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
