//! The sweeps, which give back what dead pods held. `railyard sweep` runs them once, and the agent and the controller repeat them.
//!
//! Every delete names the revision that it was decided on, so sweeps may run twice, at once, or on a stale list.

pub mod cluster;
mod devices;
mod imported;
mod leases;
mod pfs;
pub mod reporter;

use addresses::lease::{Lease, Stored};
use addresses::store::{Deletion, Query};
use anyhow::{Result, ensure};

pub use self::devices::restore_devices;
pub use self::leases::sweep_addresses;
pub use self::pfs::exclude_pf_addresses;
use crate::cluster::holders;
use crate::cluster::leases::{LeaseClient, LeaseEntry, deadline};
use crate::host::node;
use crate::report::outcome::{Action, Outcome};

/// Whether a sweep makes its changes, or only reports them.
#[derive(Clone, Copy, PartialEq)]
pub enum SweepMode {
    Apply,
    DryRun,
}

impl SweepMode {
    /// Deletes this revision of a Lease. There is no outcome if the Lease has changed or is gone.
    async fn free(
        self,
        lease_client: &LeaseClient,
        stored: &Stored,
        why: &str,
    ) -> Result<Option<Outcome>> {
        let Stored { lease, revision } = stored;
        let is_freed = self == Self::DryRun
            || lease_client
                .session(&deadline())
                .delete(&lease.address_key, revision)
                .await?
                == Deletion::Done;
        Ok(is_freed.then(|| Outcome::from_lease(lease, Action::Freed, why)))
    }
}

/// One run of the sweep of this node. Each step adds to `outcomes`.
pub struct NodeSweep<'a> {
    name: &'a str,
    node: &'a node::Options,
    mode: SweepMode,
    pub outcomes: Vec<Outcome>,
}

impl<'a> NodeSweep<'a> {
    pub fn new(name: &'a str, node: &'a node::Options, mode: SweepMode) -> Self {
        Self {
            name,
            node,
            mode,
            outcomes: Vec::new(),
        }
    }

    /// Frees what dead pods held: first VFs, then addresses. Without a client, only the file store is swept.
    ///
    /// Returns the node's Leases, as they were before the addresses were swept.
    pub async fn sweep_pods(
        &mut self,
        lease_client: Option<&LeaseClient>,
    ) -> Result<Vec<LeaseEntry>> {
        if let Some(lease_client) = lease_client {
            ensure_is_this_machine(lease_client, self.name).await?;
        }
        restore_devices(self).await;
        let entries = match lease_client {
            Some(lease_client) => lease_client.list(&Query::Node(self.name.into())).await?,
            None => Vec::new(),
        };
        sweep_addresses(self, lease_client, &entries).await;
        Ok(entries)
    }

    /// Records a step's outcome or its failure, so that a failure does not stop the other steps.
    fn note(&mut self, subject: impl ToString, outcome: Result<Option<Outcome>>) {
        match outcome {
            Ok(outcome) => self.outcomes.extend(outcome),
            Err(error) => self.outcomes.push(Outcome::new(
                subject.to_string(),
                self.name,
                Action::Failed,
                format!("{error:#}"),
            )),
        }
    }

    fn note_lease(&mut self, lease: &Lease, action: Action, note: &str) {
        self.outcomes.push(Outcome::from_lease(lease, action, note));
    }

    fn note_conflict(&mut self, lease: &Lease, pod_to_notify: Option<model::Pod>, note: &str) {
        self.outcomes.push(Outcome {
            pod_to_notify,
            ..Outcome::from_lease(lease, Action::Conflict, note)
        });
    }
}

/// Under another node's name, a sweep would take all of that node's PFs and sandboxes for gone.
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
