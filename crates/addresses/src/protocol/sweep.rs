//! The node's own sweep: freeing what its dead sandboxes held.

use anyhow::Result;

use super::Allocator;
use crate::deadline::Patience;
use crate::lease::{Lease, Stored, Tenant};
use crate::node::{Node, Noted, Scope, Verdict};
use crate::store::{Deletion, Query, Store};

/// What a sweep did.
#[derive(Debug, Default)]
pub struct Sweep {
    /// The Leases of dead sandboxes that it deleted.
    pub freed: Vec<Lease>,
    /// The Leases that it left because their sandboxes could not be judged, each with the reason.
    pub unknown: Vec<(Lease, String)>,
}

impl<S: Store, P: Patience, N: Node> Allocator<'_, S, P, N> {
    /// The Leases that name this node, each with what can be proven of its sandbox. Changes nothing.
    pub async fn survey(&self) -> Result<Vec<(Stored, Verdict)>> {
        // Leases first and sandboxes second: a sandbox exists before its Lease does, so no newborn looks dead.
        self.survey_of(
            self.session
                .list(&Query::Node(self.node.identity().name.clone()))
                .await?,
        )
    }

    fn survey_of(&self, leases: Vec<Stored>) -> Result<Vec<(Stored, Verdict)>> {
        let verdicts = self.judge(leases.iter().map(|stored| stored.lease.tenant()))?;
        Ok(leases.into_iter().zip(verdicts).collect())
    }

    /// Frees the Leases and records of this node's dead sandboxes, and finishes its unfinished DELs.
    ///
    /// It may run twice, or beside any other call.
    pub async fn sweep(&self) -> Result<Sweep> {
        self.sweep_surveyed(self.survey().await?).await
    }

    /// Those of some Leases, just read, that have expired, or are this node's with a sandbox gone or a DEL begun.
    pub(super) fn ended_among(&self, leases: &[Stored]) -> Result<Vec<(Stored, Verdict)>> {
        let of_this_node = |stored: &&Stored| {
            Query::Node(self.node.identity().name.clone()).matches(&stored.lease)
        };
        let is_released =
            |tenant: &Tenant| matches!(self.node.load(&tenant.owner.key()), Ok(Noted::Released(_)));
        let mut survey = self.survey_of(leases.iter().filter(of_this_node).cloned().collect())?;
        survey.retain(|(stored, verdict)| {
            *verdict == Verdict::Gone || stored.lease.tenant().is_some_and(is_released)
        });
        survey.extend(
            leases
                .iter()
                .filter(|it| it.lease.has_expired())
                .map(|it| (it.clone(), Verdict::Gone)),
        );
        Ok(survey)
    }

    /// Sweeps if that may free one of these Leases, and says whether it did so. It makes no list of its own.
    pub(super) async fn sweep_among(&self, leases: &[Stored]) -> Result<bool> {
        let ended = self.ended_among(leases)?;
        Ok(!ended.is_empty() && self.sweep_surveyed(ended).await.map(|_| true)?)
    }

    async fn sweep_surveyed(&self, survey: Vec<(Stored, Verdict)>) -> Result<Sweep> {
        let mut sweep = Sweep::default();
        for (Stored { lease, revision }, verdict) in survey {
            match verdict {
                Verdict::Alive => {}
                Verdict::Unknown(reason) => sweep.unknown.push((lease, reason)),
                // A Lease that has changed since may be a new sandbox's, so it is left for the next sweep.
                Verdict::Gone => {
                    if self.session.delete(&lease.slot, &revision).await? == Deletion::Done {
                        log::info!("freed {}: {} has ended", lease.slot.address, lease.holder);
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
        let notes: Vec<Option<Noted>> = keys.iter().map(|key| self.node.load(key).ok()).collect();
        let verdicts = self.judge(notes.iter().map(|noted| match noted {
            Some(Noted::Attached(record)) => Some(&record.tenant),
            _ => None,
        }))?;
        for ((key, noted), verdict) in keys.iter().zip(&notes).zip(verdicts) {
            let is_over = match noted {
                // Only a DEL writes a record with no sandbox, and was killed before it marked that as released.
                Some(Noted::Attached(record)) => {
                    verdict == Verdict::Gone || record.tenant.sandbox.is_none()
                }
                Some(Noted::Released(_) | Noted::Nothing) => true,
                // A damaged file tells a repeated ADD to look for its Leases.
                Some(Noted::Damaged | Noted::Elsewhere | Noted::Foreign(_)) | None => false,
            };
            if is_over
                && let Some(_guard) = self.node.try_lock(key)?
                && Some(self.node.load(key)?) == *noted
            {
                match noted {
                    Some(Noted::Attached(record) | Noted::Released(record)) => {
                        self.release_record(key, record).await?
                    }
                    _ => self.node.forget(key)?,
                }
            }
        }
        Ok(())
    }

    fn judge<'t>(&self, tenants: impl Iterator<Item = Option<&'t Tenant>>) -> Result<Vec<Verdict>> {
        let of_this_machine = |tenant: &&Tenant| self.node.identity().is_machine_of(tenant);
        let sandboxes: Vec<_> = tenants
            .map(|tenant| tenant.filter(of_this_machine)?.sandbox.as_ref())
            .collect();
        let mut verdicts = self
            .node
            .judge(&sandboxes.iter().copied().flatten().collect::<Vec<_>>())?
            .into_iter();
        let unknown = || Verdict::Unknown("it names no sandbox of this machine".into());
        Ok(sandboxes
            .iter()
            .map(|sandbox| {
                sandbox
                    .and_then(|_| verdicts.next())
                    .unwrap_or_else(unknown)
            })
            .collect())
    }
}
