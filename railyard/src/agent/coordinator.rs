//! The duties of one agent for the whole cluster: the cluster sweep, and counting the room in each range.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;

use addresses::lease::Slot;
use addresses::store::Query;
use addresses::store::object::{self, Object};
use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::runtime::watcher::Config;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Agent;
use super::duty::Duty;
use super::tally::{self, Tally};
use super::watch::Watch;
use crate::ip::ledger::{Entry, deadline};
use crate::ip::room::{Census, Room, Taken};
use crate::sweep::cluster::{self, ClusterSweep};

/// All that is remembered of a Lease.
struct Held {
    taken: Taken,
    /// Its pod's node.
    node: Option<Box<str>>,
}

impl Held {
    fn of(object: Object) -> Option<Self> {
        let entry = Entry::of(object)?;
        Some(Self {
            node: entry.stored.lease.tenant().map(|tenant| tenant.node.as_str().into()),
            taken: (&entry).into(),
        })
    }
}

pub struct Coordinator {
    leases: Watch<Object, Held>,
    dead_nodes: Watch<Node, String>,
    sweep: ClusterSweep,
    tally: Tally,
    room: Family<[(&'static str, String); 5], Gauge<f64, AtomicU64>>,
}

impl Coordinator {
    pub fn new(agent: &Agent, options: &cluster::Options, sweeps: &tally::Metrics, metrics: &mut Registry) -> Self {
        let room = Family::default();
        metrics.register("range_addresses", "The used, excluded and free addresses of each range", room.clone());
        Self {
            leases: Watch::new(agent.ledger.api(), Config::default().labels(&object::selector(&Query::All)), Held::of),
            dead_nodes: Watch::new(Api::all(agent.client.clone()), Config::default(), cluster::name_if_dead),
            sweep: ClusterSweep::new(options, false),
            tally: Tally::new("cluster", agent, sweeps),
            room,
        }
    }

    async fn leases_of_dead_nodes(&mut self, agent: &Agent) -> Result<Vec<Entry>> {
        let dead: HashSet<String> = self.dead_nodes.read(|names| names.cloned().collect()).await?;
        let is_stranded = |held: &&Held| held.node.as_deref().is_some_and(|node| dead.contains(node));
        let slots: Vec<Slot> =
            self.leases.read(|all| all.filter(is_stranded).map(|held| held.taken.slot.clone()).collect()).await?;
        let mut entries = Vec::new();
        for slot in &slots {
            let entry = agent.ledger.session(&deadline()).get(slot).await?.map(|stored| Entry { stored, pf: None });
            entries.extend(entry.filter(|entry| entry.node().is_some_and(|node| dead.contains(node))));
        }
        Ok(entries)
    }

    async fn count_room(&mut self, agent: &Agent) -> Result<()> {
        let networks = agent.networks.lock().await.read().await?;
        let census: Census = self.leases.read(|all| all.map(|held| held.taken.clone()).collect()).await?;
        let rooms = census.rooms(&networks);
        self.room.clear();
        for Room { space, range, tor, used, excluded, free, networks, .. } in rooms {
            let (range, tor, nad) = (range.to_string(), tor.unwrap_or_default(), networks.join(","));
            for (state, count) in [("used", used), ("excluded", excluded), ("free", free)] {
                let labels = [("range", &*range), ("space", &space), ("tor", &tor), ("nads", &nad), ("state", state)];
                self.room.get_or_create(&labels.map(|(key, text)| (key, text.to_owned()))).set(count as f64);
            }
        }
        Ok(())
    }
}

impl Duty for Coordinator {
    const NAME: &str = "cluster-sweep";

    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        if !agent.is_coordinator.get() {
            self.leases.stop();
            self.dead_nodes.stop();
            self.room.clear();
            return self.tally.count(self.sweep.pass(&agent.ledger, &[]).await).await;
        }
        // A pass that cannot see the nodes starts every grace period again.
        let entries = self.leases_of_dead_nodes(agent).await;
        let outcomes = self.sweep.pass(&agent.ledger, entries.as_deref().unwrap_or_default()).await;
        let swept = self.tally.count(outcomes).await;
        self.count_room(agent).await.and(entries).and(swept)
    }
}
