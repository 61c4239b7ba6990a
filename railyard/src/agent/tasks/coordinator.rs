//! The duties of one agent for the whole cluster: the cluster sweep, counting the room in each range, and naming bad NADs.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU64;

use addresses::store::Query;
use addresses::store::object::{self, Object};
use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::runtime::watcher::Config;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::agent::Agent;
use crate::cluster::events::Events;
use crate::cluster::holders::{Machine, Standing};
use crate::cluster::leases::Entry;
use crate::cluster::networks::Nad;
use crate::cluster::range_usage::{Census, Room, Taken};
use crate::cluster::runner::Duty;
use crate::cluster::watch::Watch;
use crate::sweep::cluster::{self, ClusterSweep};
use crate::sweep::reporter::{self, Tally};

/// A copy of one NAD in each of many namespaces must not make every series long.
const MAX_NADS_IN_A_LABEL: usize = 16;

/// All that is remembered of a Lease.
struct Held {
    taken: Taken,
    /// Its pod's or its PF's node.
    node: Option<Box<str>>,
    /// A digest of the ID that tells its pod's machine from others.
    machine: Option<u64>,
    /// The whole of one that is marked or will expire, which each pass looks at.
    whole: Option<Box<Entry>>,
}

fn digest(id: &str) -> u64 {
    (sandbox::digest(&[id]) >> 64) as u64
}

impl Held {
    fn of(object: Object) -> Option<Self> {
        let entry = Entry::of(object)?;
        let id = entry
            .stored
            .lease
            .pod_holder()
            .and_then(|it| it.product_uuid.as_deref().or(it.machine_id.as_deref()));
        let (taken, node, machine) = (
            (&entry).into(),
            entry.node().map(Into::into),
            id.map(digest),
        );
        let is_timed = entry.orphaned_since.is_some() || entry.stored.lease.expires.is_some();
        Some(Self {
            taken,
            node,
            machine,
            whole: is_timed.then(|| entry.into()),
        })
    }

    /// Whether its node may not be in service. Only the whole Lease can tell for sure.
    fn is_in_doubt(&self, nodes: &HashMap<String, Machine>) -> bool {
        let is_in_service = |Machine {
                                 identity,
                                 is_out_of_service,
                                 ..
                             }: &Machine| {
            let ids = || {
                identity
                    .product_uuid
                    .iter()
                    .chain(&identity.machine_id)
                    .map(|id| digest(id))
            };
            !is_out_of_service
                && self
                    .machine
                    .is_none_or(|own| ids().next().is_none() || ids().any(|id| id == own))
        };
        self.node
            .as_deref()
            .is_some_and(|node| !nodes.get(node).is_some_and(is_in_service))
    }
}

pub struct Coordinator {
    leases: Watch<Object, Held>,
    nodes: Watch<Node, Machine>,
    /// The NADs' mistakes that have their events.
    told: HashSet<(String, String)>,
    sweep: ClusterSweep,
    tally: Tally,
    room: Family<[(&'static str, String); 5], Gauge<f64, AtomicU64>>,
}

impl Coordinator {
    pub fn new(
        agent: &Agent,
        options: &cluster::Options,
        sweeps: &reporter::Metrics,
        metrics: &mut Registry,
    ) -> Self {
        let room = Family::default();
        metrics.register(
            "range_addresses",
            "The used, excluded and free addresses of each range",
            room.clone(),
        );
        Self {
            leases: Watch::new(
                agent.lease_client.api(),
                Config::default().labels(&object::selector(&Query::All)),
                Held::of,
            ),
            nodes: Watch::new(Api::all(agent.client.clone()), Config::default(), |node| {
                Some(Machine::of(node))
            }),
            told: HashSet::new(),
            sweep: ClusterSweep::new(options, false),
            tally: Tally::new("cluster", agent, sweeps),
            room,
        }
    }

    async fn leases_to_judge(&mut self, agent: &Agent) -> Result<Vec<(Entry, Standing)>> {
        let named = |machine: &Machine| (machine.identity.name.clone(), machine.clone());
        let nodes: HashMap<String, Machine> =
            self.nodes.read(|all| all.map(named).collect()).await?;
        let is_due = |held: &&Held| {
            held.whole.is_some()
                || (held.node.as_deref() != Some(&agent.node_name) && held.is_in_doubt(&nodes))
        };
        let due = |held: &Held| (held.taken.address_key.clone(), held.whole.clone());
        let mut entries = Vec::new();
        for (address_key, whole) in self
            .leases
            .read(|all| all.filter(is_due).map(due).collect::<Vec<_>>())
            .await?
        {
            entries.extend(match whole {
                Some(entry) => Some(*entry),
                None => agent.lease_client.get(&address_key).await?,
            });
        }
        Ok(Standing::from_each(entries, &nodes))
    }

    async fn name_mistakes(&mut self, agent: &Agent, nads: &[Nad]) {
        let mut told = HashSet::new();
        for (nad, mistake) in nads
            .iter()
            .filter_map(|nad| Some((nad, nad.mistake.as_ref()?)))
        {
            let key = (nad.definition.clone(), mistake.clone());
            let note = format!(
                "no pod can attach to it, and the nodes keep its last good ToRs: {mistake}"
            );
            let is_told = self.told.contains(&key) || {
                log::warn!("NAD {}: {note}", nad.definition);
                // A recorder of its own, or a second mistake would only count on the first one's event.
                let posted = Events::new(agent)
                    .post(&nad.reference, "InvalidConfig", &note)
                    .await;
                posted
                    .inspect_err(|failure| log::warn!("{failure:#}"))
                    .is_ok()
            };
            told.extend(is_told.then_some(key));
        }
        self.told = told;
    }

    async fn count_room(&mut self, agent: &Agent) -> Result<()> {
        let nads = agent.nads.lock().await.read().await?;
        self.name_mistakes(agent, &nads).await;
        let census: Census = self
            .leases
            .read(|all| all.map(|held| held.taken.clone()).collect())
            .await?;
        let rooms = census.rooms(nads.iter().flat_map(|nad| &nad.networks));
        self.room.clear();
        for Room {
            space,
            range,
            tor,
            used,
            excluded,
            free,
            networks,
            ..
        } in rooms
        {
            let nad = networks[..networks.len().min(MAX_NADS_IN_A_LABEL)].join(",");
            let (range, tor) = (range.to_string(), tor.unwrap_or_default());
            for (state, count) in [("used", used), ("excluded", excluded), ("free", free)] {
                let labels = [
                    ("range", &*range),
                    ("space", &space),
                    ("tor", &tor),
                    ("nads", &nad),
                    ("state", state),
                ];
                self.room
                    .get_or_create(&labels.map(|(key, text)| (key, text.to_owned())))
                    .set(count as f64);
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
            self.nodes.stop();
            self.room.clear();
            return self
                .tally
                .count(self.sweep.pass(&agent.lease_client, &[]).await)
                .await;
        }
        // A pass that cannot see the nodes starts every grace period again.
        let entries = self.leases_to_judge(agent).await;
        let outcomes = self
            .sweep
            .pass(&agent.lease_client, entries.as_deref().unwrap_or_default())
            .await;
        let swept = self.tally.count(outcomes).await;
        self.count_room(agent).await.and(entries).and(swept)
    }
}
