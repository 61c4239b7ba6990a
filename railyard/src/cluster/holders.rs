//! What the API server says of a Lease's pod and node.

use std::collections::HashMap;

use addresses::lease::{Holder, PodHolder};
use addresses::node::Identity;
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::api::{GetParams, ObjectMeta};
use kube::core::Request;
use kube::{Api, Client};
use serde::Deserialize;

use super::leases::LeaseEntry;

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// The part of a Pod that bears on its addresses.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodObject {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    status: PodStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
}

impl PodObject {
    /// The runtime knows a static pod by its manifest's hash, not by the UID of its mirror.
    pub fn mirrored_uid(&self) -> Option<&String> {
        self.metadata
            .annotations
            .as_ref()?
            .get("kubernetes.io/config.mirror")
    }

    /// Whether the pod has a node and has not ended.
    pub fn may_have_a_sandbox(&self) -> bool {
        !self.spec.node_name.is_empty()
            && !["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }
}

/// The pod that a holder names, if the API server can be asked about it.
pub fn pod_of(pod_holder: &PodHolder) -> Option<&model::Pod> {
    pod_holder
        .pod
        .as_ref()
        .filter(|pod| !pod.namespace.is_empty())
}

/// The pod with this name and UID. If the runtime gave no UID, the name alone decides.
pub async fn pod(client: &Client, pod: &model::Pod) -> Result<Option<PodObject>> {
    let pods = Request::new(format!(
        "/api/v1/namespaces/{}/pods",
        path_segment(&pod.namespace)
    ));
    let found = match client
        .request::<PodObject>(pods.get(&path_segment(&pod.name), &GetParams::default())?)
        .await
    {
        // A proxy's bare 404 has no reason, and says nothing about a pod.
        Err(kube::Error::Api(status)) if status.reason == "NotFound" => return Ok(None),
        found => found.with_context(|| format!("cannot look up pod {pod}"))?,
    };
    let is_same = pod.uid.is_none()
        || pod.uid == found.metadata.uid
        || pod.uid.as_ref() == found.mirrored_uid();
    Ok(is_same.then_some(found))
}

pub async fn node(client: &Client, name: &str) -> Result<Option<Node>> {
    let node = Api::all(client.clone()).get_opt(&path_segment(name)).await;
    node.with_context(|| format!("cannot look up node {name}"))
}

/// Names come from Leases, and none may lead to another resource.
fn path_segment(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect()
}

/// The part of a Node that bears on its addresses.
#[derive(Clone, Debug)]
pub struct NodeSummary {
    /// The machine's identity, as the kubelet reports it.
    pub identity: Identity,
    pub is_ready: bool,
    /// Whether an operator has declared the node powered off.
    pub is_out_of_service: bool,
}

impl NodeSummary {
    pub fn from_node(node: Node) -> Self {
        let status = node.status.unwrap_or_default();
        let taints = node.spec.and_then(|spec| spec.taints);
        let info = status.node_info.unwrap_or_default();
        let known = |id: String| (!id.is_empty()).then_some(id);
        Self {
            identity: Identity {
                name: node.metadata.name.unwrap_or_default(),
                machine_id: known(info.machine_id),
                product_uuid: known(info.system_uuid.to_lowercase()),
                boot_id: info.boot_id,
            },
            is_ready: status
                .conditions
                .iter()
                .flatten()
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            is_out_of_service: taints
                .iter()
                .flatten()
                .any(|taint| taint.key == OUT_OF_SERVICE),
        }
    }
}

/// What has become of a Lease's node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeStanding {
    /// Also for a Lease that names no node.
    InService,
    OutOfService,
    Deleted,
    /// Another machine has the node's name.
    Replaced,
}

impl NodeStanding {
    pub fn from_lease(entry: &LeaseEntry, node: Option<&NodeSummary>) -> Self {
        let holder = &entry.stored.lease.holder;
        let is_anothers = |identity: &Identity| match holder {
            Holder::Pod(holder) => !identity.owns(holder),
            Holder::Device(holder) => !identity.owns_device(holder),
            _ => false,
        };
        match node {
            _ if entry.node().is_none() => Self::InService,
            None => Self::Deleted,
            // A node that is up gives its devices' addresses to whatever pod tolerates the taint.
            Some(node)
                if node.is_ready
                    && matches!(holder, Holder::Device(_))
                    && !is_anothers(&node.identity) =>
            {
                Self::InService
            }
            Some(node) if node.is_out_of_service => Self::OutOfService,
            Some(node) if is_anothers(&node.identity) => Self::Replaced,
            Some(_) => Self::InService,
        }
    }

    pub fn from_each(
        entries: Vec<LeaseEntry>,
        nodes: &HashMap<String, NodeSummary>,
    ) -> Vec<(LeaseEntry, Self)> {
        let with_standing = |entry: LeaseEntry| {
            let standing = Self::from_lease(&entry, entry.node().and_then(|name| nodes.get(name)));
            (entry, standing)
        };
        entries.into_iter().map(with_standing).collect()
    }
}
