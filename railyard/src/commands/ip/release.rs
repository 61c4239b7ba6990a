//! `railyard ip release`.

use std::net::IpAddr;

use addresses::config::parse_address;
use addresses::lease::{AddressKey, Holder, PodHolder};
use addresses::store::{Deletion, Query};
use anyhow::Result;
use sandbox::{Liveness, Observer};

use crate::cluster::holders::{self, NodeSummary};
use crate::cluster::leases::{LeaseClient, LeaseEntry, deadline};
use crate::report::ExitStatus;
use crate::report::outcome::{Action, Outcome, report};
use crate::report::output::Output;
use crate::report::progress;

/// Free an address, or all of a node's, that no sweep can prove dead
///
/// It refuses an address of a Ready node, or one whose sandbox it can see. For the rest it takes your word
/// that the holder is off: a node that is only cut off from the API server still uses its addresses.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard ip release --node gpu-17          shows what it would free
  railyard ip release --node gpu-17 --yes
  railyard ip release 192.168.8.40 --yes")]
pub struct Command {
    /// The address
    #[arg(required_unless_present = "node", conflicts_with = "node", value_parser = parse_address)]
    address: Option<IpAddr>,
    /// Its address space: the config's network_name
    #[arg(long, conflicts_with = "node", value_name = "NAME")]
    space: Option<String>,
    /// Every address of this node's pods and PFs
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Free them
    #[arg(short, long)]
    yes: bool,
    /// Only show what would be freed
    #[arg(long)]
    dry_run: bool,
}

/// Whether an address may be freed, and why.
type Ruling = (Action, String);

impl Command {
    pub async fn run(self, lease_client: &LeaseClient, output: Output) -> Result<ExitStatus> {
        let entries = self.entries(lease_client).await?;
        let is_dry_run = self.dry_run || !self.yes;
        let mut outcomes = Vec::new();
        for entry in
            progress("releasing".into(), Some(entries.len() as u64)).wrap_iter(entries.iter())
        {
            let (lease, revision) = (&entry.stored.lease, &entry.stored.revision);
            let (mut action, mut note) = rule(lease_client, entry).await?;
            if action == Action::Freed
                && !is_dry_run
                && lease_client
                    .session(&deadline())
                    .delete(&lease.address_key, revision)
                    .await?
                    == Deletion::Changed
            {
                (action, note) = (
                    Action::Kept,
                    "its Lease changed meanwhile: look again".into(),
                );
            }
            outcomes.push(Outcome::from_lease(lease, action, note));
        }
        let exit_status = report(output, &outcomes, is_dry_run)?;
        if !self.yes && !self.dry_run && outcomes.iter().any(|outcome| outcome.action.is_change()) {
            eprintln!("Nothing was freed. If you are sure that these holders are off, add --yes.");
            return Ok(ExitStatus::Faults);
        }
        Ok(exit_status)
    }

    async fn entries(&self, lease_client: &LeaseClient) -> Result<Vec<LeaseEntry>> {
        let Some(address) = self.address else {
            return lease_client
                .list(&Query::Node(self.node.clone().unwrap_or_default()))
                .await;
        };
        Ok(Vec::from_iter(
            lease_client
                .get(&AddressKey::new(
                    self.space.as_deref().unwrap_or_default(),
                    address,
                ))
                .await?,
        ))
    }
}

async fn rule(lease_client: &LeaseClient, entry: &LeaseEntry) -> Result<Ruling> {
    Ok(match (&entry.stored.lease.holder, entry.pf()) {
        (Holder::Pod(pod_holder), _) => match rule_by_sandbox(pod_holder) {
            Some(ruling) => ruling,
            None => rule_by_pod(lease_client, pod_holder).await?,
        },
        (_, Some(pf)) if is_ready(lease_client, &pf.node).await? => {
            (Action::Kept, "alive: its node is Ready".into())
        }
        (_, Some(_)) => (Action::Freed, "its node is not Ready".into()),
        (Holder::Excluded { .. }, None) => (
            Action::Kept,
            "an exclusion: use `railyard ip unexclude`".into(),
        ),
        (Holder::Unknown(_), None) => (Action::Freed, "nothing is known of its holder".into()),
    })
}

/// Only a sandbox of this very boot can be seen from here.
fn rule_by_sandbox(pod_holder: &PodHolder) -> Option<Ruling> {
    let sandbox = pod_holder
        .sandbox
        .as_ref()
        .filter(|sandbox| sandbox::boot_id().is_ok_and(|id| id == sandbox.boot_id))?;
    match Observer::new().ok()?.liveness(sandbox) {
        Liveness::Alive(_) => Some((
            Action::Kept,
            "alive: its sandbox exists on this machine".into(),
        )),
        Liveness::Gone => Some((Action::Freed, "its sandbox is gone".into())),
        Liveness::Unknown(reason) => Some((Action::Kept, reason)),
    }
}

async fn rule_by_pod(lease_client: &LeaseClient, pod_holder: &PodHolder) -> Result<Ruling> {
    let pod = match holders::pod_of(pod_holder) {
        Some(pod) => holders::pod(&lease_client.client, pod)
            .await?
            .filter(holders::PodObject::may_have_a_sandbox),
        None => None,
    };
    let Some(pod) = pod else {
        // The sandbox is what uses the address, and it outlives a pod that is deleted by force.
        let node = &pod_holder.node;
        return Ok(match machine(lease_client, node).await? {
            Some(machine) if machine.is_ready && can_sweep(&machine, pod_holder) => (
                Action::Kept,
                format!(
                    "node {node} is Ready, and may still have its sandbox: run `railyard sweep` there"
                ),
            ),
            _ if holders::pod_of(pod_holder).is_none() => (Action::Freed, "it names no pod".into()),
            _ => (Action::Freed, "its pod has ended".into()),
        });
    };
    let node = &pod.spec.node_name;
    Ok(if is_ready(lease_client, node).await? {
        (
            Action::Kept,
            format!("alive: its pod runs on node {node}, which is Ready; delete the pod instead"),
        )
    } else {
        (
            Action::Freed,
            format!("its pod exists, and node {node} is not Ready: be sure that it is off"),
        )
    })
}

/// Whether the Node is the tenant's machine, and its sweep can tell that it is.
fn can_sweep(NodeSummary { identity, .. }: &NodeSummary, pod_holder: &PodHolder) -> bool {
    let has_id = pod_holder.machine_id.is_some() || pod_holder.product_uuid.is_some();
    identity.shares_boot_with(pod_holder) || (has_id && identity.owns(pod_holder))
}

async fn is_ready(lease_client: &LeaseClient, node: &str) -> Result<bool> {
    Ok(machine(lease_client, node)
        .await?
        .is_some_and(|machine| machine.is_ready))
}

async fn machine(lease_client: &LeaseClient, node: &str) -> Result<Option<NodeSummary>> {
    Ok(holders::node(&lease_client.client, node)
        .await?
        .map(NodeSummary::from_node))
}
