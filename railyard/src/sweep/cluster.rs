//! The cluster sweep: freeing the addresses of a node that cannot sweep for itself.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use addresses::lease::{Revision, Stored};
use addresses::store::Deletion;
use anyhow::{Result, ensure};

use crate::cluster::holders::{self, NodeStanding, NodeSummary};
use crate::cluster::leases::{LeaseClient, LeaseEntry, deadline};
use crate::report::outcome::{Action, Outcome};

const OUT_OF_SERVICE: &str = "its pod is gone and its node is out of service";
const GONE: &str = "its node is gone";

#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// How long a pod must be gone, and its node tainted out-of-service, before its addresses are freed
    #[arg(long, default_value = "2m", value_name = "DURATION", value_parser = parse_grace)]
    pub grace: Duration,
    /// The same for a Node that is deleted, or that another machine has taken the name of
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = parse_grace)]
    deleted_node_grace: Duration,
}

fn parse_grace(text: &str) -> Result<Duration> {
    let grace = humantime::parse_duration(text)?;
    ensure!(grace <= Duration::from_hours(24), "use at most 24h");
    Ok(grace)
}

/// A taint's grace period runs on this process's own clock. A deleted Node's outlasts sweepers, so the Lease has it.
pub struct ClusterSweep {
    options: Options,
    is_dry_run: bool,
    tainted_since: HashMap<Revision, Instant>,
}

impl ClusterSweep {
    pub fn new(options: &Options, is_dry_run: bool) -> Self {
        Self {
            options: options.clone(),
            is_dry_run,
            tainted_since: HashMap::new(),
        }
    }

    /// Whether a Lease waits for a taint's grace period.
    pub fn is_timing(&self) -> bool {
        !self.tainted_since.is_empty()
    }

    /// `entries` are at least the Leases that are marked, have expired, or whose node is not in service.
    pub async fn run(
        &mut self,
        lease_client: &LeaseClient,
        entries: &[(LeaseEntry, NodeStanding)],
    ) -> Vec<Outcome> {
        let tainted = entries
            .iter()
            .filter(|(_, standing)| *standing == NodeStanding::OutOfService);
        let tainted: Vec<&Revision> = tainted.map(|(entry, _)| &entry.stored.revision).collect();
        self.tainted_since
            .retain(|revision, _| tainted.contains(&revision));
        let mut outcomes = Vec::new();
        for (entry, standing) in entries {
            let outcome = match standing {
                _ if entry.stored.lease.has_expired() => {
                    self.free(lease_client, entry, "its exclusion has expired")
                        .await
                }
                NodeStanding::InService => self.unmark(lease_client, entry).await,
                NodeStanding::OutOfService => self.of_tainted_node(lease_client, entry).await,
                NodeStanding::Deleted | NodeStanding::Replaced => {
                    self.of_lost_node(lease_client, entry, *standing).await
                }
            };
            let failed = |error| {
                Some(Outcome::from_lease(
                    &entry.stored.lease,
                    Action::Failed,
                    format!("{error:#}"),
                ))
            };
            outcomes.extend(outcome.unwrap_or_else(failed));
        }
        outcomes
    }

    async fn of_tainted_node(
        &mut self,
        lease_client: &LeaseClient,
        entry: &LeaseEntry,
    ) -> Result<Option<Outcome>> {
        let (Stored { lease, revision }, grace) = (&entry.stored, self.options.grace);
        let Some(pod_holder) = lease.pod_holder() else {
            return Ok(None);
        };
        let outcome = |action, note: &str| Ok(Some(Outcome::from_lease(lease, action, note)));
        let Some(pod) = holders::pod_of(pod_holder) else {
            return outcome(
                Action::Kept,
                "its node is out of service, but it names no pod: use `railyard ip release`",
            );
        };
        if holders::pod(&lease_client.client, pod).await?.is_some() {
            self.tainted_since.remove(revision);
            return outcome(
                Action::Kept,
                "its node is out of service, but its pod still exists",
            );
        }
        if self
            .tainted_since
            .entry(revision.clone())
            .or_insert_with(Instant::now)
            .elapsed()
            < grace
        {
            let note = format!(
                "{OUT_OF_SERVICE}: free after {}",
                humantime::format_duration(grace)
            );
            return outcome(Action::Waiting, &note);
        }
        self.tainted_since.remove(revision);
        if standing_now(lease_client, entry).await? != NodeStanding::OutOfService {
            return Ok(None);
        }
        self.free(lease_client, entry, OUT_OF_SERVICE).await
    }

    /// A marked Lease costs no request until its time has come.
    async fn of_lost_node(
        &self,
        lease_client: &LeaseClient,
        entry: &LeaseEntry,
        standing: NodeStanding,
    ) -> Result<Option<Outcome>> {
        let (lease, now) = (&entry.stored.lease, SystemTime::now());
        let due = entry.orphaned_since.unwrap_or(now) + self.options.deleted_node_grace;
        let waiting = |note: String| Ok(Some(Outcome::from_lease(lease, Action::Waiting, note)));
        let until_due = || {
            waiting(format!(
                "{GONE}: free at {}",
                humantime::format_rfc3339_seconds(due)
            ))
        };
        if entry.orphaned_since.is_some() && now < due {
            return until_due();
        }
        if let Some(pod_holder) = lease.pod_holder() {
            // Without a pod it may be of a machine that never was a Node.
            let Some(pod) = holders::pod_of(pod_holder) else {
                return Ok(None);
            };
            if holders::pod(&lease_client.client, pod).await?.is_some() {
                let is_deleted = standing == NodeStanding::Deleted;
                return if is_deleted {
                    waiting(format!("{GONE}, but its pod still exists"))
                } else {
                    Ok(None)
                };
            }
        }
        if standing_now(lease_client, entry).await? != standing {
            return Ok(None);
        }
        if now >= due {
            return self.free(lease_client, entry, GONE).await;
        }
        if !self.is_dry_run {
            lease_client.mark(entry, Some(now)).await?;
        }
        until_due()
    }

    async fn unmark(
        &self,
        lease_client: &LeaseClient,
        entry: &LeaseEntry,
    ) -> Result<Option<Outcome>> {
        if entry.orphaned_since.is_some() && !self.is_dry_run {
            lease_client.mark(entry, None).await?;
        }
        Ok(entry.orphaned_since.map(|_| {
            Outcome::from_lease(&entry.stored.lease, Action::Unchanged, "its node is back")
        }))
    }

    async fn free(
        &self,
        lease_client: &LeaseClient,
        entry: &LeaseEntry,
        why: &str,
    ) -> Result<Option<Outcome>> {
        let Stored { lease, revision } = &entry.stored;
        let is_freed = self.is_dry_run
            || lease_client
                .session(&deadline())
                .delete(&lease.address_key, revision)
                .await?
                == Deletion::Done;
        Ok(is_freed.then(|| Outcome::from_lease(lease, Action::Freed, why)))
    }
}

/// The list of nodes may be stale.
async fn standing_now(lease_client: &LeaseClient, entry: &LeaseEntry) -> Result<NodeStanding> {
    let node = holders::node(&lease_client.client, entry.node().unwrap_or_default()).await?;
    Ok(NodeStanding::from_lease(
        entry,
        node.map(NodeSummary::from_node).as_ref(),
    ))
}
