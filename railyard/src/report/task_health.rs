//! How the last run of each periodic task went, for the log, the metrics and the health endpoints.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use tokio::sync::watch::Sender;

struct LastRun {
    ended: Instant,
    failure: Option<String>,
    /// How long the next run's end may take before the task counts as stuck.
    stuck_after: Duration,
}

/// The last run of every task. Clones share their state.
#[derive(Clone, Default)]
pub struct TaskHealth {
    last_runs: Sender<BTreeMap<&'static str, LastRun>>,
    runs: Family<[(&'static str, &'static str); 2], Counter>,
}

impl TaskHealth {
    pub fn register(registry: &mut Registry) -> Self {
        let health = Self::default();
        let help = "The runs of each periodic task, by outcome";
        registry.register("duty_passes", help, health.runs.clone());
        health
    }

    /// Adds a task, which counts as failing until its first run has succeeded.
    pub fn add(&self, task: &'static str, stuck_after: Duration) {
        let not_yet = LastRun {
            ended: Instant::now(),
            failure: Some("its first run has not ended".into()),
            stuck_after,
        };
        self.last_runs
            .send_modify(|last_runs| _ = last_runs.insert(task, not_yet));
    }

    pub fn record(&self, task: &'static str, outcome: &Result<()>) {
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let mut earlier = None;
        self.last_runs.send_modify(|last_runs| {
            if let Some(last) = last_runs.get_mut(task) {
                last.ended = Instant::now();
                earlier = std::mem::replace(&mut last.failure, failure.clone());
            }
        });
        // The same failure at every run would bury everything else in the log.
        match &failure {
            _ if failure == earlier => {}
            Some(failure) => log::warn!("{task}: {failure}"),
            None => log::info!("{task}: ok"),
        }
        let label = if outcome.is_ok() { "ok" } else { "failed" };
        self.runs
            .get_or_create(&[("duty", task), ("outcome", label)])
            .inc();
    }

    /// The tasks whose run has outlasted its time limit in a blocking call, which only a restart fixes.
    pub fn stuck(&self) -> Vec<String> {
        self.last_runs
            .borrow()
            .iter()
            .filter(|(_, run)| run.ended.elapsed() > run.stuck_after)
            .map(|(task, _)| format!("{task}: stuck"))
            .collect()
    }

    /// The tasks whose last run failed, with the reason.
    pub fn failing(&self) -> Vec<String> {
        self.last_runs
            .borrow()
            .iter()
            .filter_map(|(task, run)| Some(format!("{task}: {}", run.failure.as_ref()?)))
            .collect()
    }
}
