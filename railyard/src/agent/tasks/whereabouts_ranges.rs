//! Telling the IPAM which ranges the real whereabouts serves on this node.

use addresses::config::CompatMode;
use addresses::node::ForeignRanges;
use anyhow::Result;

use crate::agent::Agent;
use crate::cluster::networks::distinct;
use crate::cluster::range_usage::Census;
use crate::cluster::runner::Duty;

pub struct Ranges;

impl Duty for Ranges {
    const NAME: &str = "whereabouts-ranges";

    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        // Railyard's copy under that name is kept the same as its own. The real one is too large to read at each pass.
        let size = |name: &str| {
            agent
                .node
                .bin_dir
                .join(name)
                .metadata()
                .ok()
                .map(|file| file.len())
        };
        let is_real =
            size("whereabouts").is_some_and(|found| Some(found) != size("ipam-whereabouts-rs"));
        let nads = agent.nads.lock().await.read().await?;
        let networks = nads.iter().flat_map(|nad| &nad.networks);
        let mut ranges = ForeignRanges::default();
        for network in distinct(
            networks.filter(|network| is_real && network.compat_mode == CompatMode::Whereabouts),
        ) {
            for pool in Census::from_iter([]).pools(&network.addressing) {
                ranges.add(&network.definition, &network.addressing.space, &pool);
            }
        }
        ranges.keep(&agent.node.data_dir)
    }
}
