//! Choosing the one agent that watches every Node and Lease. If each did, the load would grow quadratically.
//!
//! Only load depends on the choice: two coordinators at once do no harm. The choice is kept in a ConfigMap, so that
//! every Lease of the namespace is an address.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::watcher::Config;

use crate::agent::context::Agent;
use crate::cluster::runner::Task;
use crate::cluster::watch::WatchCache;

const NAME: &str = "railyard-coordinator";
const MIN_TAKEOVER_AFTER: Duration = Duration::from_secs(3);

pub struct Election {
    api: Api<ConfigMap>,
    record: WatchCache<ConfigMap, ConfigMap>,
    /// How long a coordinator may leave its record unchanged.
    takeover_after: Duration,
    /// The record's resource version, and when this agent first saw that version.
    version: Option<String>,
    changed_at: Instant,
}

impl Election {
    pub fn new(agent: &Agent) -> Self {
        let api = Api::namespaced(agent.client.clone(), agent.lease_client.namespace());
        let record = WatchCache::new(
            api.clone(),
            Config::default().fields(&format!("metadata.name={NAME}")),
            Some,
        );
        Self {
            api,
            record,
            takeover_after: (3 * agent.interval).max(MIN_TAKEOVER_AFTER),
            version: None,
            changed_at: Instant::now(),
        }
    }

    /// Renews or takes the record if this node may. Returns whether this node is the coordinator.
    async fn campaign(&mut self, node: &String) -> Result<bool> {
        let record = self.record.read(|records| records.next().cloned()).await?;
        let version = record
            .as_ref()
            .and_then(|record| record.metadata.resource_version.clone());
        if self.version != version {
            self.version.clone_from(&version);
            self.changed_at = Instant::now();
        }
        let holder = record.as_ref().and_then(coordinator_in);
        if holder.is_some_and(|holder| holder != node)
            && self.changed_at.elapsed() < self.takeover_after
        {
            return Ok(false);
        }
        let renewed = new_record(node, version);
        let written = match record {
            Some(_) => {
                self.api
                    .replace(NAME, &PostParams::default(), &renewed)
                    .await
            }
            None => self.api.create(&PostParams::default(), &renewed).await,
        };
        match written {
            // Another agent was first, or the watch has yet to bring this agent's last write.
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(holder == Some(node)),
            written => written
                .map(|_| true)
                .with_context(|| format!("cannot write the ConfigMap {NAME}")),
        }
    }
}

impl Task<Agent> for Election {
    const NAME: &str = "election";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let outcome = self.campaign(&agent.node_name).await;
        let is_coordinator = matches!(outcome, Ok(true));
        agent.shared.is_coordinator.send_replace(is_coordinator);
        agent.metrics.is_coordinator.set(is_coordinator.into());
        outcome.map(drop)
    }
}

fn coordinator_in(record: &ConfigMap) -> Option<&String> {
    record.data.as_ref()?.get("node")
}

/// Each record names the `version` that it replaces, since the server ignores a write that changes nothing.
fn new_record(node: &str, version: Option<String>) -> ConfigMap {
    let data = [
        ("format", "1"),
        ("node", node),
        ("follows", version.as_deref().unwrap_or_default()),
    ];
    ConfigMap {
        data: Some(data.map(|(key, value)| (key.into(), value.into())).into()),
        metadata: ObjectMeta {
            name: Some(NAME.into()),
            resource_version: version,
            ..ObjectMeta::default()
        },
        ..ConfigMap::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_is_what_is_written() {
        let record: ConfigMap = serde_json::from_str(include_str!("election-1.json")).unwrap();
        assert_eq!(coordinator_in(&record).unwrap(), "gpu-17");
        assert_eq!(new_record("gpu-17", Some("41".into())), record);
    }
}
