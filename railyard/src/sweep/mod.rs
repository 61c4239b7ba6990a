//! The sweeps, which give back what dead pods held. `railyard sweep` runs them once, and the agent repeats them.
//!
//! Every delete names the revision that it was decided on, so sweeps may run twice, at once, or on a stale list.

pub mod cluster;
mod devices;
mod imported;
mod node;
mod pfs;
pub mod reporter;

use addresses::store::Query;
use anyhow::{Result, ensure};

use crate::cluster::holders;
use crate::cluster::leases::{LeaseClient, LeaseEntry};
use crate::report::outcome::{Action, Outcome};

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
    pub async fn sweep_pods(
        &mut self,
        lease_client: Option<&LeaseClient>,
    ) -> Result<Vec<LeaseEntry>> {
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
