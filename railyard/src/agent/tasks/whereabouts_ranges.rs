//! Telling the IPAM which ranges the real whereabouts serves on this node.

use addresses::config::CompatMode;
use addresses::node::ForeignRanges;
use anyhow::Result;

use crate::agent::context::Agent;
use crate::cluster::nad::networks::distinct;
use crate::cluster::range_usage::TakenAddresses;
use crate::cluster::runner::Task;

pub struct WhereaboutsRanges;

impl Task<Agent> for WhereaboutsRanges {
    const NAME: &str = "whereabouts-ranges";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        // Railyard's `whereabouts` equals its IPAM. Only sizes are compared, since the files are too large to read each run.
        let size = |name: &str| Some(agent.node.bin_dir.join(name).metadata().ok()?.len());
        let is_real =
            size("whereabouts").is_some_and(|found| Some(found) != size("ipam-whereabouts-rs"));
        let nads = agent.read_nads().await?;
        let networks = nads.iter().flat_map(|nad| &nad.networks);
        let mut ranges = ForeignRanges::default();
        for network in distinct(
            networks.filter(|network| is_real && network.compat_mode == CompatMode::Whereabouts),
        ) {
            for pool in TakenAddresses::from_iter([]).pools(&network.addressing) {
                ranges.add(&network.definition, &network.addressing.space, &pool);
            }
        }
        ranges.keep(&agent.node.data_dir)
    }
}
