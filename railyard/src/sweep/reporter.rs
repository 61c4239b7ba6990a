//! Turning the outcomes of sweeps into log lines, metrics and events.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::agent::Agent;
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
const STANDING: [Action; 4] = [
    Action::Kept,
    Action::Waiting,
    Action::Conflict,
    Action::Failed,
];

type Labels = [(&'static str, String); 2];

#[derive(Clone, Default)]
pub struct Metrics {
    changes: Family<Labels, Counter>,
    standing: Family<Labels, Gauge>,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "sweep_changes",
            "What sweeps did to addresses and VFs",
            metrics.changes.clone(),
        );
        registry.register(
            "sweep_findings",
            "What the last pass of each sweep left",
            metrics.standing.clone(),
        );
        metrics
    }
}

/// The outcomes of one kind of sweep.
pub struct Tally {
    sweep: &'static str,
    metrics: Metrics,
    events: Events,
    /// What stood after the last pass, and is not said again.
    told: HashSet<Outcome>,
    /// Since when each conflict has stood.
    conflicts: HashMap<Outcome, Instant>,
    /// The other holder may be about to decline the address, or be a dead pod that its node's next pass frees.
    timeout: Duration,
}

impl Tally {
    pub fn new(sweep: &'static str, agent: &Agent, metrics: &Metrics) -> Self {
        Self {
            sweep,
            metrics: metrics.clone(),
            events: Events::new(agent),
            told: HashSet::new(),
            conflicts: HashMap::new(),
            timeout: agent.interval * 3 / 2,
        }
    }

    pub fn has_conflict(&self) -> bool {
        !self.conflicts.is_empty()
    }

    /// Fails if a part of the pass did.
    pub async fn count(&mut self, outcomes: Vec<Outcome>) -> Result<()> {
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
        for action in STANDING {
            self.metrics
                .standing
                .get_or_create(&labels(action))
                .set(count(action).try_into()?);
        }
        self.told.retain(|told| outcomes.contains(told));
        self.conflicts
            .retain(|conflict, _| outcomes.contains(conflict));
        for outcome in outcomes
            .iter()
            .filter(|outcome| outcome.action != Action::Failed)
        {
            let is_early = outcome.action == Action::Conflict
                && self
                    .conflicts
                    .entry(outcome.clone())
                    .or_insert_with(Instant::now)
                    .elapsed()
                    < self.timeout;
            if !is_early
                && !self.told.contains(outcome)
                && self.tell(outcome).await
                && !outcome.action.is_change()
            {
                self.told.insert(outcome.clone());
            }
        }
        match outcomes
            .iter()
            .find(|outcome| outcome.action == Action::Failed)
        {
            Some(failure) => bail!("{}: {}", failure.subject, failure.note),
            None => Ok(()),
        }
    }

    /// False if it must be said again.
    async fn tell(&self, outcome: &Outcome) -> bool {
        log::log!(
            if outcome.action.is_fault() {
                log::Level::Warn
            } else {
                log::Level::Info
            },
            "{outcome}"
        );
        let Some(pod) = &outcome.victim else {
            return true;
        };
        let posted = self
            .events
            .warn(pod, "AddressConflict", &outcome.to_string())
            .await;
        posted
            .inspect_err(|failure| log::warn!("{failure:#}"))
            .is_ok()
    }
}
