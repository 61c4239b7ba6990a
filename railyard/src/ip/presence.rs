//! What the API server says of a Lease's pod and node.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::api::{GetParams, ObjectMeta};
use kube::core::Request;
use kube::{Api, Client};
use serde::Deserialize;

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// The little of a Pod that bears on its addresses.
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
    /// Whether it has a node and has not ended.
    pub fn may_have_a_sandbox(&self) -> bool {
        !self.spec.node_name.is_empty() && !["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }
}

/// This very pod, and not a successor of its name; any of its name if the runtime gave no UID.
pub async fn pod(client: &Client, pod: &cni::Pod) -> Result<Option<PodObject>> {
    let pods = Request::new(format!("/api/v1/namespaces/{}/pods", path_segment(&pod.namespace)));
    let found = match client.request::<PodObject>(pods.get(&path_segment(&pod.name), &GetParams::default())?).await {
        // A proxy's bare 404 has no reason, and says nothing about a pod.
        Err(kube::Error::Api(status)) if status.reason == "NotFound" => return Ok(None),
        found => found.with_context(|| format!("cannot look up pod {pod}"))?,
    };
    // The runtime knows a static pod by its manifest's hash, not by the UID of its mirror.
    let mirrored = found.metadata.annotations.as_ref().and_then(|notes| notes.get("kubernetes.io/config.mirror"));
    let is_same = pod.uid.is_none() || pod.uid == found.metadata.uid || pod.uid.as_ref() == mirrored;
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

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Whether an operator has declared it powered off.
pub fn is_out_of_service(node: &Node) -> bool {
    node.spec.iter().flat_map(|spec| &spec.taints).flatten().any(|taint| taint.key == OUT_OF_SERVICE)
}
