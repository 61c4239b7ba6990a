//! `railyard controller`.

use anyhow::Result;

use super::global::Global;
use crate::cluster::runner;
use crate::report::ExitStatus;
use crate::{controller, sweep};

/// Run the cluster's controller: free the addresses of nodes that are gone, count each range's usage, tell each
/// node's agent which Leases the node has, and watch the rails
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard controller
  railyard controller --deleted-node-grace 4h
  curl localhost:9478/metrics     also /healthz and /readyz")]
pub struct Command {
    #[command(flatten)]
    service: runner::Options,
    #[command(flatten)]
    sweep: sweep::cluster::Options,
    /// Withhold no devices while the probes fail on more than this share of the nodes; 0 only reports
    #[arg(long, default_value = "25", value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..=100))]
    max_withheld: u8,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        controller::run(
            &global.cluster,
            &self.service,
            self.sweep,
            self.max_withheld,
        )
        .await?;
        Ok(ExitStatus::Fine)
    }
}
