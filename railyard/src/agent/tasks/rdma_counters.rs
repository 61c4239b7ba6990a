//! The RDMA counters of this node's pods. Each run replaces all series, so a pod's series end with the pod.

use anyhow::Result;
use sandbox::{Liveness, Observer};
use vf::HostDevices;

use crate::agent::context::Agent;
use crate::cluster::runner::Task;
use crate::host::attachments::{self, NodeAttachment};
use crate::host::pod_namespace::PodNamespace;
use crate::report::samples::Sample;

pub struct RdmaCounters;

impl Task<Agent> for RdmaCounters {
    const NAME: &str = "rdma-counters";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let samples = &agent.metrics.pod_rdma;
        samples.replace(sample_node(agent).inspect_err(|_| samples.replace(Vec::new()))?);
        Ok(())
    }
}

/// No namespace is held beyond the run, since that would keep a dead pod's VFs and addresses from coming back.
fn sample_node(agent: &Agent) -> Result<Vec<Sample<6>>> {
    let sandboxes = attachments::group_by_sandbox(attachments::all(&agent.node)?);
    let node = HostDevices::open()?;
    let observer = Observer::new()?;
    let mut samples = Vec::new();
    for (sandbox, attachments) in sandboxes {
        if let Liveness::Alive(namespace) = observer.liveness(&sandbox) {
            // A DEL may take a device away while it is read, and must not cost the other pods their series.
            match PodNamespace::enter(&node, namespace)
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

fn sample_pod(inside: &PodNamespace, attachments: &[NodeAttachment]) -> Result<Vec<Sample<6>>> {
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
