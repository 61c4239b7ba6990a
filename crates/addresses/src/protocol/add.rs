//! ADD: resuming the attachment's record, taking its addresses, and undoing a failure.

use std::net::IpAddr;

use anyhow::Result;
use model::ErrorKind;

use super::Allocator;
use super::reserve::RunningAdd;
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
        let mut neighbours = self.node.attached()?;
        neighbours.retain(|other| other.pod_holder.owner != pod_holder.owner);
        let mut add = RunningAdd {
            allocator: self,
            key,
            record,
            neighbours,
        };
        let outcome = add.take_all(space, wants).await;
        if outcome.is_err() && !add.record.is_given {
            self.session.retry_policy.start_undo();
            if let Err(error) = self.release_record(&add.key, &add.record).await {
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
        let mut record = AttachmentRecord {
            pod_holder: pod_holder.clone(),
            is_given: false,
            reservations: Vec::new(),
        };
        match self.node.load(key)? {
            RecordState::Missing | RecordState::Foreign(_) => {}
            // The Leases bear the name that the node had when they were made.
            RecordState::Attached(earlier) => {
                record.pod_holder.node = earlier.pod_holder.node;
                record.is_given = earlier.is_given;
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
