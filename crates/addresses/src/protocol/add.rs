//! ADD: which addresses to try, in which order, and when a range is exhausted.

use std::net::IpAddr;
use std::slice;

use anyhow::Result;
use model::ErrorKind;
use sandbox::digest;

use super::Allocator;
use super::inspect::exhausted_message;
use super::reserve::Allocation;
use crate::deadline::RetryPolicy;
use crate::lease::{AddressKey, Lease, PodHolder};
use crate::node::{AttachmentRecord, NodeState, RecordState};
use crate::plan::{Pool, Want};
use crate::set::AddressSet;
use crate::store::Store;

/// Tries before the first glance. That costs the server a scan of the namespace, so it is kept for crowded ranges.
const BLIND_TRIES: usize = 4;
/// Glances before the first list, which reads every Lease whole, but cannot be stale.
const CACHED_LISTS: usize = 3;
/// Tries among the addresses that a glance or a list showed free, before that counts as stale.
const TRIES_PER_LIST: usize = 4;

impl<S: Store, P: RetryPolicy, N: NodeState> Allocator<'_, S, P, N> {
    /// Gives the tenant an address of `space` for each want, in order: the same ones if it already has them.
    ///
    /// A failure keeps nothing, unless an earlier ADD succeeded: the pod may be using what that one gave.
    pub async fn add(
        &self,
        pod_holder: &PodHolder,
        space: &str,
        wants: &[Want],
    ) -> Result<Vec<IpAddr>> {
        let key = pod_holder.owner.key();
        let _guard = self.node.lock(&key).await?;
        let record = self.record_to_resume(&key, pod_holder).await?;
        let mut neighbours = self.node.attached()?;
        neighbours.retain(|other| other.pod_holder.owner != pod_holder.owner);
        let mut allocation = Allocation {
            allocator: self,
            key,
            record,
            neighbours,
        };
        let outcome = allocation.take_all(space, wants).await;
        if outcome.is_err() && !allocation.record.is_given {
            self.session.retry_policy.start_undo();
            if let Err(error) = self
                .release_record(&allocation.key, &allocation.record)
                .await
            {
                log::warn!(
                    "a later call will free what the failed ADD of {pod_holder} may hold: {error:#}"
                );
            }
        }
        outcome
    }

    async fn record_to_resume(
        &self,
        key: &str,
        pod_holder: &PodHolder,
    ) -> Result<AttachmentRecord> {
        let (node, is_given, reservations) = match self.node.load(key)? {
            RecordState::Missing | RecordState::Foreign(_) => {
                (pod_holder.node.clone(), false, Vec::new())
            }
            // Its Leases bear the name that the node had when they were made.
            RecordState::Attached(record) => {
                (record.pod_holder.node, record.is_given, record.reservations)
            }
            RecordState::Released(record) => (record.pod_holder.node, false, record.reservations),
            RecordState::Damaged => {
                let reservations = self
                    .reservations_by_label(&pod_holder.owner, &pod_holder.node)
                    .await?;
                (
                    pod_holder.node.clone(),
                    !reservations.is_empty(),
                    reservations,
                )
            }
            RecordState::InOtherStore => {
                let message = format!(
                    "{} has addresses in another store: send DEL, then try again",
                    pod_holder.owner
                );
                return Err(ErrorKind::TryLater.error(message));
            }
        };
        Ok(AttachmentRecord {
            pod_holder: PodHolder {
                node,
                ..pod_holder.clone()
            },
            is_given,
            reservations,
        })
    }
}

/// Places in a range that depend on the pod's name, so that a burst spreads out and a replaced pod starts alike.
struct AddressPicker {
    seed: String,
    count: u64,
}

impl AddressPicker {
    fn for_holder(pod_holder: &PodHolder) -> Self {
        Self {
            seed: pod_holder.to_string(),
            count: 0,
        }
    }

    fn next_in(&mut self, set: &AddressSet) -> Option<IpAddr> {
        self.count += 1;
        set.pick(digest(&[&self.seed, &self.count.to_string()]))
    }
}

