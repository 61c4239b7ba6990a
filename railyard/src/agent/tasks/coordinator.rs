//! One agent's work for the whole cluster: the cluster sweep, counting each range's usage, and reporting bad NADs.

use std::collections::{HashMap, HashSet};

use addresses::store::Query;
use addresses::store::object::{self, Object};
use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::runtime::watcher::Config;

use crate::agent::context::Agent;
use crate::agent::metrics::MetricLabels;
use crate::cluster::holders::{NodeStanding, NodeSummary};
use crate::cluster::leases::LeaseEntry;
use crate::cluster::nad::networks::NadNetworks;
use crate::cluster::range_usage::{Taken, TakenAddresses};
use crate::cluster::runner::Task;
use crate::cluster::watch::WatchCache;
use crate::sweep::SweepMode;
use crate::sweep::cluster::{self, ClusterSweep};
use crate::sweep::reporter::SweepReporter;

/// A copy of one NAD in each of many namespaces must not make every series long.
const MAX_NADS_IN_A_LABEL: usize = 16;

/// All that is remembered of a Lease.
struct LeaseSummary {
    taken: Taken,
    /// The node of the Lease's pod or PF.
    node: Option<Box<str>>,
    /// A digest of the ID that tells the pod's machine from others.
    machine: Option<u64>,
    /// The whole Lease, if it is marked as orphaned or will expire, since every run checks such a Lease.
    whole: Option<Box<LeaseEntry>>,
}

impl LeaseSummary {
    fn from_object(object: Object) -> Option<Self> {
        let entry = LeaseEntry::from_object(object)?;
        let lease = &entry.stored.lease;
        let id = lease.pod_holder().and_then(|holder| {
            holder
                .product_uuid
                .as_deref()
                .or(holder.machine_id.as_deref())
        });
        let is_timed = entry.orphaned_since.is_some() || lease.expires.is_some();
        Some(Self {
            taken: (&entry).into(),
            node: entry.node().map(Into::into),
            machine: id.map(digest),
            whole: is_timed.then(|| entry.into()),
        })
    }

    /// Whether the Lease's node may be out of service. Only the whole Lease can tell for sure.
    fn may_be_orphaned(&self, nodes: &HashMap<String, NodeSummary>) -> bool {
        let is_in_service = |node: &NodeSummary| {
            let mut ids = node
                .identity
                .product_uuid
                .iter()
                .chain(&node.identity.machine_id)
                .peekable();
            let is_same_machine = ids.peek().is_none()
                || self
                    .machine
                    .is_none_or(|own| ids.any(|id| digest(id) == own));
            is_same_machine && !node.is_out_of_service
        };
        self.node
            .as_deref()
            .is_some_and(|node| !nodes.get(node).is_some_and(is_in_service))
    }
}

fn digest(id: &str) -> u64 {
    (sandbox::digest(&[id]) >> 64) as u64
}

pub struct Coordinator {
    leases: WatchCache<Object, LeaseSummary>,
    nodes: WatchCache<Node, NodeSummary>,
    /// The NADs' mistakes whose events have been posted.
    reported: HashSet<(String, String)>,
    /// The series of `range_addresses` that the last count set.
    series: HashSet<MetricLabels<5>>,
    sweep: ClusterSweep,
    reporter: SweepReporter,
}

impl Coordinator {
    pub fn new(agent: &Agent, options: &cluster::Options) -> Self {
        Self {
            leases: WatchCache::new(
                agent.lease_client.api(),
                Config::default().labels(&object::selector(&Query::All)),
                LeaseSummary::from_object,
            ),
            nodes: WatchCache::new(Api::all(agent.client.clone()), Config::default(), |node| {
                Some(NodeSummary::from_node(node))
            }),
            reported: HashSet::new(),
            series: HashSet::new(),
            sweep: ClusterSweep::new(options, SweepMode::Apply),
            reporter: agent.sweep_reporter("cluster"),
        }
    }

