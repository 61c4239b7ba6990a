//! Repeating a duty, and knowing how its last pass went.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use tokio::time::{sleep, timeout};

use crate::agent::Agent;
use crate::report::ExitStatus;

const PASS_LIMIT: Duration = Duration::from_secs(300);
/// Bounds the work that a stream of changes can cause.
const MIN_PAUSE: Duration = Duration::from_secs(1);

/// A piece of work that the agent repeats. A pass may be dropped at any `await`, and must be safe to run again.
pub trait Duty {
    /// Its name in logs, metrics and `/readyz`.
    const NAME: &str;
    /// For a duty that cannot wait as long as the others between its passes.
    const MAX_PAUSE: Duration = Duration::MAX;

    async fn pass(&mut self, agent: &Agent) -> Result<()>;

    /// Returns if the next pass must not wait for the end of the pause.
    async fn until_due(&mut self, _agent: &Agent) {
        pending().await
    }
}

struct LastPass {
    ended: Instant,
    failure: Option<String>,
}

/// The state of every duty.
pub struct Duties {
    interval: Duration,
    last_passes: Mutex<BTreeMap<&'static str, LastPass>>,
    passes: Family<[(&'static str, &'static str); 2], Counter>,
}

impl Duties {
    pub fn new(interval: Duration, metrics: &mut Registry) -> Self {
        let passes = Family::default();
        metrics.register(
            "duty_passes",
            "Passes of each of the agent's duties, by outcome",
            passes.clone(),
        );
        Self {
            interval,
            last_passes: Mutex::default(),
            passes,
        }
    }

    /// Registers the duty at once. The future never ends.
    pub fn repeat<D: Duty>(
        &self,
        agent: &Agent,
        mut duty: D,
    ) -> impl Future<Output = Result<ExitStatus>> {
        self.note(D::NAME, Some("its first pass has not ended".into()));
        async move {
            loop {
                let outcome = timeout(PASS_LIMIT, duty.pass(agent)).await;
                let outcome =
                    outcome.unwrap_or_else(|_| Err(anyhow!("a pass took over {PASS_LIMIT:?}")));
                let label = if outcome.is_ok() { "ok" } else { "failed" };
                self.passes
                    .get_or_create(&[("duty", D::NAME), ("outcome", label)])
                    .inc();
                let failure = outcome.err().map(|error| format!("{error:#}"));
                // The same failure every pass would bury everything else in the log.
                if self.note(D::NAME, failure.clone()) != failure {
                    match failure {
                        Some(failure) => log::warn!("{}: {failure}", D::NAME),
                        None => log::info!("{}: ok", D::NAME),
                    }
                }
                let pause = self.interval.min(D::MAX_PAUSE);
                sleep(pause.min(MIN_PAUSE)).await;
                _ = timeout(pause.saturating_sub(MIN_PAUSE), duty.until_due(agent)).await;
            }
        }
    }

    /// Returns the failure of the pass before.
    fn note(&self, name: &'static str, failure: Option<String>) -> Option<String> {
        self.lock()
            .insert(
                name,
                LastPass {
                    ended: Instant::now(),
                    failure,
                },
            )?
            .failure
    }

    /// The duties that even their time limit did not end, which only a restart mends.
    pub fn stuck(&self) -> Vec<String> {
        let overdue = 2 * PASS_LIMIT + self.interval;
        let passes = self.lock();
        passes
            .iter()
            .filter(|(_, pass)| pass.ended.elapsed() > overdue)
            .map(|(name, _)| format!("{name}: stuck"))
            .collect()
    }

    /// The duties whose last pass failed, with the reason.
    pub fn failing(&self) -> Vec<String> {
        self.lock()
            .iter()
            .filter_map(|(name, pass)| Some(format!("{name}: {}", pass.failure.as_ref()?)))
            .collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<&'static str, LastPass>> {
        self.last_passes
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}
