//! `railyard ip list`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use addresses::lease::{AddressKey, Holder};
use addresses::set::Span;
use addresses::store::Query;
use anyhow::{Result, ensure};
use model::Pod;
use serde::Serialize;
use topology::DeviceId;

use crate::cluster::leases::{LeaseClient, LeaseEntry};
use crate::cluster::nad::networks;
use crate::cluster::range_usage::{RangeUsage, TakenAddresses};
use crate::report::ExitStatus;
use crate::report::outcome::holder_text;
use crate::report::output::{Output, table};

/// Show who holds each address, and how full each range is
///
/// The ranges come from the cluster's NetworkAttachmentDefinitions. A range's counts ignore the filters.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard ip list --summary          used and free, for each ToR
  railyard ip list --range 192.168.8.0/24
  railyard ip list --node gpu-17
  railyard ip list --pod training/worker-0 -o json")]
pub struct Command {
    /// Only these addresses: one, a CIDR, or FIRST-LAST
    #[arg(long, value_name = "ADDRESSES")]
    range: Option<Span>,
    /// Only the ranges of this ToR
    #[arg(long, value_name = "NAME")]
    tor: Option<String>,
    /// Only this address space (a config's network_name; '' for the default one)
    #[arg(long, value_name = "NAME")]
    space: Option<String>,
    /// Only the addresses of this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Only the addresses of this pod
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pod: Option<String>,
    /// Show the ranges, and no addresses
    #[arg(long)]
    summary: bool,
}

impl Command {
    pub async fn run(self, lease_client: &LeaseClient, output: Output) -> Result<ExitStatus> {
        let (entries, networks) = tokio::try_join!(
            lease_client.list(&Query::All),
            networks::list(&lease_client.client)
        )?;
        let taken_addresses = TakenAddresses::from_leases(&entries);
        let usages = taken_addresses.usages(&networks);
        let outside = taken_addresses
            .outside(&networks::named(&networks), &entries)
            .into_iter()
            .map(|lease| &lease.address_key)
            .collect();
        let tors: Vec<&RangeUsage> = usages.iter().filter(|usage| usage.tor.is_some()).collect();
        if let Some(tor) = &self.tor {
            let is_known = tors.iter().any(|usage| usage.tor == self.tor);
            ensure!(
                is_known,
                "no NetworkAttachmentDefinition has a ToR {tor:?}: `railyard ip list --summary` has all"
            );
        }
        let rows = entries
            .iter()
            .map(|entry| AddressRow::from_lease(entry, &tors, self.tor.as_deref(), &outside));
        let rows: Vec<AddressRow> = rows.filter(|row| self.shows(row)).collect();
        let ranges = usages
            .iter()
            .filter(|usage| self.shows_range(usage, &rows))
            .collect();
        let listing = Listing {
            addresses: (!self.summary).then_some(rows),
            ranges,
        };
        output.print(&listing, |listing| listing.text(lease_client.namespace()))?;
        Ok(ExitStatus::Fine)
    }

    fn shows(&self, row: &AddressRow) -> bool {
        let is_named = |name: &String| {
            row.pod
                .is_some_and(|pod| pod.name == *name || pod.to_string() == *name)
        };
        self.range.is_none_or(|range| range.contains(row.address))
            && allows(&self.tor, row.tor)
            && allows(&self.space, Some(row.space))
            && allows(&self.node, row.node)
            && self.pod.as_ref().is_none_or(is_named)
    }

    fn shows_range(&self, usage: &RangeUsage, rows: &[AddressRow]) -> bool {
        let is_by_holder = self.node.is_some() || self.pod.is_some();
        self.range
            .is_none_or(|range| range.overlap(usage.range.into()).is_some())
            && allows(&self.tor, usage.tor.as_deref())
            && allows(&self.space, Some(&usage.space))
            && (!is_by_holder
                || rows
                    .iter()
                    .any(|row| row.space == usage.space && usage.range.contains(row.address)))
    }
}

