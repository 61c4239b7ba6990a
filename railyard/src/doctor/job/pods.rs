//! Finding a job's pods.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Client, Resource};

use crate::cluster::pages;
use crate::host::rails::natural_order;
use crate::report::finding::listed;

/// The labels in which JobSet, Kubeflow, Volcano and Kubernetes name a pod's job. A JobSet is made of Jobs, so it is first.
const JOB_LABELS: [&str; 4] = [
    "jobset.sigs.k8s.io/jobset-name",
    "training.kubeflow.org/job-name",
    "volcano.sh/job-name",
    "batch.kubernetes.io/job-name",
];
const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";

pub enum Selection {
    Job {
        namespace: Option<String>,
        name: String,
    },
    Labels(String),
}

pub struct JobPod {
    pub namespace: String,
    /// With its namespace.
    pub name: String,
    pub uid: String,
    pub node: Option<String>,
    pub phase: String,
    /// False for a launcher, which needs no rail.
    pub wants_rails: bool,
}

impl JobPod {
    fn from_object(pod: Pod) -> Option<Self> {
        let (metadata, spec) = (pod.metadata, pod.spec?);
        let namespace = metadata.namespace?;
        Some(Self {
            name: format!("{namespace}/{}", metadata.name?),
            uid: metadata.uid?,
            node: spec.node_name,
            phase: pod.status?.phase?,
            wants_rails: spec.resource_claims.is_some()
                || metadata
                    .annotations
                    .is_some_and(|all| all.contains_key(NETWORKS)),
            namespace,
        })
    }
}

/// The pods that have not ended, in the order of their names.
pub async fn find(client: &Client, selection: &Selection) -> Result<Vec<JobPod>> {
    let (namespace, name) = match selection {
        Selection::Job { namespace, name } => (namespace.as_deref(), name),
        Selection::Labels(selector) => {
            ensure!(
                !selector.trim().is_empty(),
                "--selector is empty: name labels, as in app=trainer"
            );
            let pods = list(client, None, selector).await?;
            ensure!(
                !pods.is_empty(),
                "no pod that has not ended has the labels {selector:?}"
            );
            return Ok(pods);
        }
    };
    for label in JOB_LABELS {
        let pods = list(client, namespace, &format!("{label}={name}")).await?;
        let namespaces = BTreeSet::from_iter(pods.iter().map(|pod| &pod.namespace));
        match namespaces.len() {
            0 => {}
            1 => return Ok(pods),
            _ => bail!(
                "the namespaces {} each have a job {name}: write NAMESPACE/job/{name}",
                listed(namespaces)
            ),
        }
    }
    bail!(
        "no pod that has not ended belongs to a job {name}: check the name, or choose the pods with --selector"
    )
}

async fn list(client: &Client, namespace: Option<&str>, labels: &str) -> Result<Vec<JobPod>> {
    let selection = ListParams::default()
        .labels(labels)
        .fields("status.phase!=Succeeded,status.phase!=Failed");
    let mut pods = pages::list(
        client,
        &Pod::url_path(&(), namespace),
        selection,
        JobPod::from_object,
    )
    .await?;
    pods.sort_by_cached_key(|pod| natural_order(&pod.name));
    Ok(pods)
}
