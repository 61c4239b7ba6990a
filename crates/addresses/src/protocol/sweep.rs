//! The node's own sweep: freeing what its dead sandboxes held.

use anyhow::Result;

use super::Allocator;
use crate::deadline::RetryPolicy;
use crate::lease::{Lease, PodHolder, Stored};
use crate::node::{NodeState, RecordState, SandboxState, Scope};
use crate::store::{Deletion, Query, Store};

/// What a sweep did.
#[derive(Debug, Default)]
pub struct Sweep {
    /// The Leases of dead sandboxes, now deleted.
    pub freed: Vec<Lease>,
    /// The Leases that were left because their sandboxes' liveness is unknown, each with the reason.
    pub unknown: Vec<(Lease, String)>,
}

impl<S: Store, P: RetryPolicy, N: NodeState> Allocator<'_, S, P, N> {
    /// The Leases of this node's pods, each with what can be proven of its sandbox. Changes nothing.
    pub async fn list_with_liveness(&self) -> Result<Vec<(Stored, SandboxState)>> {
        // Leases first and sandboxes second: a sandbox exists before its Lease does, so no new sandbox looks dead.
        let mut leases = self.list_node_leases().await?;
        leases.retain(|stored| stored.lease.pod_holder().is_some());
        self.with_liveness(leases)
    }

    pub(super) async fn list_node_leases(&self) -> Result<Vec<Stored>> {
        self.session.list(&self.node_query()).await
    }

    fn node_query(&self) -> Query {
        Query::Node(self.node.identity().name.clone())
    }

    fn with_liveness(&self, leases: Vec<Stored>) -> Result<Vec<(Stored, SandboxState)>> {
        let states =
            self.liveness_of_holders(leases.iter().map(|stored| stored.lease.pod_holder()))?;
        Ok(leases.into_iter().zip(states).collect())
    }

    /// Frees the Leases and records of this node's dead sandboxes, and finishes its unfinished DELs.
    ///
    /// A sweep may run twice, or beside any other call.
    pub async fn sweep(&self) -> Result<Sweep> {
        self.sweep_leases(self.list_with_liveness().await?).await
    }

    /// Picks from freshly read Leases those that have expired, or are this node's with a sandbox gone or a DEL begun.
    pub(super) fn ended_among(&self, leases: &[Stored]) -> Result<Vec<(Stored, SandboxState)>> {
        let query = self.node_query();
        let on_this_node = leases.iter().filter(|stored| query.matches(&stored.lease));
        let is_released = |pod_holder: &PodHolder| {
            matches!(
                self.node.load(&pod_holder.owner.key()),
                Ok(RecordState::Released(_))
            )
        };
        let mut ended = self.with_liveness(on_this_node.cloned().collect())?;
        ended.retain(|(stored, liveness)| {
            *liveness == SandboxState::Gone || stored.lease.pod_holder().is_some_and(is_released)
        });
        for stored in leases {
            if stored.lease.has_expired() {
                ended.push((stored.clone(), SandboxState::Gone));
            }
        }
        Ok(ended)
    }

    /// Sweeps these Leases if any has ended, without a new list. Returns whether a sweep ran.
    pub(super) async fn sweep_among(&self, leases: &[Stored]) -> Result<bool> {
        let ended = self.ended_among(leases)?;
        if ended.is_empty() {
            return Ok(false);
        }
        self.sweep_leases(ended).await?;
        Ok(true)
    }

    async fn sweep_leases(&self, leases: Vec<(Stored, SandboxState)>) -> Result<Sweep> {
        let mut sweep = Sweep::default();
        for (Stored { lease, revision }, liveness) in leases {
            match liveness {
                SandboxState::Alive => {}
                SandboxState::Unknown(reason) => sweep.unknown.push((lease, reason)),
                // A Lease that has changed since may be a new sandbox's, and is left for the next sweep.
                SandboxState::Gone => {
                    if self.session.delete(&lease.address_key, &revision).await? == Deletion::Done {
                        log::info!(
                            "freed {}: {} has ended",
                            lease.address_key.address,
                            lease.holder
                        );
                        sweep.freed.push(lease);
                    }
                }
            }
        }
        self.sweep_records().await?;
        Ok(sweep)
    }

    async fn sweep_records(&self) -> Result<()> {
        let keys = self.node.keys(Scope::All)?;
        // Read without their locks, so that no live pod's call waits for a sweep.
        let records: Vec<Option<RecordState>> =
            keys.iter().map(|key| self.node.load(key).ok()).collect();
        let states = self.liveness_of_holders(records.iter().map(|state| match state {
            Some(RecordState::Attached(record)) => Some(&record.pod_holder),
            _ => None,
        }))?;
        for ((key, state), liveness) in keys.iter().zip(&records).zip(states) {
            let is_over = match state {
                // Only a DEL writes a record with no sandbox, and was killed before marking the record as released.
                Some(RecordState::Attached(record)) => {
                    liveness == SandboxState::Gone || record.pod_holder.sandbox.is_none()
                }
                Some(RecordState::Released(_) | RecordState::Missing) => true,
                // A damaged file stays, because it tells a repeated ADD to look for its Leases.
                _ => false,
            };
            if is_over
                && let Some(_guard) = self.node.try_lock(key)?
                && Some(self.node.load(key)?) == *state
            {
                match state {
                    Some(RecordState::Attached(record) | RecordState::Released(record)) => {
                        self.release_record(key, record).await?
                    }
                    _ => self.node.forget(key)?,
                }
            }
        }
        Ok(())
    }

    fn liveness_of_holders<'t>(
        &self,
        pod_holders: impl Iterator<Item = Option<&'t PodHolder>>,
    ) -> Result<Vec<SandboxState>> {
        let identity = self.node.identity();
        let sandboxes: Vec<_> = pod_holders
            .map(|pod_holder| {
                pod_holder
                    .filter(|holder| identity.is_machine_of(holder))?
                    .sandbox
                    .as_ref()
            })
            .collect();
        let mut states = self
            .node
            .liveness(&sandboxes.iter().copied().flatten().collect::<Vec<_>>())?
            .into_iter();
        let unknown = || SandboxState::Unknown("it names no sandbox of this machine".into());
        Ok(sandboxes
            .iter()
            .map(|sandbox| sandbox.and_then(|_| states.next()).unwrap_or_else(unknown))
            .collect())
    }
}
