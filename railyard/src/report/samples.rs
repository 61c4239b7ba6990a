//! Metrics whose series are all replaced at once, so that a series ends with its subject.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch::Sender;

pub type MetricLabels<const N: usize> = [(&'static str, String); N];
pub type Sample<const N: usize> = (MetricLabels<N>, u64);

/// Clones share their series.
#[derive(Clone, Debug)]
pub struct Samples<const N: usize> {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    series: Sender<Vec<Sample<N>>>,
}

impl<const N: usize> Samples<N> {
    /// `kind` is a counter or a gauge.
    pub fn register(
        registry: &mut Registry,
        name: &'static str,
        help: &'static str,
        kind: MetricType,
    ) -> Self {
        let samples = Self {
            name,
            help,
            kind,
            series: Sender::default(),
        };
        registry.register_collector(Box::new(samples.clone()));
        samples
    }

    pub fn replace(&self, series: Vec<Sample<N>>) {
        self.series.send_replace(series);
    }
}

impl<const N: usize> Collector for Samples<N> {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut metric = encoder.encode_descriptor(self.name, self.help, None, self.kind)?;
        self.series.borrow().iter().try_for_each(|(labels, value)| {
            let series = metric.encode_family(labels)?;
            match self.kind {
                MetricType::Counter => ConstCounter::new(*value).encode(series),
                _ => ConstGauge::new(value.cast_signed()).encode(series),
            }
        })
    }
}