/// A filter that was not given allows any value.
fn allows(filter: &Option<String>, value: Option<&str>) -> bool {
    filter.is_none() || filter.as_deref() == value
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct AddressRow<'a> {
    address: IpAddr,
    space: &'a str,
    tor: Option<&'a str>,
    state: &'static str,
    holder: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<&'static str>,
    node: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<&'a DeviceId>,
    pod: Option<&'a Pod>,
    #[serde(flatten)]
    owner: Option<&'a sandbox::Owner>,
}

impl<'a> AddressRow<'a> {
    /// Of two ToRs that have the address, the `wanted` one is named.
    fn from_lease(
        entry: &'a LeaseEntry,
        tors: &[&'a RangeUsage],
        wanted: Option<&str>,
        outside: &BTreeSet<&AddressKey>,
    ) -> Self {
        let lease = &entry.stored.lease;
        let pod_holder = lease.user();
        let AddressKey { ref space, address } = lease.address_key;
        let note = if entry.orphaned_since.is_some() {
            Some("its node is gone")
        } else if lease.pending_exclusion.is_some() {
            Some("to be excluded")
        } else {
            outside
                .contains(&lease.address_key)
                .then_some("outside its network's ranges")
        };
        let tors = tors
            .iter()
            .filter(|usage| usage.range.contains(address) && usage.space == *space);
        Self {
            address,
            space,
            tor: tors
                .filter_map(|usage| usage.tor.as_deref())
                .find(|&tor| wanted.is_none_or(|wanted| wanted == tor)),
            state: match lease.holder {
                Holder::Device(_) if pod_holder.is_none() => "reserved",
                Holder::Pod(_) | Holder::Device(_) => "used",
                Holder::Excluded { .. } => "excluded",
                Holder::Unknown(_) => "unknown",
            },
            holder: holder_text(&lease.holder),
            note,
            node: entry.node(),
            device: lease.device_holder().map(|holder| &holder.device),
            pod: pod_holder.and_then(|pod_holder| pod_holder.pod.as_ref()),
            owner: pod_holder.map(|pod_holder| &pod_holder.owner),
        }
    }
}

#[derive(Serialize)]
struct Listing<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    addresses: Option<Vec<AddressRow<'a>>>,
    ranges: Vec<&'a RangeUsage<'a>>,
}

impl Listing<'_> {
    fn text(&self, namespace: &str) -> String {
        let cell = |text: Option<&str>| {
            text.filter(|text| !text.is_empty())
                .unwrap_or("-")
                .to_owned()
        };
        let address = |row: &AddressRow| {
            let network = cell(row.owner.map(|owner| owner.network.as_str()));
            let holder = row.note.map_or(row.holder.clone(), |note| {
                format!("{} ({note})", row.holder)
            });
            [
                row.address.to_string(),
                cell(Some(row.space)),
                cell(row.tor),
                cell(row.node),
                network,
                holder,
            ]
        };
        let range = |usage: &&RangeUsage| {
            [
                usage.range.to_string(),
                cell(Some(&usage.space)),
                cell(usage.tor.as_deref()),
                usage.used.to_string(),
                usage.excluded.to_string(),
                usage.free.to_string(),
                usage.networks.join(","),
            ]
        };
        let addresses = self.addresses.as_deref().map(|rows| match rows {
            [] => format!("No such address is held in namespace {namespace}."),
            rows => table(
                ["ADDRESS", "SPACE", "TOR", "NODE", "NETWORK", "HOLDER"],
                rows.iter().map(address),
            ),
        });
        let ranges = match self.ranges.as_slice() {
            [] => "No NetworkAttachmentDefinition has such a range.".into(),
            usages => table(
                ["RANGE", "SPACE", "TOR", "USED", "EXCLUDED", "FREE", "NADS"],
                usages.iter().map(range),
            ),
        };
        match addresses {
            Some(addresses) => format!("{addresses}\n\n{ranges}"),
            None => ranges,
        }
    }
}
