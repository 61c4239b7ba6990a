//! The RDMA counters of this node's pods. Each pass replaces them all, so a pod's series end with it.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;
use sandbox::{Liveness, Observer};
use vf::HostDevices;

use crate::agent::Agent;
use crate::cluster::runner::Duty;
use crate::doctor::pod::Inside;
use crate::host::attachments::{self, Attachment};

type Sample = ([(&'static str, String); 6], u64);

#[derive(Debug, Default)]
struct Samples(Mutex<Vec<Sample>>);

impl Samples {
    fn replace(&self, samples: Vec<Sample>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = samples;
    }
}

impl Collector for Samples {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let help = "The counters of each pod's RDMA ports, under their driver's names";
        let mut metric = encoder.encode_descriptor("pod_rdma", help, None, MetricType::Counter)?;
        let samples = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        samples.iter().try_for_each(|(labels, count)| {
            ConstCounter::new(*count).encode(metric.encode_family(labels)?)
        })
    }
}

pub struct RdmaCounters(Arc<Samples>);

impl RdmaCounters {
    pub fn new(metrics: &mut Registry) -> Self {
        let samples = Arc::new(Samples::default());
        metrics.register_collector(Box::new(Arc::clone(&samples)));
        Self(samples)
    }
}

impl Duty for RdmaCounters {
    const NAME: &str = "rdma-counters";

    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        self.0
            .replace(sample_node(agent).inspect_err(|_| self.0.replace(Vec::new()))?);
        Ok(())
    }
}

/// No namespace is held beyond the pass, since that would keep a dead pod's VFs and addresses from coming back.
fn sample_node(agent: &Agent) -> Result<Vec<Sample>> {
    let sandboxes = attachments::by_sandbox(attachments::all(&agent.node)?);
    let (node, observer, mut samples) = (HostDevices::open()?, Observer::new()?, Vec::new());
    for (sandbox, attachments) in sandboxes {
        if let Liveness::Alive(namespace) = observer.liveness(&sandbox) {
            // A DEL may take a device away while it is read, and must not cost the other pods their series.
            match Inside::enter(&node, namespace)
                .and_then(|inside| sample_pod(&inside, &attachments))
            {
                Ok(for_pod) => samples.extend(for_pod),
                Err(error) => {
                    log::warn!("no RDMA counters of {}: {error:#}", sandbox.path.display())
                }
            }
        }
    }
    Ok(samples)
}

fn sample_pod(inside: &Inside, attachments: &[Attachment]) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for rail in &inside.rails {
        let attachment = attachments
            .iter()
            .find(|attachment| attachment.owner.ifname.as_str() == rail.link.name);
        let Some(pod) = attachment.and_then(|attachment| attachment.pod.as_ref()) else {
            continue;
        };
        for (counter, count) in inside
            .rdma_sysfs
            .rdma_counters(&rail.device.name, rail.port.number)?
        {
            let labels = [
                ("namespace", pod.namespace.clone()),
                ("pod", pod.name.clone()),
                ("interface", rail.link.name.clone()),
                ("device", rail.device.name.clone()),
                ("port", rail.port.number.to_string()),
                ("counter", counter),
            ];
            samples.push((labels, count));
        }
    }
    Ok(samples)
}
