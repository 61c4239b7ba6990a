//! `railyard controller`.

use anyhow::Result;

use super::global::Global;
use crate::cluster::runner;
use crate::report::ExitStatus;
use crate::{controller, sweep};

/// Run the cluster's controller: free the addresses of nodes that are gone, count each range's usage, and tell each
/// node's agent which Leases the node has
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
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        controller::run(&global.cluster, &self.service, self.sweep).await?;
        Ok(ExitStatus::Fine)
    }
}
