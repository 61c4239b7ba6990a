//! Metrics and events from the node's log of ADDs and DELs.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use cni::Declined;
use cni::call_log::{self, Entry, Follower};
use model::ErrorKind;

use crate::agent::context::Agent;
use crate::agent::metrics::Metrics;
use crate::cluster::events::Events;
use crate::cluster::runner::Task;

/// Bounds what one node asks of the API server when a whole job fails at once.
const MAX_EVENTS_PER_RUN: usize = 16;

pub struct Calls {
    log: Follower,
    events: Events,
}

impl Calls {
    pub fn new(agent: &Agent) -> Self {
        Self {
            log: Follower::from_end(Path::new(call_log::PATH)),
            events: agent.events(),
        }
    }
}

fn count(metrics: &Metrics, entry: &Entry) {
    let (plugin, verb) = (
        ("plugin", entry.plugin.clone()),
        ("verb", entry.verb.clone()),
    );
    let code = ("code", entry.code.map_or(0, |code| code.0).to_string());
    metrics
        .call_durations
        .get_or_create(&[plugin.clone(), verb.clone()])
        .observe(entry.seconds);
    metrics.calls.get_or_create(&[plugin, verb, code]).inc();
}

fn event_reason(code: cni::ErrorCode) -> Option<&'static str> {
    match code.into() {
        ErrorKind::Exhausted => Some("AddressesExhausted"),
        ErrorKind::AddressTaken => Some("AddressConflict"),
        _ => None,
    }
}

impl Task<Agent> for Calls {
    const NAME: &str = "calls";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let entries = self
            .log
            .read()
            .with_context(|| format!("cannot read {}", call_log::PATH))?;
        // An IPAM's failure is logged again by the plugin that called it, and the kubelet retries.
        let mut warnings = HashMap::new();
        for entry in &entries {
            count(&agent.metrics, entry);
            if entry.is_unauthorized {
                agent.shared.is_credential_trusted.send_replace(false);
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
        for ((pod, reason), error) in warnings.into_iter().take(MAX_EVENTS_PER_RUN) {
            if let Err(failure) = self.events.warn_pod(pod, reason, &error).await {
                log::warn!("{failure:#}");
            }
        }
        Ok(())
    }
}
