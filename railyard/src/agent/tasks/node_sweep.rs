//! The sweep of this node, on a watched copy of its own Leases.

use std::future::pending;
use std::time::Duration;

use addresses::lease::Revision;
use addresses::store::Query;
use addresses::store::object::{self, Object};
use anyhow::Result;
use kube::runtime::watcher::Config;
use tokio::time::sleep;

use crate::agent::context::Agent;
use crate::cluster::confirmed_leases::ConfirmedLeases;
use crate::cluster::leases::LeaseEntry;
use crate::cluster::runner::Task;
use crate::cluster::watch::WatchCache;
use crate::sweep::reporter::SweepReporter;
use crate::sweep::{NodeSweep, SweepMode, exclude_pf_addresses, restore_devices, sweep_addresses};

/// How often an unreachable API server is tried. The server may come back with an older etcd, and pods may start at once.
const RECONNECT_EVERY: Duration = Duration::from_secs(2);

pub struct NodeSweepTask {
    leases: WatchCache<Object, LeaseEntry>,
    /// The revisions that the watch had at the last run.
    watched: Vec<Revision>,
    confirmed: ConfirmedLeases,
    reporter: SweepReporter,
}

impl NodeSweepTask {
    pub fn new(agent: &Agent) -> Self {
        // From the server's cache: after its restart every agent lists at once, and a stale list is safe.
        let own = Config::default()
            .labels(&object::selector(&Query::Node(agent.node_name.clone())))
            .any_semantic();
        Self {
            leases: WatchCache::new(agent.lease_client.api(), own, LeaseEntry::from_object),
            watched: Vec::new(),
            confirmed: ConfirmedLeases::default(),
            reporter: agent.sweep_reporter("node"),
        }
    }

    async fn sweep_leases(&mut self, agent: &Agent, sweep: &mut NodeSweep<'_>) -> Result<()> {
        let watched: Vec<LeaseEntry> = self
            .leases
            .read(|entries| entries.cloned().collect())
            .await?;
        self.watched = watched
            .iter()
            .map(|entry| entry.stored.revision.clone())
            .collect();
        let entries = self.confirmed.correct(&agent.lease_client, watched).await?;
        let held = entries
            .iter()
            .filter_map(|entry| entry.stored.lease.pod_holder());
        agent.metrics.node_addresses.set(held.count().try_into()?);
        sweep_addresses(sweep, Some(&agent.lease_client), &entries).await;
        let nads = agent.read_nads().await?;
        exclude_pf_addresses(sweep, &agent.lease_client, &entries, &nads).await
    }
}

impl Task<Agent> for NodeSweepTask {
    const NAME: &str = "node-sweep";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let mut sweep = NodeSweep::new(&agent.node_name, &agent.node, SweepMode::Apply);
        restore_devices(&mut sweep).await;
        let swept = self.sweep_leases(agent, &mut sweep).await;
        self.reporter.report(sweep.outcomes).await.and(swept)
    }

    async fn until_due(&mut self, agent: &Agent) {
        let has_lost_one = |entries: &mut dyn Iterator<Item = &LeaseEntry>| {
            entries
                .filter(|entry| self.watched.contains(&entry.stored.revision))
                .count()
                < self.watched.len()
        };
        // The other holder's Lease is not in this watch.
        if self.reporter.has_conflict() {
            return sleep(RECONNECT_EVERY).await;
        }
        if self.leases.until(has_lost_one).await {
            return;
        }
        // The watch has failed, perhaps because etcd is being restored.
        let mut pause = RECONNECT_EVERY;
        loop {
            match self.confirmed.is_intact(&agent.lease_client).await {
                Ok(false) => break,
                // The Leases are intact. Waiting for the regular run keeps all agents from listing at once.
                Ok(true) => pending().await,
                // A server that answers with an error may be overloaded.
                Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(_))) => {
                    pause *= 2
                }
                Err(_) => {}
            }
            sleep(pause).await;
        }
        self.confirmed = ConfirmedLeases::default();
        self.leases.stop();
    }
}
