//! `railyard check`.

pub mod addressing;
mod chain;
pub mod network;
mod node_file;
pub mod plugin;

use std::collections::HashSet;
use std::path::PathBuf;
use std::slice;

use addresses::config::RangeSource;
use addresses::store::{Location, Query};
use anyhow::Result;

use crate::cluster::leases::{Entry, LeaseClient};
use crate::cluster::range_usage::{Census, Taken};
use crate::commands::global::Global;
use crate::report::ExitStatus;
use crate::report::finding::{Finding, Topic, conclude, some_of};
use addressing::{Ipam, entries_at, outside_ranges};
use network::Review;

/// Say whether the plugins accept a config, and whether its ranges have room
///
/// It reads conflists, single configs and NetworkAttachmentDefinitions, in JSON or YAML, and changes nothing.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard check rails.nad.yaml
  railyard check --no-cluster *.conflist
  kubectl get net-attach-def -A -o yaml | railyard check -")]
pub struct Command {
    /// The files; - for stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Do not ask the cluster how much room the ranges have
    #[arg(long)]
    no_cluster: bool,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let mut review = Review::default();
        for path in &self.files {
            review.add_file(&path.to_string_lossy(), &crate::cluster::nad::read(path)?);
        }
        let Review {
            mut findings,
            ipams,
            ..
        } = review;
        let (on_files, in_cluster): (Vec<Ipam>, _) = ipams
            .into_iter()
            .partition(|ipam| matches!(ipam.settings.store, Location::Directory(_)));
        for ipam in &on_files {
            match entries_at(&ipam.settings.store).await {
                Ok(entries) => findings.extend(against(slice::from_ref(ipam), &entries)),
                Err(error) => findings
                    .push(Topic::new(&ipam.network, "room").warning(error, "run this as root")),
            }
        }
        if !self.no_cluster && !in_cluster.is_empty() {
            findings.extend(room_in_cluster(global, &in_cluster).await);
        }
        conclude(findings, global.output)
    }
}

async fn room_in_cluster(global: &Global, ipams: &[Ipam]) -> Vec<Finding> {
    let topic = Topic::new("cluster", "room");
    let Ok(lease_client) = LeaseClient::connect(&global.cluster).await else {
        return vec![topic.note(
            "not checked: there is no cluster to ask",
            "set KUBECONFIG, or pass --kubeconfig",
        )];
    };
    match lease_client.list(&Query::All).await {
        Ok(entries) => against(ipams, &entries),
        Err(error) => vec![topic.warning(
            format!("not checked: {error:#}"),
            "try again, or pass --no-cluster",
        )],
    }
}

/// The room that these Leases leave in each range, and those of them that the ranges leave out.
fn against(ipams: &[Ipam], entries: &[Entry]) -> Vec<Finding> {
    let census: Census = entries.iter().map(Taken::from).collect();
    let outside = census.outside(
        &Vec::from_iter(ipams.iter().map(|it| (&*it.name, &it.addressing))),
        entries,
    );
    let label_of = |name: &str| {
        some_of(
            ipams
                .iter()
                .filter(|it| it.name == name)
                .map(|it| &it.network),
        )
    };
    ipams
        .iter()
        .flat_map(|ipam| room(ipam, &census))
        .chain(outside_ranges(&outside, label_of))
        .collect()
}

fn room(ipam: &Ipam, census: &Census) -> Vec<Finding> {
    let (topic, pools) = (
        Topic::new(&ipam.network, "room"),
        census.pools(&ipam.addressing),
    );
    if pools.is_empty() && matches!(ipam.addressing.source, RangeSource::PfSubnets(_)) {
        let message = "its ranges are the PFs' own subnets, which no agent has published";
        return vec![topic.note(message, "run `railyard doctor --config FILE` on a node")];
    }
    // The PFs of one rack share a subnet.
    let mut seen = HashSet::new();
    let distinct = pools
        .iter()
        .filter(|pool| seen.insert((pool.subnet, &pool.tor, pool.usable.extent())));
    distinct
        .map(|pool| ipam.room(&topic, pool, census))
        .collect()
}
