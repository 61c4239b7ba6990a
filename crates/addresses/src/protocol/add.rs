//! ADD: resuming the attachment's record, taking its addresses, and undoing a failure.

use std::net::IpAddr;

use anyhow::Result;
use model::ErrorKind;

use super::Allocator;
use super::search::Effort;
use super::take::RunningAdd;
use crate::deadline::RetryPolicy;
use crate::lease::PodHolder;
use crate::node::{AttachmentRecord, NodeState, RecordState};
use crate::plan::Want;
use crate::store::Store;

impl<S: Store, P: RetryPolicy, N: NodeState> Allocator<'_, S, P, N> {
    /// Gives the holder an address of `space` for each want, in order. A repeated call gives the same addresses.
    ///
    /// A failure keeps nothing, unless an earlier ADD succeeded: the pod may be using what that ADD gave.
    pub async fn add(
        &self,
        pod_holder: &PodHolder,
        space: &str,
        wants: &[Want],
    ) -> Result<Vec<IpAddr>> {
        let key = pod_holder.owner.key();
        let _guard = self.node.lock(&key).await?;
        let record = self.record_to_resume(&key, pod_holder).await?;
        self.add_for_pod(&key, record, space, wants).await
    }

    /// Takes Leases in the attachment's own name. The caller holds its lock.
    pub(super) async fn add_for_pod(
        &self,
        key: &str,
        mut record: AttachmentRecord,
        space: &str,
        wants: &[Want],
    ) -> Result<Vec<IpAddr>> {
        let taken = RunningAdd::start(self, &mut record)?
            .take_all(space, wants, Effort::Exhaustive)
            .await;
        let outcome = taken.and_then(|given| {
            let done = AttachmentRecord {
                is_given: true,
                ..record.clone()
            };
            self.node.save(key, &done).map(|()| given)
        });
        if outcome.is_err() && !record.is_given {
            self.session.retry_policy.start_undo();
            if let Err(error) = self.release_record(key, &record).await {
                log::warn!(
                    "a later call will free what the failed ADD of {} may hold: {error:#}",
                    record.pod_holder
                );
            }
        }
        outcome
    }

    pub(super) async fn record_to_resume(
        &self,
        key: &str,
        pod_holder: &PodHolder,
    ) -> Result<AttachmentRecord> {
        let mut record = AttachmentRecord {
            pod_holder: pod_holder.clone(),
            is_given: false,
            reservations: Vec::new(),
            device: None,
        };
        match self.node.load(key)? {
            RecordState::Missing | RecordState::Foreign(_) => {}
            // The Leases bear the name that the node had when they were made.
            RecordState::Attached(earlier) => {
                record.pod_holder.node = earlier.pod_holder.node;
                record.is_given = earlier.is_given;
                record.device = earlier.device;
                record.reservations = earlier.reservations;
            }
            RecordState::Released(earlier) => {
                record.pod_holder.node = earlier.pod_holder.node;
                record.reservations = earlier.reservations;
            }
            RecordState::Damaged => {
                record.reservations = self
                    .reservations_by_label(&pod_holder.owner, &pod_holder.node)
                    .await?;
                record.is_given = !record.reservations.is_empty();
            }
            RecordState::InOtherStore => {
                let message = format!(
                    "{} has addresses in another store: send DEL, then try again",
                    pod_holder.owner
                );
                return Err(ErrorKind::TryLater.error(message));
            }
        }
        Ok(record)
    }
}
