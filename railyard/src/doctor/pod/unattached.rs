//! What the cluster says of a pod of which this node has no trace: what it waits for, or why it needs nothing.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use netlink::RdmaMode;
use serde::Deserialize;
use tokio::time::timeout;
use vf::HostDevices;

use super::Name;
use crate::check::addressing::TIMEOUT;
use crate::check::network::Review;

use crate::cluster;
use crate::doctor::offers::Offers;
use crate::doctor::tors;
use crate::host::hca::Hcas;
use crate::host::node;
use crate::report::finding::{Finding, Status, Topic, listed};
use crate::resources::config::Config;

const REQUEST: &str = "k8s.v1.cni.cncf.io/networks";
const STATUS: &str = "k8s.v1.cni.cncf.io/network-status";

/// An entry of either annotation.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Selection {
    name: String,
    namespace: Option<String>,
    default: bool,
}

pub async fn explain(
    cluster: &cluster::Options,
    options: &node::Options,
    config: Option<&Config>,
    name: &Name,
) -> Result<Vec<Finding>> {
    let topic = Topic::new("pod", "sandbox");
    let (client, pod) = match look_up(cluster, name).await {
        Ok((client, Some(pod))) => (client, pod),
        Ok(_) => {
            return Ok(vec![topic.fault(
                format!("the cluster has no pod {name}"),
                "see `kubectl get pods -A`",
            )]);
        }
        Err(_) => {
            let remedy = "run this on the pod's node, which `kubectl get pod -o wide` names";
            return Ok(vec![topic.fault(
                format!("Railyard has attached nothing of {name} on this node"),
                remedy,
            )]);
        }
    };
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
    if let Some(node) = node.filter(|node| options.name().ok().as_ref() != Some(node)) {
        return Ok(vec![topic.fault(
            format!("{name} is on node {node}"),
            format!("run this on {node}, or in its agent"),
        )]);
    }
    let mut findings = match pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref())
    {
        Some("Running") => of_running(&pod, config)?,
        _ => of_waiting(cluster, &client, &pod, config).await?,
    };
    if findings
        .iter()
        .all(|finding| finding.status == Status::Warning)
    {
        findings.push(match (node, requested(&pod).is_empty()) {
            (None, _) => topic.fault(
                format!("{name} is on no node yet"),
                "`kubectl describe pod` says why it is not scheduled",
            ),
            (_, true) => topic.fault(
                format!("{name} asks for no network"),
                format!("name its NADs in its annotation {REQUEST}"),
            ),
            (_, false) => topic.fault(
                format!("{name} is on this node, and Railyard has attached nothing of it"),
                "see that Multus runs here; `kubectl describe pod` has its errors",
            ),
        });
    }
    Ok(findings)
}

async fn look_up(cluster: &cluster::Options, name: &Name) -> Result<(Client, Option<Pod>)> {
    let client = cluster.client().await?;
    let pod = timeout(
        TIMEOUT,
        Api::namespaced(client.clone(), &name.namespace).get_opt(&name.name),
    )
    .await??;
    Ok((client, pod))
}

/// Its NADs, as `namespace/name`. Multus takes JSON, or `[namespace/]name[@interface]` with commas.
fn requested(pod: &Pod) -> Vec<String> {
    let text = pod.annotations().get(REQUEST).map_or("", String::as_str);
    let brief = |item: &str| Selection {
        name: item.split('@').take(1).collect::<String>().trim().into(),
        ..Selection::default()
    };
    let selections: Vec<Selection> =
        serde_json::from_str(text).unwrap_or_else(|_| text.split(',').map(brief).collect());
    let in_full = |Selection {
                       name, namespace, ..
                   }| match name.contains('/') {
        true => name,
        false => format!(
            "{}/{name}",
            namespace.or(pod.namespace()).unwrap_or_default()
        ),
    };
    selections
        .into_iter()
        .filter(|it| !it.name.is_empty())
        .map(in_full)
        .collect()
}

fn resources(pod: &Pod) -> impl Iterator<Item = &String> {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    containers
        .filter_map(|container| container.resources.as_ref()?.limits.as_ref())
        .flat_map(|limits| limits.keys())
}

fn of_running(pod: &Pod, config: Option<&Config>) -> Result<Vec<Finding>> {
    let attached: Vec<Selection> = pod
        .annotations()
        .get(STATUS)
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default();
    let networks: Vec<&String> = attached
        .iter()
        .filter(|it| !it.default)
        .map(|it| &it.name)
        .collect();
    let mut findings = Vec::from_iter((!networks.is_empty()).then(|| {
        let message = format!(
            "it runs on {}, which other plugins have attached, as before a migration",
            listed(networks)
        );
        let remedy = format!(
            "nothing is wrong; `railyard ip list --pod {}` shows its Leases",
            pod.name_any()
        );
        Topic::new("pod", "sandbox").note(message, remedy)
    }));
    // The prefix is that of upstream's device plugin.
    let is_shared = |name: &&String| {
        name.starts_with("rdma/")
            || config.is_some_and(|config| config.shared.iter().any(|it| it.name.as_str() == *name))
    };
    for resource in resources(pod).filter(is_shared) {
        let (topic, Hcas { all, mode }) = (
            Topic::new(resource, "rdma"),
            Hcas::observe(&HostDevices::open()?)?,
        );
        let entry =
            config.and_then(|config| config.shared.iter().find(|it| it.name.as_str() == resource));
        let usable = all
            .iter()
            .filter(|hca| hca.is_active && entry.is_none_or(|entry| entry.selector.matches(hca)));
        findings.push(match (mode, Vec::from_iter(usable.map(|hca| &hca.name))) {
            (Some(RdmaMode::Exclusive), _) => topic.fault(
                "the node is in exclusive RDMA namespace mode, in which no pod sees its HCAs",
                "run `rdma system set netns shared`",
            ),
            (_, names) if names.is_empty() => topic.fault(
                "none of its HCAs has an active port",
                "check their links and cables",
            ),
            (_, names) => topic.ok(format!("the pod shares {} with the node", listed(names))),
        });
    }
    Ok(findings)
}

async fn of_waiting(
    cluster: &cluster::Options,
    client: &Client,
    pod: &Pod,
    config: Option<&Config>,
) -> Result<Vec<Finding>> {
    let (objects, offers) = (tors::nads(cluster).await?, Offers::list(client).await?);
    let mut review = Review {
        is_strict: true,
        ..Review::default()
    };
    for name in requested(pod) {
        let Some(nad) = objects.iter().find(|nad| nad.full_name() == name) else {
            let remedy = format!("create it, or correct the pod's annotation {REQUEST}");
            review.findings.push(
                Topic::new("pod", "networks").fault(format!("there is no NAD {name}"), remedy),
            );
            continue;
        };
        let unasked = nad
            .resource
            .as_ref()
            .filter(|own| resources(pod).all(|it| it != *own));
        review
            .findings
            .extend(offers.check(nad, config).or(unasked.map(|resource| {
                let message =
                    format!("no container asks for {resource}, from which NAD {name} takes its VF");
                Topic::new("pod", "resource").fault(message, "add it to the container's limits")
            })));
        review.add_nad(nad);
    }
    review
        .findings
        .retain(|finding| matches!(finding.status, Status::Warning | Status::Fault));
    Ok(review.findings)
}
