//! Metrics and events from the node's log of ADDs and DELs.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use cni::call_log::{self, Entry, Follower};
use model::ErrorKind;

use crate::agent::context::Agent;
use crate::agent::metrics::Metrics;
use crate::cluster::events::Events;
use crate::cluster::runner::Task;

/// Bounds what one node asks of the API server when a whole job fails at once.
const MAX_EVENTS_PER_RUN: usize = 16;

pub struct CallLogReader {
    log: Follower,
    events: Events,
}

impl CallLogReader {
    pub fn new(agent: &Agent) -> Self {
        Self {
            log: Follower::from_end(Path::new(call_log::PATH)),
            events: agent.events(),
        }
    }
}

impl Task<Agent> for CallLogReader {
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
            let Some(pod) = &entry.pod else {
                continue;
            };
            if let Some(reason) = entry.code.and_then(event_reason)
                && let Some(error) = &entry.error
            {
                warnings.entry((pod, reason)).or_insert(error.clone());
            }
            if let Some(declined) = entry.declined.first() {
                let note = format!(
                    "{} answers for {} on the wire of {}, so the pod did not get it",
                    declined.mac, declined.address, entry.ifname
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

fn count(metrics: &Metrics, entry: &Entry) {
    let plugin = ("plugin", entry.plugin.clone());
    let verb = ("verb", entry.verb.clone());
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
