//! Metrics and events from the node's log of ADDs and DELs.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use cni::Declined;
use cni::call_log::{self, Entry, Follower};
use model::ErrorKind;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::agent::Agent;
use crate::cluster::events::Events;
use crate::cluster::runner::Duty;

/// Bounds what one node asks of the API server when a whole job fails at once.
const MAX_EVENTS_PER_PASS: usize = 16;

type Labels<const N: usize> = [(&'static str, String); N];

pub struct Calls {
    log: Follower,
    events: Events,
    counts: Family<Labels<3>, Counter>,
    durations: Family<Labels<2>, Histogram>,
}

impl Calls {
    pub fn new(agent: &Agent, metrics: &mut Registry) -> Self {
        let counts = Family::default();
        let durations: Family<_, _> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 17)));
        metrics.register(
            "calls",
            "ADDs and DELs of each plugin, by CNI error code (0 is success)",
            counts.clone(),
        );
        metrics.register(
            "call_duration_seconds",
            "How long ADDs and DELs took",
            durations.clone(),
        );
        Self {
            log: Follower::from_end(Path::new(call_log::PATH)),
            events: Events::new(agent),
            counts,
            durations,
        }
    }

    fn count(&self, entry: &Entry) {
        let (plugin, verb) = (
            ("plugin", entry.plugin.clone()),
            ("verb", entry.verb.clone()),
        );
        let code = ("code", entry.code.map_or(0, |code| code.0).to_string());
        self.durations
            .get_or_create(&[plugin.clone(), verb.clone()])
            .observe(entry.seconds);
        self.counts.get_or_create(&[plugin, verb, code]).inc();
    }
}

fn event_reason(code: cni::ErrorCode) -> Option<&'static str> {
    match code.into() {
        ErrorKind::Exhausted => Some("AddressesExhausted"),
        ErrorKind::AddressTaken => Some("AddressConflict"),
        _ => None,
    }
}

impl Duty for Calls {
    const NAME: &str = "calls";

    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        let entries = self
            .log
            .read()
            .with_context(|| format!("cannot read {}", call_log::PATH))?;
        // An IPAM's failure is logged again by the plugin that called it, and the kubelet retries.
        let mut warnings = HashMap::new();
        for entry in &entries {
            self.count(entry);
            if entry.code == Some(ErrorKind::TryLater.into()) {
                agent.is_credential_suspect.set(true);
            }
            if let (Some(pod), Some(reason), Some(error)) =
                (&entry.pod, entry.code.and_then(event_reason), &entry.error)
            {
                warnings.entry((pod, reason)).or_insert(error.clone());
            }
            if let (Some(pod), Some(Declined { address, mac })) =
                (&entry.pod, entry.declined.first())
            {
                let note = format!(
                    "{mac} answers for {address} on the wire of {}, so the pod did not get it",
                    entry.ifname
                );
                warnings.entry((pod, "AddressDeclined")).or_insert(note);
            }
        }
        for ((pod, reason), error) in warnings.into_iter().take(MAX_EVENTS_PER_PASS) {
            if let Err(failure) = self.events.warn(pod, reason, &error).await {
                log::warn!("{failure:#}");
            }
        }
        Ok(())
    }
}
