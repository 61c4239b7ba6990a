//! What the controller's tasks share.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use addresses::store::Query;
use addresses::store::object::{self, Object};
use anyhow::Result;
use kube::runtime::watcher::Config;
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::Mutex;

use super::lease_summary::LeaseSummary;
use crate::cluster::events::Events;
use crate::cluster::leases::LeaseClient;
use crate::cluster::watch::WatchCache;
use crate::report::samples::Samples;
use crate::sweep::reporter::SweepMetrics;

pub type RangeLabels = [(&'static str, String); 5];

/// The context of every task. Unlike a task's own state, the context outlives a task's panic.
pub struct Controller {
    pub lease_client: LeaseClient,
    pub interval: Duration,
    pub sweeps: SweepMetrics,
    pub range_addresses: Family<RangeLabels, Gauge<f64, AtomicU64>>,
    pub port_states: Samples<6>,
    pub withheld_ports: Gauge,
    /// The cluster's only watch of Leases.
    leases: Mutex<WatchCache<Object, LeaseSummary>>,
}

impl Controller {
    pub fn new(lease_client: LeaseClient, interval: Duration, registry: &mut Registry) -> Self {
        let all = Config::default().labels(&object::selector(&Query::All));
        let range_addresses = Family::default();
        let help = "The used, excluded and free addresses of each range";
        registry.register("range_addresses", help, range_addresses.clone());
        let withheld_ports = Gauge::default();
        registry.register(
            "withheld_ports",
            "The ports whose devices are withheld",
            withheld_ports.clone(),
        );
        Self {
            leases: Mutex::new(WatchCache::new(
                lease_client.api(),
                all,
                LeaseSummary::from_object,
            )),
            lease_client,
            interval,
            sweeps: SweepMetrics::register(registry),
            range_addresses,
            port_states: Samples::register(
                registry,
                "port_state",
                "The state of each node's rails",
                MetricType::Gauge,
            ),
            withheld_ports,
        }
    }

    pub async fn read_leases<R>(
        &self,
        view: impl FnOnce(&mut dyn Iterator<Item = &LeaseSummary>) -> R,
    ) -> Result<R> {
        self.leases.lock().await.read(view).await
    }

    pub fn events(&self) -> Events {
        Events::new(
            &self.lease_client.client,
            "railyard.cni/controller",
            "controller",
        )
    }
}
