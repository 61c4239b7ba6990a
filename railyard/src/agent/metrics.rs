//! The agent's metrics, which are registered once and outlive a task that panics.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use tokio::sync::watch::Sender;

use crate::sweep::reporter::SweepMetrics;

pub type MetricLabels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    pub credential_expiry: Gauge,
    pub calls: Family<MetricLabels<3>, Counter>,
    pub call_durations: Family<MetricLabels<2>, Histogram>,
    pub sweeps: SweepMetrics,
    pub node_addresses: Gauge,

    pub resource_devices: Family<MetricLabels<2>, Gauge>,
    pub allocations: Family<MetricLabels<2>, Counter>,
    pub pod_rdma: RdmaSamples,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let pod_rdma = RdmaSamples::default();
        registry.register_collector(Box::new(pod_rdma.clone()));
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
            pod_rdma,
        }
    }
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

pub type RdmaSample = (MetricLabels<6>, u64);

/// Counters that the kernel keeps, as they were last read.
#[derive(Clone, Debug, Default)]
pub struct RdmaSamples(pub Sender<Vec<RdmaSample>>);

impl Collector for RdmaSamples {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let help = "The counters of each pod's RDMA ports, under their driver's names";
        let mut metric = encoder.encode_descriptor("pod_rdma", help, None, MetricType::Counter)?;
        self.0.borrow().iter().try_for_each(|(labels, count)| {
            ConstCounter::new(*count).encode(metric.encode_family(labels)?)
        })
    }
}
