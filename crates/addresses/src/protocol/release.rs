//! DEL and GC: freeing what the runtime says is gone.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result};
use model::{Attachment, ErrorKind, NetworkName, WithKind};
use sandbox::Owner;

use super::Allocator;
use crate::deadline::RetryPolicy;
use crate::lease::{Lease, PodHolder, Stored};
use crate::node::{AttachmentRecord, NodeState, RecordState, Reservation, Scope};
use crate::some_of;
use crate::store::{Query, Store};

/// What a DEL has learnt of its container's other attachments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Siblings {
    /// Each Lease of the container has a record, so a DEL that finds no record has nothing to free.
    Recorded,
    /// The container may have Leases without a record.
    Unknown,
}

impl<S: Store, P: RetryPolicy, N: NodeState> Allocator<'_, S, P, N> {
    /// Frees the attachment's addresses, whatever the config's ranges now are.
    ///
    /// If the store cannot be reached the record stays, as released, for [`Allocator::finish_released`].
    pub async fn del(&self, owner: &Owner) -> Result<Siblings> {
        let key = owner.key();
        let _guard = self.node.lock(&key).await?;
        match self.node.load(&key)? {
            RecordState::Attached(record) | RecordState::Released(record) => {
                let Err(error) = self.release_record(&key, &record).await else {
                    return Ok(Siblings::Unknown);
                };
                let kind = match ErrorKind::from_error(&error) {
                    kind if kind.is_transient() => kind,
                    _ => ErrorKind::TryLater,
                };
                return Err(error)
                    .context("the addresses stay held until a later call on this node")
                    .with_kind(kind);
            }
            // The runtime's own state was copied with the disk, and the pod may still run on the other node.
            RecordState::Foreign(_) => return Ok(Siblings::Unknown),
            RecordState::Missing | RecordState::Damaged | RecordState::InOtherStore => {}
        }
        let siblings = match self.free_unrecorded(owner).await {
            Ok(siblings) => siblings,
            // The ADD failed for the same reason. Failing the DEL too would keep the pod from ever being deleted.
            Err(error) if ErrorKind::from_error(&error) == ErrorKind::InvalidConfig => {
                log::warn!("no store to look in: {error:#}");
                Siblings::Unknown
            }
            Err(error) => {
                // The runtime may never ask again. A record with no sandbox makes a later call look by label.
                let pod_holder = self.node.identity().pod_holder(owner.clone(), None, None);
                self.node.save(
                    &key,
                    &AttachmentRecord {
                        pod_holder,
                        is_given: true,
                        reservations: Vec::new(),
                        device: None,
                    },
                )?;
                self.node.mark_released(&key)?;
                return Err(error);
            }
        };
        self.node.forget(&key).map(|()| siblings)
    }

    /// Frees Leases that were imported, or whose record is lost. Listing by node costs no more than by owner.
    async fn free_unrecorded(&self, owner: &Owner) -> Result<Siblings> {
        let identity = self.node.identity();
        let mut siblings = Siblings::Recorded;
        for stored in self.list_node_leases().await? {
            let other = match stored.lease.pod_holder() {
                Some(holder) if identity.owns(holder) => &holder.owner,
                _ => continue,
            };
            if other == owner {
                self.free(owner, &identity.name, vec![stored.into()])
                    .await?;
            } else if other.container_id == owner.container_id
                && !matches!(
                    self.node.load(&other.key()),
                    Ok(RecordState::Attached(_) | RecordState::Released(_))
                )
            {
                siblings = Siblings::Unknown;
            }
        }
        Ok(siblings)
    }

    /// Frees this node's addresses of `network`, except those of the `valid` attachments. Goes on past a failure.
    pub async fn gc(&self, network: &NetworkName, valid: &[Attachment]) -> Result<()> {
        let valid: HashSet<&Attachment> = valid.iter().collect();
        let is_stale =
            |owner: &Owner| owner.network == *network && !valid.contains(&owner.attachment());
        let mut failures = Vec::new();
        let mut recorded = BTreeSet::new();
        for key in self.node.keys(Scope::All)? {
            match self.node.load(&key) {
                Ok(RecordState::Attached(record) | RecordState::Released(record)) => {
                    _ = recorded.insert(record.pod_holder.owner)
                }
                Ok(_) => {}
                Err(error) => failures.push(error),
            }
        }
        for owner in recorded.iter().filter(|owner| is_stale(owner)) {
            failures.extend(self.del(owner).await.err());
        }
        for Stored { lease, revision } in self.list_node_leases().await? {
            // This runtime cannot speak for another machine that has had the node's name.
            if let Some(holder) = lease.pod_holder()
                && is_stale(&holder.owner)
                && self.node.identity().owns(holder)
                && let Err(error) = self.session.delete(&lease.address_key, &revision).await
            {
                failures.push(error);
            }
        }
        let Some(kind) = failures.first().map(ErrorKind::from_error) else {
            return Ok(());
        };
        Err(kind.error(some_of(failures.iter().map(|error| format!("{error:#}")))))
    }

    /// Finishes the DELs that could not reach the store, except those that another call is working on.
    pub async fn finish_released(&self) -> Result<()> {
        for key in self.node.keys(Scope::Released)? {
            if let Some(_guard) = self.node.try_lock(&key)?
                && let Ok(RecordState::Released(record)) = self.node.load(&key)
            {
                self.release_record(&key, &record).await?;
            }
        }
        Ok(())
    }

    /// Ends an attachment whose lock the caller holds.
    pub(super) async fn release_record(&self, key: &str, record: &AttachmentRecord) -> Result<()> {
        let PodHolder { owner, node, .. } = &record.pod_holder;
        self.node.mark_released(key)?;
        let is_whole =
            record.device.is_some() || self.node.identity().shares_boot_with(&record.pod_holder);
        let reservations = if is_whole {
            record.reservations.clone()
        } else {
            // A power cut may have cost the record its last writes.
            self.reservations_by_label(owner, node).await?
        };
        self.free(owner, node, reservations).await?;
        if let Some(device) = &record.device
            && let Err(error) = self.leave_device(device, owner)
        {
            // Until a later call has finished this, the released record says the same.
            log::debug!("{error:#}");
            return Ok(());
        }
        self.node.forget(key)
    }

    pub(super) async fn reservations_by_label(
        &self,
        owner: &Owner,
        node: &str,
    ) -> Result<Vec<Reservation>> {
        let mut leases = self.session.list(&Query::Owner(owner.clone())).await?;
        leases.retain(|stored| self.node.identity().holds(&stored.lease, owner, node));
        Ok(leases.into_iter().map(Reservation::from).collect())
    }

    async fn free(&self, owner: &Owner, node: &str, reservations: Vec<Reservation>) -> Result<()> {
        let is_own = |lease: &Lease| self.node.identity().holds(lease, owner, node);
        for reservation in reservations {
            self.session
                .delete_if(&reservation.address_key, reservation.revision, is_own)
                .await?;
        }
        Ok(())
    }
}
