//! Diagnosis of the cluster, of a job, of a node and of a pod. Each check returns findings, and prints nothing.
//!
//! `node`, `cluster` and `pod` each call their checks in the order of the report. CONTRIBUTING.md says how to add one.

mod cluster;
mod credential;
mod gpu_direct;
pub mod job;
mod lossless;
mod memlock;
mod networks;
pub mod nics;
mod node;
mod offers;
pub mod pod;
mod siblings;
mod tors;

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::cluster::leases::LeaseClient;
use crate::report::finding::{Finding, Topic};
use crate::resources::config::DeviceConfig;
use crate::resources::current::Offered;

/// What the command line says of the cluster and the node.
pub struct Inputs<'a> {
    pub cluster: &'a crate::cluster::Options,
    pub node: &'a crate::host::node::Options,
    pub resources: &'a crate::resources::Options,
    pub device_config: Option<&'a DeviceConfig>,
    /// The PFs that are rails; empty for every NIC.
    pub pfs: &'a [String],
    /// Files of networks; empty for the cluster's NADs and the node's CNI configs.
    pub network_files: &'a [PathBuf],
}

/// How much `examine_node` covers.
#[derive(PartialEq)]
pub enum Coverage {
    NodeOnly,
    NodeAndCluster,
}

pub async fn examine_cluster(inputs: &Inputs<'_>) -> Result<Vec<Finding>> {
    let nads = networks::list_nads(inputs.cluster)
        .await
        .context("cannot check the cluster (for this node, use sudo)")?;
    let lease_client = LeaseClient::connect(inputs.cluster).await?;
    let findings = cluster::check(&lease_client, &nads, inputs.device_config).await?;
    Ok([
        networks::review(inputs.network_files, &Ok(nads))?.findings,
        findings,
    ]
    .concat())
}

pub async fn examine_node(inputs: &Inputs<'_>, coverage: Coverage) -> Result<Vec<Finding>> {
    if !inputs.network_files.is_empty() {
        return node::check(
            inputs,
            networks::review(inputs.network_files, &Ok(Vec::new()))?,
        )
        .await;
    }
    let nads = networks::list_nads(inputs.cluster).await;
    let files = networks::files_in(&inputs.node.config_dir.with_file_name(""))?;
    let mut findings = node::check(inputs, networks::review(&files, &nads)?).await?;
    let unchecked =
        |subject, error| Topic::new(subject, "whole").note(error, "run this with a kubeconfig");
    if let Some(config) = inputs.device_config {
        match Offered::observe(config, inputs.cluster, inputs.resources, inputs.node).await {
            Ok(offered) => findings.extend(offered.findings()),
            Err(error) => findings.push(unchecked("node", error)),
        }
    }
    if coverage == Coverage::NodeAndCluster
        && let Ok(nads) = nads
    {
        let lease_client = LeaseClient::connect(inputs.cluster).await?;
        match cluster::check(&lease_client, &nads, inputs.device_config).await {
            Ok(found) => findings.extend(found),
            Err(error) => findings.push(unchecked("cluster", error)),
        }
    }
    Ok(findings)
}
