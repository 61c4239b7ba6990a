//! `railyard sweep`, and its parts, which the agent repeats.
//!
//! Every delete names the revision that it was decided on, so sweeps may run twice, at once, or on a stale list.

pub mod cluster;
mod devices;
mod imported;
mod node;
mod pfs;
pub mod reporter;

use std::collections::HashMap;
use std::time::Duration;

use addresses::store::Query;
use anyhow::{Result, ensure};
use tokio::time::sleep;

use crate::cluster::holders::{self, Machine, Standing};
use crate::cluster::leases::{Entry, LeaseClient};
use crate::cluster::{networks, pages};
use crate::commands::global::Global;
use crate::report::ExitStatus;
use crate::report::outcome::{Action, Outcome, report};
use cluster::ClusterSweep;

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
    node: crate::host::node::Options,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Node,
    Cluster,
}

/// One pass over this node.
pub struct NodeSweep<'a> {
    name: &'a str,
    node: &'a crate::host::node::Options,
    is_dry_run: bool,
    pub outcomes: Vec<Outcome>,
}

impl<'a> NodeSweep<'a> {
    pub fn new(name: &'a str, node: &'a crate::host::node::Options, is_dry_run: bool) -> Self {
        Self {
            name,
            node,
            is_dry_run,
            outcomes: Vec::new(),
        }
    }

    /// What the node's dead pods held: first VFs, then addresses. Without a ledger, only those of the file store.
    pub async fn of_pods(&mut self, lease_client: Option<&LeaseClient>) -> Result<Vec<Entry>> {
        let Some(lease_client) = lease_client else {
            self.devices().await;
            self.addresses(None).await;
            return Ok(Vec::new());
        };
        ensure_is_this_machine(lease_client, self.name).await?;
        self.devices().await;
        let entries = lease_client.list(&Query::Node(self.name.into())).await?;
        self.addresses(Some((lease_client, &entries))).await;
        Ok(entries)
    }

    /// One part's failure does not stop the others.
    fn note(&mut self, subject: impl ToString, outcome: Result<Option<Outcome>>) {
        let failed = |error| {
            Some(Outcome::new(
                subject.to_string(),
                self.name,
                Action::Failed,
                format!("{error:#}"),
            ))
        };
        self.outcomes.extend(outcome.unwrap_or_else(failed));
    }
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let mut outcomes = Vec::new();
        if self.no_cluster {
            let name = self.node.name_or_host()?;
            let mut sweep = NodeSweep::new(&name, &self.node, self.dry_run);
            sweep.of_pods(None).await?;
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
        let entries = sweep.of_pods(Some(lease_client)).await?;
        sweep
            .own_addresses(
                lease_client,
                &entries,
                &networks::read(&lease_client.client, networks::Nad::of).await?,
            )
            .await?;
        Ok(sweep.outcomes)
    }

    /// Looks twice, a grace period apart, if the first look finds something to free.
    async fn sweep_cluster(&self, lease_client: &LeaseClient) -> Result<Vec<Outcome>> {
        let mut sweep = ClusterSweep::new(&self.cluster, self.dry_run);
        let outcomes = sweep
            .pass(lease_client, &self.leases_of_others(lease_client).await?)
            .await;
        if self.dry_run || !sweep.is_timing() {
            return Ok(outcomes);
        }
        let seconds = self.cluster.grace.as_secs() + 1;
        log::info!("waiting {seconds} s, the grace period of the nodes that are out of service");
        for _ in pages::progress("waiting".into(), Some(seconds)).wrap_iter(0..seconds) {
            sleep(Duration::from_secs(1)).await;
        }
        let earlier = outcomes
            .into_iter()
            .filter(|outcome| outcome.action.is_change());
        Ok(earlier
            .chain(
                sweep
                    .pass(lease_client, &self.leases_of_others(lease_client).await?)
                    .await,
            )
            .collect())
    }

    /// The node that has just swept for itself is there, whatever the API server says.
    async fn leases_of_others(&self, lease_client: &LeaseClient) -> Result<Vec<(Entry, Standing)>> {
        let own = self.node.name().ok().filter(|_| self.only.is_none());
        let mut entries = lease_client.list(&Query::All).await?;
        entries.retain(|entry| own.is_none() || entry.node() != own.as_deref());
        let named =
            |node| Some(Machine::of(node)).map(|machine| (machine.identity.name.clone(), machine));
        let nodes = pages::list(
            &lease_client.client,
            "/api/v1/nodes",
            Default::default(),
            named,
        )
        .await?;
        Ok(Standing::from_each(entries, &HashMap::from_iter(nodes)))
    }
}

/// Elsewhere `--node` picks a node to look at. Here another node's PFs and sandboxes would all look gone.
async fn ensure_is_this_machine(lease_client: &LeaseClient, name: &str) -> Result<()> {
    let reported = holders::node(&lease_client.client, name)
        .await?
        .and_then(|node| Some(node.status?.node_info?.boot_id));
    let own = sandbox::boot_id()?;
    ensure!(
        reported.is_none_or(|reported| reported.is_empty() || reported == own),
        "node {name} reports another boot ID than this machine's: run the sweep on that node, once its kubelet is up"
    );
    Ok(())
}