    async fn leases_to_check(&mut self, agent: &Agent) -> Result<Vec<(LeaseEntry, NodeStanding)>> {
        let named = |machine: &NodeSummary| (machine.identity.name.clone(), machine.clone());
        let nodes: HashMap<String, NodeSummary> =
            self.nodes.read(|all| all.map(named).collect()).await?;
        let due: Vec<_> = self
            .leases
            .read(|all| {
                all.filter(|lease| {
                    lease.whole.is_some()
                        || (lease.node.as_deref() != Some(&agent.node_name)
                            && lease.may_be_orphaned(&nodes))
                })
                .map(|lease| (lease.taken.address_key.clone(), lease.whole.clone()))
                .collect()
            })
            .await?;
        let mut entries = Vec::new();
        for (address_key, whole) in due {
            entries.extend(match whole {
                Some(entry) => Some(*entry),
                None => agent.lease_client.get(&address_key).await?,
            });
        }
        Ok(NodeStanding::from_each(entries, &nodes))
    }

    async fn report_mistakes(&mut self, agent: &Agent, nads: &[NadNetworks]) {
        let mut reported = HashSet::new();
        for nad in nads {
            let Some(mistake) = &nad.mistake else {
                continue;
            };
            let key = (nad.definition.clone(), mistake.clone());
            let note = format!(
                "no pod can attach to it, and the nodes keep its last good ToRs: {mistake}"
            );
            if !self.reported.contains(&key) {
                log::warn!("NAD {}: {note}", nad.definition);
                // A new recorder, or a second mistake would only raise the count of the first mistake's event.
                let events = agent.events();
                if let Err(failure) = events.post(&nad.reference, "InvalidConfig", &note).await {
                    log::warn!("{failure:#}");
                    continue;
                }
            }
            reported.insert(key);
        }
        self.reported = reported;
    }

    async fn count_usage(&mut self, agent: &Agent) -> Result<()> {
        let nads = agent.read_nads().await?;
        self.report_mistakes(agent, &nads).await;
        let taken_addresses: TakenAddresses = self
            .leases
            .read(|all| all.map(|lease| lease.taken.clone()).collect())
            .await?;
        let usages = taken_addresses.usages(nads.iter().flat_map(|nad| &nad.networks));
        let gauges = &agent.metrics.range_addresses;
        let mut series = HashSet::new();
        for mut usage in usages {
            usage.networks.truncate(MAX_NADS_IN_A_LABEL);
            for (state, count) in [
                ("used", usage.used),
                ("excluded", usage.excluded),
                ("free", usage.free),
            ] {
                let labels = [
                    ("range", usage.range.to_string()),
                    ("space", usage.space.clone()),
                    ("tor", usage.tor.clone().unwrap_or_default()),
                    ("nads", usage.networks.join(",")),
                    ("state", state.into()),
                ];
                gauges.get_or_create(&labels).set(count as f64);
                series.insert(labels);
            }
        }
        // Clearing the gauges first would let a scrape find none.
        for gone in self.series.difference(&series) {
            gauges.remove(gone);
        }
        self.series = series;
        Ok(())
    }
}

impl Task<Agent> for Coordinator {
    const NAME: &str = "cluster-sweep";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        if !*agent.shared.is_coordinator.borrow() {
            self.leases.stop();
            self.nodes.stop();
            agent.metrics.range_addresses.clear();
            return self
                .reporter
                .report(self.sweep.run(&agent.lease_client, &[]).await)
                .await;
        }
        // A run that cannot see the nodes starts every grace period again.
        let entries = self.leases_to_check(agent).await;
        let outcomes = self
            .sweep
            .run(&agent.lease_client, entries.as_deref().unwrap_or_default())
            .await;
        let swept = self.reporter.report(outcomes).await;
        self.count_usage(agent).await.and(entries).and(swept)
    }
}
