//! The node's own sweep: freeing what its dead sandboxes held.

use anyhow::Result;

use super::Allocator;
use crate::deadline::RetryPolicy;
use crate::lease::{Lease, PodHolder, Stored};
use crate::node::{Liveness, NodeState, RecordState, Scope};
use crate::store::{Deletion, Query, Store};

/// What a sweep did.
#[derive(Debug, Default)]
pub struct Sweep {
    /// The Leases of dead sandboxes that it deleted.
    pub freed: Vec<Lease>,
    /// The Leases that it left because their sandboxes could not be judged, each with the reason.
    pub unknown: Vec<(Lease, String)>,
}

impl<S: Store, P: RetryPolicy, N: NodeState> Allocator<'_, S, P, N> {
    /// The Leases that name this node, each with what can be proven of its sandbox. Changes nothing.
    pub async fn list_with_liveness(&self) -> Result<Vec<(Stored, Liveness)>> {
        // Leases first and sandboxes second: a sandbox exists before its Lease does, so no newborn looks dead.
        self.with_liveness(
            self.session
                .list(&Query::Node(self.node.identity().name.clone()))
                .await?,
        )
    }

    fn with_liveness(&self, leases: Vec<Stored>) -> Result<Vec<(Stored, Liveness)>> {
        let states =
            self.liveness_of_holders(leases.iter().map(|stored| stored.lease.pod_holder()))?;
        Ok(leases.into_iter().zip(states).collect())
    }

    /// Frees the Leases and records of this node's dead sandboxes, and finishes its unfinished DELs.
    ///
    /// It may run twice, or beside any other call.
    pub async fn sweep(&self) -> Result<Sweep> {
        self.sweep_leases(self.list_with_liveness().await?).await
    }

    /// Those of some Leases, just read, that have expired, or are this node's with a sandbox gone or a DEL begun.
    pub(super) fn ended_among(&self, leases: &[Stored]) -> Result<Vec<(Stored, Liveness)>> {
        let of_this_node = |stored: &&Stored| {
            Query::Node(self.node.identity().name.clone()).matches(&stored.lease)
        };
        let is_released = |pod_holder: &PodHolder| {
            matches!(
                self.node.load(&pod_holder.owner.key()),
                Ok(RecordState::Released(_))
            )
        };
        let mut survey =
            self.with_liveness(leases.iter().filter(of_this_node).cloned().collect())?;
        survey.retain(|(stored, liveness)| {
            *liveness == Liveness::Gone || stored.lease.pod_holder().is_some_and(is_released)
        });
        survey.extend(
            leases
                .iter()
                .filter(|it| it.lease.has_expired())
                .map(|it| (it.clone(), Liveness::Gone)),
        );
        Ok(survey)
    }

    /// Sweeps if that may free one of these Leases, and says whether it did so. It makes no list of its own.
    pub(super) async fn sweep_among(&self, leases: &[Stored]) -> Result<bool> {
        let ended = self.ended_among(leases)?;
        Ok(!ended.is_empty() && self.sweep_leases(ended).await.map(|_| true)?)
    }

    async fn sweep_leases(&self, survey: Vec<(Stored, Liveness)>) -> Result<Sweep> {
        let mut sweep = Sweep::default();
        for (Stored { lease, revision }, liveness) in survey {
            match liveness {
                Liveness::Alive => {}
                Liveness::Unknown(reason) => sweep.unknown.push((lease, reason)),
                // A Lease that has changed since may be a new sandbox's, so it is left for the next sweep.
                Liveness::Gone => {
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
        let notes: Vec<Option<RecordState>> =
            keys.iter().map(|key| self.node.load(key).ok()).collect();
        let states = self.liveness_of_holders(notes.iter().map(|state| match state {
            Some(RecordState::Attached(record)) => Some(&record.pod_holder),
            _ => None,
        }))?;
        for ((key, state), liveness) in keys.iter().zip(&notes).zip(states) {
            let is_over = match state {
                // Only a DEL writes a record with no sandbox, and was killed before it marked that as released.
                Some(RecordState::Attached(record)) => {
                    liveness == Liveness::Gone || record.pod_holder.sandbox.is_none()
                }
                Some(RecordState::Released(_) | RecordState::Missing) => true,
                // A damaged file tells a repeated ADD to look for its Leases.
                Some(
                    RecordState::Damaged | RecordState::InOtherStore | RecordState::Foreign(_),
                )
                | None => false,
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
    ) -> Result<Vec<Liveness>> {
        let for_this_machine =
            |pod_holder: &&PodHolder| self.node.identity().is_machine_of(pod_holder);
        let sandboxes: Vec<_> = pod_holders
            .map(|pod_holder| pod_holder.filter(for_this_machine)?.sandbox.as_ref())
            .collect();
        let mut states = self
            .node
            .liveness(&sandboxes.iter().copied().flatten().collect::<Vec<_>>())?
            .into_iter();
        let unknown = || Liveness::Unknown("it names no sandbox of this machine".into());
        Ok(sandboxes
            .iter()
            .map(|sandbox| sandbox.and_then(|_| states.next()).unwrap_or_else(unknown))
            .collect())
    }
}
