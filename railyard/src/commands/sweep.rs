//! `railyard sweep`.

use std::collections::HashMap;
use std::time::Duration;

use addresses::store::Query;
use anyhow::Result;
use tokio::time::sleep;

use super::global::Global;
use super::part::Part;
use crate::cluster::holders::{NodeStanding, NodeSummary};
use crate::cluster::leases::{LeaseClient, LeaseEntry};
use crate::cluster::nad::networks;
use crate::cluster::pages;
use crate::host::node;
use crate::report::outcome::{Outcome, report};
use crate::report::{ExitStatus, progress};
use crate::sweep::NodeSweep;
use crate::sweep::cluster::{self, ClusterSweep};

/// Give back what dead pods held, and restore what live ones lost, as the agent does continually
///
/// Run it as root on a node, in the host's network and PID namespaces. Nothing is freed without proof that its holder
/// is gone; what cannot be judged is shown as kept, with the reason.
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
        let mut outcomes = Vec::new();
        if self.no_cluster {
            let name = self.node.name_or_host()?;
            let mut sweep = NodeSweep::new(&name, &self.node, self.dry_run);
            sweep.sweep_pods(None).await?;
            return report(global.output, &sweep.outcomes, self.dry_run);
        }
        let lease_client = LeaseClient::connect(&global.cluster).await?;
        if self.only != Some(Part::Cluster) {
            outcomes.extend(self.sweep_node(&lease_client).await?);
        }
        if self.only != Some(Part::Node) {
            outcomes.extend(self.sweep_cluster(&lease_client).await?);
        }
        report(global.output, &outcomes, self.dry_run)
    }

    async fn sweep_node(&self, lease_client: &LeaseClient) -> Result<Vec<Outcome>> {
        let name = self.node.name()?;
        let mut sweep = NodeSweep::new(&name, &self.node, self.dry_run);
        let entries = sweep.sweep_pods(Some(lease_client)).await?;
        sweep
            .exclude_pf_addresses(
                lease_client,
                &entries,
                &networks::list_by_nad(&lease_client.client).await?,
            )
            .await?;
        Ok(sweep.outcomes)
    }

    /// Looks twice, a grace period apart, if the first look finds something to free.
    async fn sweep_cluster(&self, lease_client: &LeaseClient) -> Result<Vec<Outcome>> {
        let mut sweep = ClusterSweep::new(&self.cluster, self.dry_run);
        let outcomes = sweep
            .run(lease_client, &self.leases_of_others(lease_client).await?)
            .await;
        if self.dry_run || !sweep.is_timing() {
            return Ok(outcomes);
        }
        let seconds = self.cluster.grace.as_secs() + 1;
        log::info!("waiting {seconds} s, the grace period of the nodes that are out of service");
        for _ in progress("waiting".into(), Some(seconds)).wrap_iter(0..seconds) {
            sleep(Duration::from_secs(1)).await;
        }
        let earlier = outcomes
            .into_iter()
            .filter(|outcome| outcome.action.is_change());
        Ok(earlier
            .chain(
                sweep
                    .run(lease_client, &self.leases_of_others(lease_client).await?)
                    .await,
            )
            .collect())
    }

    /// The node that has just swept for itself is there, whatever the API server says.
    async fn leases_of_others(
        &self,
        lease_client: &LeaseClient,
    ) -> Result<Vec<(LeaseEntry, NodeStanding)>> {
        let own = self.node.name().ok().filter(|_| self.only.is_none());
        let mut entries = lease_client.list(&Query::All).await?;
        entries.retain(|entry| own.is_none() || entry.node() != own.as_deref());
        let named = |node| {
            Some(NodeSummary::from_node(node))
                .map(|machine| (machine.identity.name.clone(), machine))
        };
        let nodes = pages::list(
            &lease_client.client,
            "/api/v1/nodes",
            Default::default(),
            named,
        )
        .await?;
        Ok(NodeStanding::from_each(entries, &HashMap::from_iter(nodes)))
    }
}
