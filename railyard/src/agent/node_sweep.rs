//! The sweep of this node, on a watched copy of its own Leases.

use addresses::store::Query;
use addresses::store::object::{self, Object};
use anyhow::Result;
use kube::runtime::watcher::Config;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Agent;
use super::duty::Duty;
use super::tally::{self, Tally};
use super::watch::Watch;
use crate::ip::ledger::Entry;
use crate::sweep::{NodeSweep, pfs};

pub struct Sweep {
    leases: Watch<Object, Entry>,
    tally: Tally,
    held: Gauge,
}

impl Sweep {
    pub fn new(agent: &Agent, sweeps: &tally::Metrics, metrics: &mut Registry) -> Self {
        let held = Gauge::default();
        metrics.register("node_addresses", "The addresses that this node's pods hold", held.clone());
        // From the server's cache: after its restart every agent lists at once, and a stale list is safe.
        let own = Config::default().labels(&object::selector(&Query::Node(agent.node_name.clone()))).any_semantic();
        let leases = Watch::new(agent.ledger.api(), own, Entry::of);
        Self { leases, tally: Tally::new("node", agent, sweeps), held }
    }

    async fn addresses(&mut self, agent: &Agent, sweep: &mut NodeSweep<'_>) -> Result<()> {
        let entries: Vec<Entry> = self.leases.read(|entries| entries.cloned().collect()).await?;
        self.held.set(entries.iter().filter_map(|entry| entry.stored.lease.tenant()).count().try_into()?);
        sweep.addresses(Some((&agent.ledger, &entries))).await;
        let own = pfs::addresses(&agent.node_name)?;
        if pfs::has_work(&entries, &own) {
            let networks = agent.networks.lock().await.read().await?;
            sweep.pfs(&agent.ledger, &entries, &own, &networks).await;
        }
        Ok(())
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
}
