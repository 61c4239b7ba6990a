//! Turning the outcomes of sweeps into log lines, metrics and events.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::cluster::events::Events;
use crate::report::outcome::{Action, Outcome};

const CHANGES: [Action; 6] = [
    Action::Freed,
    Action::Restored,
    Action::Recreated,
    Action::Recorded,
    Action::Excluded,
    Action::Identified,
];
const FINDINGS: [Action; 4] = [
    Action::Kept,
    Action::Waiting,
    Action::Conflict,
    Action::Failed,
];

type SweepLabels = [(&'static str, String); 2];

#[derive(Clone, Default)]
pub struct SweepMetrics {
    changes: Family<SweepLabels, Counter>,
    findings: Family<SweepLabels, Gauge>,
}

impl SweepMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "sweep_changes",
            "What sweeps did to addresses and VFs",
            metrics.changes.clone(),
        );
        registry.register(
            "sweep_findings",
            "What the last run of each sweep left",
            metrics.findings.clone(),
        );
        metrics
    }
}

/// Reports the runs of the node's sweep, or of the cluster's.
pub struct SweepReporter {
    sweep: &'static str,
    metrics: SweepMetrics,
    events: Events,
    /// The last run's findings that are in the log already.
    reported: HashSet<Outcome>,
    /// When each conflict was first found.
    conflicts: HashMap<Outcome, Instant>,
    /// How long a conflict goes unreported: the other holder may be about to decline the address, or be a dead pod
    /// whose Lease its own node's next sweep frees.
    conflict_grace: Duration,
}

impl SweepReporter {
    pub fn new(
        sweep: &'static str,
        metrics: SweepMetrics,
        events: Events,
        interval: Duration,
    ) -> Self {
        Self {
            sweep,
            metrics,
            events,
            reported: HashSet::new(),
            conflicts: HashMap::new(),
            conflict_grace: interval * 3 / 2,
        }
    }

    pub fn has_conflict(&self) -> bool {
        !self.conflicts.is_empty()
    }

    /// Fails if a part of the sweep failed.
    pub async fn report(&mut self, outcomes: Vec<Outcome>) -> Result<()> {
        let labels = |action: Action| {
            [
                ("sweep", self.sweep.to_owned()),
                ("action", action.to_string()),
            ]
        };
        let count = |action| {
            outcomes
                .iter()
                .filter(|outcome| outcome.action == action)
                .count()
        };
        for action in CHANGES {
            self.metrics
                .changes
                .get_or_create(&labels(action))
                .inc_by(count(action) as u64);
        }
        for action in FINDINGS {
            self.metrics
                .findings
                .get_or_create(&labels(action))
                .set(count(action).try_into()?);
        }
        self.reported.retain(|reported| outcomes.contains(reported));
        self.conflicts
            .retain(|conflict, _| outcomes.contains(conflict));
        let (failures, others): (Vec<_>, Vec<_>) = outcomes
            .into_iter()
            .partition(|outcome| outcome.action == Action::Failed);
        for outcome in others {
            if outcome.action == Action::Conflict {
                let since = self
                    .conflicts
                    .entry(outcome.clone())
                    .or_insert_with(Instant::now);
                if since.elapsed() < self.conflict_grace {
                    continue;
                }
            }
            if self.reported.contains(&outcome) {
                continue;
            }
            match self.announce(&outcome).await {
                Ok(()) if outcome.action.is_change() => {}
                Ok(()) => _ = self.reported.insert(outcome),
                // The next run posts the event again.
                Err(failure) => log::warn!("{failure:#}"),
            }
        }
        match failures.first() {
            Some(failure) => bail!("{}: {}", failure.subject, failure.note),
            None => Ok(()),
        }
    }

    /// Logs an outcome, and posts its event.
    async fn announce(&self, outcome: &Outcome) -> Result<()> {
        if outcome.action.is_fault() {
            log::warn!("{outcome}");
        } else {
            log::info!("{outcome}");
        }
        if let Some(pod) = &outcome.pod_to_notify {
            self.events
                .warn_pod(pod, "AddressConflict", &outcome.to_string())
                .await?;
        }
        Ok(())
    }
}
