//! Why a pod has no interface here.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use cni::call_log::{self, Entry};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use tokio::time::timeout;

use super::Name;
use crate::check::addressing::PATIENCE;
use crate::cli::Global;
use crate::doctor::report::{Finding, Topic};
use crate::node;

/// The interfaces whose last ADD failed, from the node's log of calls.
pub fn failed_adds(name: &Name) -> Vec<Finding> {
    let mut last = BTreeMap::new();
    for path in [format!("{}.1", call_log::PATH), call_log::PATH.into()] {
        let log = fs::read(path).unwrap_or_default();
        let entries = log.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice::<Entry>(line).ok());
        for entry in entries.filter(|entry| entry.verb == "ADD" && name.is(entry.pod.as_ref())) {
            last.insert(entry.ifname.clone(), entry);
        }
    }
    // What failed in an earlier sandbox says nothing of the newest.
    let newest = last.values().max_by_key(|entry| entry.time).map(|entry| entry.container_id.clone());
    let finding = |Entry { ifname, plugin, time, error, .. }| {
        let date = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(time));
        let message = format!("{plugin} failed at {date}: {}", error?);
        Some(Topic::new(ifname, "add").fault(message, "do as that says; the kubelet tries again by itself"))
    };
    last.into_values().filter(|entry| Some(&entry.container_id) == newest.as_ref()).filter_map(finding).collect()
}

/// For a pod of which this node has no trace.
pub async fn whereabouts(global: &Global, options: &node::Options, name: &Name) -> Finding {
    let topic = Topic::new("pod", "sandbox");
    let node = match look_up(global, name).await {
        Ok(Some(pod)) => pod.spec.and_then(|spec| spec.node_name),
        Ok(None) => return topic.fault(format!("the cluster has no pod {name}"), "see `kubectl get pods -A`"),
        Err(_) => {
            let remedy = "run this on the pod's node, which `kubectl get pod -o wide` names";
            return topic.fault(format!("Railyard has attached nothing of {name} on this node"), remedy);
        }
    };
    match node {
        None => topic.fault(format!("{name} is on no node yet"), "`kubectl describe pod` says why it is not scheduled"),
        Some(node) if options.name().ok().as_ref() != Some(&node) => {
            topic.fault(format!("{name} is on node {node}"), format!("run this on {node}, or in its agent"))
        }
        Some(_) => topic.fault(
            format!("{name} is on this node, and Railyard has attached nothing of it"),
            "see that its annotation k8s.v1.cni.cncf.io/networks names a network of Railyard's, and that Multus runs here",
        ),
    }
}

async fn look_up(global: &Global, name: &Name) -> Result<Option<Pod>> {
    let pods: Api<Pod> = Api::namespaced(global.cluster.client().await?, &name.namespace);
    Ok(timeout(PATIENCE, pods.get_opt(&name.name)).await??)
}
