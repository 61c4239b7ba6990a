//! Choosing the one agent that watches every Node and Lease. If each did, the load would be the cluster's square.
//!
//! Only load depends on the choice: two coordinators at once do no harm. It is kept in a ConfigMap, so that every
//! Lease of the namespace is an address.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::watcher::Config;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::agent::Agent;
use crate::cluster::runner::Duty;
use crate::cluster::watch::Watch;

const NAME: &str = "railyard-coordinator";
const MIN_SILENCE: Duration = Duration::from_secs(3);

pub struct Election {
    api: Api<ConfigMap>,
    claim: Watch<ConfigMap, ConfigMap>,
    /// How long a coordinator may leave its claim unchanged.
    silence: Duration,
    last_change: (Option<String>, Instant),
    is_coordinator: Gauge,
}

impl Election {
    pub fn new(agent: &Agent, interval: Duration, metrics: &mut Registry) -> Self {
        let is_coordinator = Gauge::default();
        metrics.register(
            "coordinator",
            "1 on the agent that does the cluster's duties",
            is_coordinator.clone(),
        );
        let api = Api::namespaced(agent.client.clone(), &agent.namespace);
        let claim = Watch::new(
            api.clone(),
            Config::default().fields(&format!("metadata.name={NAME}")),
            Some,
        );
        let silence = (3 * interval).max(MIN_SILENCE);
        Self {
            api,
            claim,
            silence,
            last_change: (None, Instant::now()),
            is_coordinator,
        }
    }

    async fn stand(&mut self, node: &String) -> Result<bool> {
        let claim = self.claim.read(|claims| claims.next().cloned()).await?;
        let version = claim
            .as_ref()
            .and_then(|claim| claim.metadata.resource_version.clone());
        if self.last_change.0 != version {
            self.last_change = (version.clone(), Instant::now());
        }
        let holder = claim.as_ref().and_then(holder_of);
        if holder.is_some_and(|holder| holder != node)
            && self.last_change.1.elapsed() < self.silence
        {
            return Ok(false);
        }
        let renewed = claim_of(node, version);
        let written = match claim {
            Some(_) => {
                self.api
                    .replace(NAME, &PostParams::default(), &renewed)
                    .await
            }
            None => self.api.create(&PostParams::default(), &renewed).await,
        };
        match written {
            // Another agent was first, or the watch has yet to bring this one's last write.
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(holder == Some(node)),
            written => written
                .map(|_| true)
                .with_context(|| format!("cannot write the ConfigMap {NAME}")),
        }
    }
}

fn holder_of(claim: &ConfigMap) -> Option<&String> {
    claim.data.as_ref()?.get("node")
}

/// Each differs from the `version` before it, since the server ignores a write that changes nothing.
fn claim_of(node: &str, version: Option<String>) -> ConfigMap {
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

impl Duty for Election {
    const NAME: &str = "election";

    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        let outcome = self.stand(&agent.node_name).await;
        agent.is_coordinator.set(matches!(outcome, Ok(true)));
        self.is_coordinator.set(agent.is_coordinator.get().into());
        outcome.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_is_what_is_written() {
        let claim: ConfigMap = serde_json::from_str(include_str!("claim-1.json")).unwrap();
        assert_eq!(holder_of(&claim).unwrap(), "gpu-17");
        assert_eq!(claim_of("gpu-17", Some("41".into())), claim);
    }
}
