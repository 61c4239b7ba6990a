//! `railyard ip exclude` and `railyard ip unexclude`.

use std::collections::HashMap;

use addresses::lease::{AddressKey, Holder, Lease};
use addresses::protocol::MAX_EXCLUDED_AT_ONCE;
use addresses::set::Span;
use addresses::store::Query;
use anyhow::{Result, ensure};

use crate::cluster::leases::{LeaseClient, LeaseEntry, deadline};
use crate::cluster::nad::networks;
use crate::report::ExitStatus;
use crate::report::outcome::{Action, Outcome, report};
use crate::report::output::Output;
use crate::report::progress;

const MAX_REASON: usize = 256;

/// Stop addresses from being given to pods, without changing a config
///
/// An address that a pod holds is not excluded. Run the command again once that pod has ended. A device's node
/// excludes the address for a day once no pod uses it, and a second run makes that permanent.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard ip exclude 192.168.8.40 --reason 'the storage gateway'
  railyard ip exclude 192.168.8.64/28 --dry-run")]
pub struct Exclude {
    #[command(flatten)]
    target: AddressSelection,
    /// The reason, which `railyard ip list` shows
    #[arg(long, default_value = "", hide_default_value = true)]
    #[arg(value_name = "TEXT", value_parser = parse_reason)]
    reason: String,
}

impl Exclude {
    pub async fn run(self, lease_client: &LeaseClient, output: Output) -> Result<ExitStatus> {
        let AddressSelection {
            addresses,
            space,
            dry_run,
        } = &self.target;
        ensure!(
            addresses.size() <= MAX_EXCLUDED_AT_ONCE,
            "{addresses} has more than {MAX_EXCLUDED_AT_ONCE} addresses: list it under ipam.exclude in the config"
        );
        let mut held = HashMap::new();
        for entry in self.target.held(lease_client).await? {
            held.insert(entry.stored.lease.address_key.address, entry.stored.lease);
        }
        self.target.warn_of_other_space(lease_client).await;
        let progress = progress("excluding".into(), Some(addresses.size().try_into()?));
        let mut outcomes = Vec::new();
        for address in progress.wrap_iter(addresses.addresses()) {
            let mut other = held.remove(&address);
            // An operator's exclusion is written again, so that the DELETE of an earlier `unexclude` misses the Lease.
            let is_due = other.as_ref().is_none_or(|lease| {
                (lease.pf.is_none() && lease.is_exclusion()) || lease.device_holder().is_some()
            });
            if is_due && !dry_run {
                let in_use = lease_client
                    .session(&deadline())
                    .exclude(space, address.into(), &self.reason)
                    .await?
                    .in_use;
                other = in_use
                    .into_iter()
                    .next()
                    .or(other.filter(Lease::is_exclusion));
            }
            let exclusion = Lease::new(
                AddressKey::new(space, address),
                Holder::Excluded {
                    reason: self.reason.clone(),
                },
            );
            let (action, note) = match &other {
                None => (Action::Excluded, ""),
                Some(lease) if lease.is_exclusion() => (Action::Unchanged, ""),
                Some(lease) if lease.device_holder().is_some() => (
                    Action::Kept,
                    "its node gives it up once no pod uses it: run this again then",
                ),
                Some(_) => (Action::Kept, "in use: run this again once it is free"),
            };
            outcomes.push(Outcome::from_lease(
                &other.unwrap_or(exclusion),
                action,
                note,
            ));
        }
        report(output, &outcomes, *dry_run)
    }
}

/// Make excluded addresses available to pods again
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  railyard ip unexclude 192.168.8.64/28")]
pub struct Unexclude {
    #[command(flatten)]
    target: AddressSelection,
}

impl Unexclude {
    pub async fn run(self, lease_client: &LeaseClient, output: Output) -> Result<ExitStatus> {
        let mut exclusions = self.target.held(lease_client).await?;
        exclusions.retain(|entry| {
            entry.stored.lease.is_exclusion() || entry.stored.lease.pending_exclusion.is_some()
        });
        self.target.warn_of_other_space(lease_client).await;
        let progress = progress("freeing".into(), Some(exclusions.len() as u64));
        let mut outcomes = Vec::new();
        for LeaseEntry { stored, .. } in progress.wrap_iter(exclusions.into_iter()) {
            if stored.lease.pf.is_some() {
                let note = "a PF's own: if its node is gone, use `railyard ip release`";
                outcomes.push(Outcome::from_lease(&stored.lease, Action::Kept, note));
                continue;
            }
            if !self.target.dry_run {
                lease_client
                    .session(&deadline())
                    .unexclude(&self.target.space, stored.lease.address_key.address.into())
                    .await?;
            }
            let (action, note) = match stored.lease.pending_exclusion {
                Some(_) => (
                    Action::Unchanged,
                    "no longer to be excluded: its device keeps it",
                ),
                None => (Action::Freed, ""),
            };
            outcomes.push(Outcome::from_lease(&stored.lease, action, note));
        }
        report(output, &outcomes, self.target.dry_run)
    }
}

#[derive(Debug, clap::Args)]
struct AddressSelection {
    /// An address, a CIDR, or FIRST-LAST
    addresses: Span,
    /// The address space (network_name in the config)
    #[arg(
        long,
        default_value = "",
        hide_default_value = true,
        value_name = "NAME"
    )]
    space: String,
    /// Show what would change
    #[arg(long)]
    dry_run: bool,
}

impl AddressSelection {
    async fn held(&self, lease_client: &LeaseClient) -> Result<Vec<LeaseEntry>> {
        lease_client
            .list(&Query::Within(self.space.clone(), self.addresses))
            .await
    }

    /// An exclusion in the wrong address space protects nothing.
    async fn warn_of_other_space(&self, lease_client: &LeaseClient) {
        let networks = networks::list(&lease_client.client)
            .await
            .unwrap_or_default();
        let mut spaces = Vec::new();
        for network in &networks {
            for range in network.addressing.ranges() {
                if self.addresses.overlap(range.subnet.into()).is_some() {
                    spaces.push(&network.addressing.space);
                }
            }
        }
        if let Some(other) = spaces.first()
            && !spaces.contains(&&self.space)
        {
            log::warn!(
                "only another address space has a range with these addresses: did you mean --space {other:?}?"
            );
        }
    }
}

fn parse_reason(text: &str) -> Result<String> {
    ensure!(text.len() <= MAX_REASON, "write at most {MAX_REASON} bytes");
    Ok(text.into())
}
