//! `railyard doctor job/NAME`: finding a job's `pods`, having each node's agent `observe` them, and `compare`.

mod compare;
mod observe;
mod pods;

use std::collections::BTreeMap;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use kube::Client;
use serde_json::json;

use self::observe::ObservedPod;
pub use self::observe::observe;
use self::pods::JobPod;
pub use self::pods::Selection;
use crate::cluster::agents::{self, Agents};
use crate::fabric::diagnosis::diagnose;
use crate::fabric::report::{NodePort, Reports};
use crate::report::finding::{Finding, Topic, some_of};
use crate::report::{group_by, progress};

pub async fn examine(client: &Client, selection: &Selection) -> Result<Vec<Finding>> {
    let pods = pods::find(client, selection).await?;
    let is_running = |pod: &&JobPod| pod.node.is_some() && pod.phase == "Running";
    let (running, others): (Vec<_>, Vec<_>) = pods.iter().partition(is_running);
    let mut findings = Vec::from_iter(others.into_iter().map(not_running));
    let by_node = group_by(running, |pod| pod.node.as_deref());
    let observed = ask_agents(client, &by_node, &mut findings).await?;
    let reports = Reports::new(client).list().await?;
    let ports = NodePort::all(&reports);
    let diagnoses = diagnose(&ports);
    findings.extend(compare::all(&observed, &diagnoses));
    // A pod that cannot start has no interface yet, and a faulty rail of its node may be why.
    for pod in pods.iter().filter(|pod| pod.phase == "Pending") {
        let of_node = diagnoses
            .iter()
            .filter(|diagnosis| pod.node.as_deref() == Some(diagnosis.port.node()));
        findings.extend(of_node.filter_map(|diagnosis| diagnosis.finding(&pod.name)));
    }
    Ok(findings)
}

fn not_running(pod: &JobPod) -> Finding {
    let place = pod
        .node
        .as_ref()
        .map_or("with no node".into(), |node| format!("on {node}"));
    Topic::new(&pod.name, "phase").fault(
        format!("it is {} {place}", pod.phase),
        "read its events with `kubectl describe pod`",
    )
}

async fn ask_agents<'a>(
    client: &Client,
    by_node: &BTreeMap<&str, Vec<&'a JobPod>>,
    findings: &mut Vec<Finding>,
) -> Result<Vec<(&'a JobPod, ObservedPod)>> {
    let agents = Agents::find(client).await?;
    let bar = progress("asking nodes".into(), Some(by_node.len().try_into()?));
    let ask = async |(node, pods): (&&str, &Vec<&JobPod>)| {
        let uids = Vec::from_iter(pods.iter().map(|pod| &pod.uid));
        agents
            .ask::<Vec<ObservedPod>>(node, &json!({"pods": uids}), observe::SAMPLE_TIME)
            .await
    };
    let answers = stream::iter(by_node)
        .map(ask)
        .buffered(agents::AT_ONCE)
        .inspect(|_| bar.inc(1));
    let mut observed = Vec::new();
    for ((node, pods), answer) in by_node.iter().zip(answers.collect::<Vec<_>>().await) {
        match answer {
            Ok(answer) => observed.extend(pods.iter().copied().zip(answer)),
            Err(error) => {
                let names = some_of(pods.iter().map(|pod| &pod.name));
                findings.push(Topic::new(node, "agent").fault(
                    format!("{names} cannot be examined: {error:#}"),
                    agents::REMEDY,
                ));
            }
        }
    }
    Ok(observed)
}
