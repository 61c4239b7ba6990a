//! The sweep of this node, on a watched copy of its own Leases.

use std::future::pending;
use std::time::Duration;

use addresses::lease::Revision;
use addresses::store::Query;
use addresses::store::object::{self, Object};
use anyhow::Result;
use kube::runtime::watcher::Config;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::time::sleep;

use super::confirmed::Confirmed;
use crate::agent::Agent;
use crate::cluster::leases::Entry;
use crate::cluster::runner::Duty;
use crate::cluster::watch::Watch;
use crate::sweep::NodeSweep;
use crate::sweep::reporter::{self, Tally};

/// While the API server is away. It may come back with an older etcd, and pods may start at once.
const RECONNECT_EVERY: Duration = Duration::from_secs(2);

pub struct Sweep {
    leases: Watch<Object, Entry>,
    /// What the watch had at the last pass.
    watched: Vec<Revision>,
    confirmed: Confirmed,
    tally: Tally,
    held: Gauge,
}

impl Sweep {
    pub fn new(agent: &Agent, sweeps: &reporter::Metrics, metrics: &mut Registry) -> Self {
        let held = Gauge::default();
        metrics.register(
            "node_addresses",
            "The addresses that this node's pods hold",
            held.clone(),
        );
        // From the server's cache: after its restart every agent lists at once, and a stale list is safe.
        let own = Config::default()
            .labels(&object::selector(&Query::Node(agent.node_name.clone())))
            .any_semantic();
        let leases = Watch::new(agent.lease_client.api(), own, Entry::of);
        Self {
            leases,
            watched: Vec::new(),
            confirmed: Confirmed::default(),
            tally: Tally::new("node", agent, sweeps),
            held,
        }
    }

    async fn addresses(&mut self, agent: &Agent, sweep: &mut NodeSweep<'_>) -> Result<()> {
        let watched: Vec<Entry> = self
            .leases
            .read(|entries| entries.cloned().collect())
            .await?;
        self.watched = watched
            .iter()
            .map(|entry| entry.stored.revision.clone())
            .collect();
        let entries = self.confirmed.correct(&agent.lease_client, watched).await?;
        self.held.set(
            entries
                .iter()
                .filter_map(|entry| entry.stored.lease.pod_holder())
                .count()
                .try_into()?,
        );
        sweep.addresses(Some((&agent.lease_client, &entries))).await;
        let nads = agent.nads.lock().await.read().await?;
        sweep
            .own_addresses(&agent.lease_client, &entries, &nads)
            .await
    }
}

impl Duty for Sweep {
    const NAME: &str = "node-sweep";

    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        let mut sweep = NodeSweep::new(&agent.node_name, &agent.node, false);
        sweep.devices().await;
        let swept = self.addresses(agent, &mut sweep).await;
        self.tally.count(sweep.outcomes).await.and(swept)
    }

    async fn until_due(&mut self, agent: &Agent) {
        let has_lost_one = |entries: &mut dyn Iterator<Item = &Entry>| {
            entries
                .filter(|entry| self.watched.contains(&entry.stored.revision))
                .count()
                < self.watched.len()
        };
        // The other holder's Lease is not in this watch.
        if self.tally.has_conflict() {
            return sleep(RECONNECT_EVERY).await;
        }
        if self.leases.until(has_lost_one).await {
            return;
        }
        let mut pause = RECONNECT_EVERY;
        loop {
            match self.confirmed.is_intact(&agent.lease_client).await {
                Ok(false) => break,
                // After a mere restart, the agents' lists stay spread over a pause.
                Ok(true) => pending().await,
                // A server that answers with an error is spared.
                Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(_))) => {
                    pause *= 2
                }
                Err(_) => {}
            }
            sleep(pause).await;
        }
        self.confirmed = Confirmed::default();
        self.leases.stop();
    }
}
