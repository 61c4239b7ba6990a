//! `railyard doctor`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::global::Global;
use super::part::Part;
use crate::cluster::leases::LeaseClient;
use crate::doctor::{self, pod, tors};
use crate::host::node;
use crate::report::ExitStatus;
use crate::report::finding::{Finding, Topic, conclude};
use crate::resources;
use crate::resources::config::Config;
use crate::resources::current::Offered;

/// Say what keeps the cluster, this node or one of its pods from working, and what to do about it
///
/// For a node or a pod, run it as root on the node, or in the node's agent. Without root it judges only the cluster.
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
    pod: Option<pod::Name>,
    /// Judge only this node, or only the cluster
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
        let only = self
            .only
            .or((!geteuid().is_root() && !names_a_part).then_some(Part::Cluster));
        ensure!(
            geteuid().is_root() || only == Some(Part::Cluster),
            "only root can read the plugins' files and enter a pod's namespace: use sudo"
        );
        let config = self.resources.config(&self.node);
        let bad_config = config
            .as_ref()
            .err()
            .map(|error| Topic::new("device config", "config").fault(error, "correct it"));
        let config = config.unwrap_or_default();
        let findings = match &self.pod {
            Some(name) => pod::examine(&global.cluster, &self.node, config.as_ref(), name).await?,
            None => self.examine(global, only, config.as_ref()).await?,
        };
        conclude(
            findings.into_iter().chain(bad_config).collect(),
            global.output,
        )
    }

    async fn examine(
        &self,
        global: &Global,
        only: Option<Part>,
        config: Option<&Config>,
    ) -> Result<Vec<Finding>> {
        if only == Some(Part::Cluster) {
            let nads = tors::nads(&global.cluster)
                .await
                .context("cannot judge the cluster (for this node, use sudo)")?;
            let whole = doctor::cluster::check(
                &LeaseClient::connect(&global.cluster).await?,
                &nads,
                config,
            )
            .await?;
            return Ok([tors::networks(&self.configs, &Ok(nads))?.findings, whole].concat());
        }
        if !self.configs.is_empty() {
            return doctor::node::examine(
                &self.node,
                &self.pfs,
                tors::networks(&self.configs, &Ok(Vec::new()))?,
            )
            .await;
        }
        let (nads, files) = (
            tors::nads(&global.cluster).await,
            tors::files_in(&self.node.config_dir.with_file_name(""))?,
        );
        let mut findings =
            doctor::node::examine(&self.node, &self.pfs, tors::networks(&files, &nads)?).await?;
        let unchecked = |subject, error| {
            vec![Topic::new(subject, "whole").note(error, "run this with a kubeconfig")]
        };
        if let Some(config) = config {
            let offered =
                Offered::observe(config, &global.cluster, &self.resources, &self.node).await;
            findings.extend(offered.map_or_else(
                |error| unchecked("node", error),
                |offered| offered.findings(),
            ));
        }
        if let (Ok(nads), None) = (&nads, only) {
            let whole =
                doctor::cluster::check(&LeaseClient::connect(&global.cluster).await?, nads, config)
                    .await;
            findings.extend(whole.unwrap_or_else(|error| unchecked("cluster", error)));
        }
        Ok(findings)
    }
}
