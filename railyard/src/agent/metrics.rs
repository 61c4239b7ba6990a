//! The agent's metrics, which are registered once and outlive a task that panics.

use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::report::samples::{MetricLabels, Samples};
use crate::sweep::reporter::SweepMetrics;

pub struct Metrics {
    pub credential_expiry: Gauge,
    pub calls: Family<MetricLabels<3>, Counter>,
    pub call_durations: Family<MetricLabels<2>, Histogram>,
    pub sweeps: SweepMetrics,
    pub node_addresses: Gauge,

    pub resource_devices: Family<MetricLabels<2>, Gauge>,
    pub allocations: Family<MetricLabels<2>, Counter>,
    pub pod_rdma: Samples<6>,
    pub port_pause: Samples<3>,
    pub port_congestion: Samples<3>,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let call_durations: Family<_, _> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 17)));
        registry.register(
            "call_duration_seconds",
            "How long ADDs and DELs took",
            call_durations.clone(),
        );
        Self {
            credential_expiry: add(
                registry,
                "credential_expiry_timestamp_seconds",
                "When the plugins' token expires",
            ),
            calls: add(
                registry,
                "calls",
                "ADDs and DELs of each plugin, by CNI error code (0 is success)",
            ),
            call_durations,
            sweeps: SweepMetrics::register(registry),
            node_addresses: add(
                registry,
                "node_addresses",
                "The addresses that this node's pods hold",
            ),
            resource_devices: add(
                registry,
                "resource_devices",
                "The devices of each resource, by health",
            ),
            allocations: add(
                registry,
                "allocations",
                "The kubelet's requests for a container's devices",
            ),
            pod_rdma: Samples::register(
                registry,
                "pod_rdma",
                "The counters of each pod's RDMA ports, under their driver's names",
                MetricType::Counter,
            ),
            port_pause: Samples::register(
                registry,
                "port_pause",
                "The counters of each rail's pause frames, under their driver's names",
                MetricType::Counter,
            ),
            port_congestion: Samples::register(
                registry,
                "port_congestion",
                "The counters of each rail's ECN marks and congestion notifications, under their driver's names",
                MetricType::Counter,
            ),
        }
    }
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}
