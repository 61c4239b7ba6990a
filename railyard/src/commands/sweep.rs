//! `railyard sweep`.

use anyhow::Result;

use super::global::Global;
use super::part::Part;
use crate::cluster::leases::LeaseClient;
use crate::cluster::nad::networks;
use crate::host::node;
use crate::report::ExitStatus;
use crate::report::outcome::report;
use crate::sweep::cluster::{self, ClusterSweep};
use crate::sweep::{NodeSweep, SweepMode, exclude_pf_addresses};

/// Give back what dead pods held, and restore what live ones lost, as the agent does continually
///
/// Run it as root on a node, in the host's network and PID namespaces. Nothing is freed without proof that its holder
/// is gone; what cannot be checked is shown as kept, with the reason.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard sweep --dry-run
  railyard sweep --only cluster --grace 30s    from anywhere, for nodes that are out of service or deleted
  railyard sweep --no-cluster                  on a machine with the file store")]
pub struct Command {
    /// Sweep only this node, or only the nodes that are out of service or deleted
    #[arg(long, ignore_case = true, value_name = "PART")]
    only: Option<Part>,
    /// Sweep this node's VFs and file store, and ask no API server
    #[arg(long, conflicts_with = "only")]
    no_cluster: bool,
    /// Show what would change
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    cluster: cluster::Options,
    #[command(flatten)]
    node: node::Options,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let mode = if self.dry_run {
            SweepMode::DryRun
        } else {
            SweepMode::Apply
        };
        if self.no_cluster {
            let name = self.node.name_or_host()?;
            let mut sweep = NodeSweep::new(&name, &self.node, mode);
            sweep.sweep_pods(None).await?;
            return report(global.output, &sweep.outcomes, self.dry_run);
        }
        let lease_client = LeaseClient::connect(&global.cluster).await?;
        let mut outcomes = Vec::new();
        let mut swept_node = None;
        if self.only != Some(Part::Cluster) {
            let name = self.node.name()?;
            let mut sweep = NodeSweep::new(&name, &self.node, mode);
            let entries = sweep.sweep_pods(Some(&lease_client)).await?;
            let nads = networks::list_by_nad(&lease_client.client).await?;
            exclude_pf_addresses(&mut sweep, &lease_client, &entries, &nads).await?;
            outcomes = sweep.outcomes;
            swept_node = Some(name);
        }
        if self.only != Some(Part::Node) {
            let sweep = ClusterSweep::new(&self.cluster, mode);
            outcomes.extend(
                sweep
                    .run_to_completion(&lease_client, swept_node.as_deref())
                    .await?,
            );
        }
        report(global.output, &outcomes, self.dry_run)
    }
}
