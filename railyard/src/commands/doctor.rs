//! `railyard doctor`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use nix::unistd::geteuid;

use super::global::Global;
use super::part::Part;
use crate::doctor::{self, Coverage, Inputs, pod};
use crate::host::node;
use crate::report::ExitStatus;
use crate::report::finding::{Topic, conclude};
use crate::resources;

/// Say what keeps the cluster, this node or one of its pods from working, and what to do about it
///
/// For a node or a pod, run it as root on the node, or in the node's agent. Without root it checks only the cluster.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard doctor
  railyard doctor --only cluster     from anywhere: whether NADs, device config, PFs and Leases fit together
  railyard doctor --pf ens1f0,ens2f0 --config rails.nad.yaml
  railyard doctor default/worker-0
  kubectl -n railyard exec AGENT_POD -c agent -- railyard doctor default/worker-0")]
pub struct Command {
    /// The pod to examine, in place of the node
    #[arg(value_name = "NAMESPACE/POD", conflicts_with_all = ["pfs", "configs", "only"])]
    pod: Option<pod::PodName>,
    /// Check only this node, or only the cluster
    #[arg(long, ignore_case = true, value_name = "PART")]
    only: Option<Part>,
    /// The PFs that are rails, by link name or PCI address [default: every NIC with SR-IOV or RDMA]
    #[arg(long = "pf", value_name = "NAMES", value_delimiter = ',')]
    pfs: Vec<String>,
    /// A file of networks, as for `railyard check` [default: the cluster's NADs, and the node's CNI configs]
    #[arg(long = "config", value_name = "FILE")]
    configs: Vec<PathBuf>,
    #[command(flatten)]
    resources: resources::Options,
    #[command(flatten)]
    node: node::Options,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let names_a_part = self.pod.is_some() || !self.pfs.is_empty() || !self.configs.is_empty();
        let is_root = geteuid().is_root();
        let is_cluster_only = match self.only {
            Some(part) => part == Part::Cluster,
            None => !is_root && !names_a_part,
        };
        ensure!(
            is_root || is_cluster_only,
            "only root can read the plugins' files and enter a pod's namespace: use sudo"
        );
        let config = self.resources.config(&self.node);
        let inputs = &Inputs {
            cluster: &global.cluster,
            node: &self.node,
            resources: &self.resources,
            device_config: config.as_ref().ok().and_then(Option::as_ref),
            pfs: &self.pfs,
            network_files: &self.configs,
        };
        let mut findings = match &self.pod {
            Some(name) => pod::examine(inputs, name).await?,
            None if is_cluster_only => doctor::examine_cluster(inputs).await?,
            None if self.only.is_some() => doctor::examine_node(inputs, Coverage::NodeOnly).await?,
            None => doctor::examine_node(inputs, Coverage::NodeAndCluster).await?,
        };
        if let Err(error) = config {
            findings.push(Topic::new("device config", "config").fault(error, "correct it"));
        }
        conclude(findings, global.output)
    }
}
