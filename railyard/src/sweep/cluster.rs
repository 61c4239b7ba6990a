//! The cluster sweep: freeing the addresses of a node that cannot sweep for itself.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use addresses::lease::{Revision, Stored};
use addresses::store::Deletion;
use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;

use crate::ip::ledger::{Entry, Ledger, deadline};
use crate::ip::outcome::{Action, Outcome};
use crate::ip::presence;

const WHY: &str = "its pod is gone and its node is out of service";

#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// How long a pod must be gone, and its node tainted out-of-service, before its addresses are freed
    #[arg(long, default_value = "2m", value_name = "DURATION", value_parser = parse_grace)]
    pub grace: Duration,
}

fn parse_grace(text: &str) -> Result<Duration> {
    let grace = humantime::parse_duration(text)?;
    ensure!(grace <= Duration::from_hours(24), "use at most 24h");
    Ok(grace)
}

pub fn name_if_dead(node: Node) -> Option<String> {
    presence::is_out_of_service(&node).then_some(node.metadata.name).flatten()
}

/// The grace period runs on this process's own clock, from when it first saw both conditions hold.
pub struct ClusterSweep {
    grace: Duration,
    is_dry_run: bool,
    orphaned_since: HashMap<Revision, Instant>,
}

impl ClusterSweep {
    pub fn new(options: &Options, is_dry_run: bool) -> Self {
        Self { grace: options.grace, is_dry_run, orphaned_since: HashMap::new() }
    }

    /// `entries` are all the Leases of the nodes that are out of service. The clock of any other is reset.
    pub async fn pass(&mut self, ledger: &Ledger, entries: &[Entry]) -> Vec<Outcome> {
        self.orphaned_since.retain(|revision, _| entries.iter().any(|entry| entry.stored.revision == *revision));
        let mut outcomes = Vec::new();
        for Entry { stored, .. } in entries {
            let failed = |error| Some(Outcome::of(&stored.lease, Action::Failed, format!("{error:#}")));
            outcomes.extend(self.judge(ledger, stored).await.unwrap_or_else(failed));
        }
        outcomes
    }

    async fn judge(&mut self, ledger: &Ledger, Stored { lease, revision }: &Stored) -> Result<Option<Outcome>> {
        let Some(tenant) = lease.tenant() else { return Ok(None) };
        let outcome = |action, note: &str| Ok(Some(Outcome::of(lease, action, note)));
        let Some(pod) = tenant.pod.as_ref().filter(|pod| !pod.namespace.is_empty()) else {
            return outcome(Action::Kept, "its node is out of service, but it names no pod: use `railyard ip release`");
        };
        if presence::pod(&ledger.client, pod).await?.is_some() {
            self.orphaned_since.remove(revision);
            return outcome(Action::Kept, "its node is out of service, but its pod still exists");
        }
        if self.orphaned_since.entry(revision.clone()).or_insert_with(Instant::now).elapsed() < self.grace {
            return outcome(Action::Waiting, &format!("{WHY}: free after {}", humantime::format_duration(self.grace)));
        }
        // The list of nodes may be stale.
        if !presence::node(&ledger.client, &tenant.node).await?.as_ref().is_some_and(presence::is_out_of_service) {
            self.orphaned_since.remove(revision);
            return Ok(None);
        }
        if self.is_dry_run || ledger.session(&deadline()).delete(&lease.slot, revision).await? == Deletion::Done {
            return outcome(Action::Freed, WHY);
        }
        Ok(None)
    }
}