impl<S: Store, P: RetryPolicy, N: NodeState> Allocation<'_, S, P, N> {
    async fn take_all(&mut self, space: &str, wants: &[Want]) -> Result<Vec<IpAddr>> {
        let mut given = Vec::new();
        for Want { pool, requested } in wants {
            given.push(match *requested {
                Some(address) => {
                    self.take_requested(&AddressKey::new(space, address))
                        .await?
                }
                None => self.take_any(space, pool, &given).await?,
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
        let taken = |Lease {
                         address_key,
                         holder,
                         ..
                     }: Lease| {
            Err(ErrorKind::AddressTaken.error(format_args!(
                "the requested address {} is held by {holder}: request another, or free that one",
                address_key.address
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

    async fn take_any(&mut self, space: &str, pool: &Pool, given: &[IpAddr]) -> Result<IpAddr> {
        let open = pool.usable.without(given.iter().copied());
        let state = self.recorded_in(space, pool, given);
        for &address in &state {
            if self.take(&AddressKey::new(space, address)).await? {
                return Ok(address);
            }
        }
        let mut picker = AddressPicker::for_holder(&self.record.pod_holder);
        let mut refused = state;
        let mut taken = self
            .try_some(
                space,
                open.without(refused.clone()),
                BLIND_TRIES,
                &mut picker,
                &mut refused,
            )
            .await?;
        if taken.is_none() {
            taken = self
                .try_cached(space, &open, &mut picker, &mut refused)
                .await?;
        }
        match taken {
            Some(address) => Ok(address),
            None => self.take_listed(space, pool, &open, picker, refused).await,
        }
    }

    /// The record's addresses for this pool: certain ones first, and of the uncertain ones the latest.
    fn recorded_in(&self, space: &str, pool: &Pool, given: &[IpAddr]) -> Vec<IpAddr> {
        let reservations = self
            .record
            .reservations
            .iter()
            .filter(|reservation| reservation.address_key.space == space);
        let (certain, uncertain): (Vec<_>, Vec<_>) =
            reservations.partition(|reservation| reservation.revision.is_some());
        let (usable, unusable): (Vec<_>, Vec<_>) = certain
            .iter()
            .map(|reservation| reservation.address_key.address)
            .partition(|&address| pool.usable.contains(address));
        // A pod keeps an address that the config has excluded since.
        let in_use = unusable
            .into_iter()
            .filter(|&address| self.record.is_given && pool.subnet.contains(address));
        let uncertain = uncertain
            .iter()
            .rev()
            .map(|reservation| reservation.address_key.address);
        let uncertain = uncertain.filter(|&address| pool.usable.contains(address));
        usable
            .into_iter()
            .chain(in_use)
            .chain(uncertain)
            .filter(|address| !given.contains(address))
            .collect()
    }

    async fn try_some(
        &mut self,
        space: &str,
        mut candidates: AddressSet,
        tries: usize,
        picker: &mut AddressPicker,
        refused: &mut Vec<IpAddr>,
    ) -> Result<Option<IpAddr>> {
        for _ in 0..tries {
            let Some(address) = picker.next_in(&candidates) else {
                break;
            };
            if self.take(&AddressKey::new(space, address)).await? {
                return Ok(Some(address));
            }
            refused.push(address);
            candidates = candidates.without([address]);
        }
        Ok(None)
    }

    /// A glance only aims the tries: a wrong one costs requests, and decides nothing.
    async fn try_cached(
        &mut self,
        space: &str,
        open: &AddressSet,
        picker: &mut AddressPicker,
        refused: &mut Vec<IpAddr>,
    ) -> Result<Option<IpAddr>> {
        for _ in 0..CACHED_LISTS {
            let untried = open.without(refused.iter().copied());
            let Some(extent) = untried.extent() else {
                break;
            };
            let Some(taken) = self.allocator.session.list_cached(space, extent).await? else {
                break;
            };
            let free = untried.without(taken);
            if free.is_empty() {
                break;
            }
            if let Some(address) = self
                .try_some(space, free, TRIES_PER_LIST, picker, refused)
                .await?
            {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }

    async fn take_listed(
        &mut self,
        space: &str,
        pool: &Pool,
        open: &AddressSet,
        mut picker: AddressPicker,
        mut refused: Vec<IpAddr>,
    ) -> Result<IpAddr> {
        let mut unlisted: Vec<Lease> = Vec::new();
        let mut has_swept = false;
        loop {
            let listed = self.allocator.session.leases_in(space, pool).await?;
            let mut leases: Vec<Lease> = listed.iter().map(|stored| stored.lease.clone()).collect();
            if let Some(own) = leases
                .iter()
                .find(|lease| self.is_own(lease) && open.contains(lease.address_key.address))
                && self.recover(&own.address_key).await?
            {
                return Ok(own.address_key.address);
            }
            let without_lease = open.without(
                leases
                    .iter()
                    .chain(&unlisted)
                    .map(|lease| lease.address_key.address),
            );
            let lost = self.neighbour_leases(|address_key| {
                address_key.space == space && without_lease.contains(address_key.address)
            })?;
            let free = without_lease.without(lost.iter().map(|lease| lease.address_key.address));
            leases.extend(lost);
            if free.is_empty() {
                if has_swept || !self.allocator.sweep_among(&listed).await? {
                    leases.append(&mut unlisted);
                    return Err(ErrorKind::Exhausted.error(exhausted_message(pool, &leases)));
                }
                // Listed again even if this sweep has freed nothing: another call's may have.
                has_swept = true;
                continue;
            }
            let earlier = refused.len();
            if let Some(address) = self
                .try_some(space, free, TRIES_PER_LIST, &mut picker, &mut refused)
                .await?
            {
                return Ok(address);
            }
            // A Lease that was made by hand has no labels, so it refuses every create and is in no list.
            let (before, now) = refused.split_at(earlier);
            for &address in now.iter().filter(|address| before.contains(address)) {
                let stored = self
                    .allocator
                    .session
                    .get(&AddressKey::new(space, address))
                    .await?;
                unlisted.extend(
                    stored
                        .map(|stored| stored.lease)
                        .filter(|lease| lease.pod_holder().is_none()),
                );
            }
        }
    }
}
