//! `railyard ip`.

mod exclude;
mod list;
mod release;

use anyhow::Result;

use super::global::Global;
use crate::cluster::leases::LeaseClient;
use crate::report::ExitStatus;

/// List, exclude and release addresses
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    List(list::Command),
    Exclude(exclude::Exclude),
    Unexclude(exclude::Unexclude),
    Release(release::Command),
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let lease_client = LeaseClient::connect(&global.cluster).await?;
        match self {
            Self::List(command) => command.run(&lease_client, global.output).await,
            Self::Exclude(command) => command.run(&lease_client, global.output).await,
            Self::Unexclude(command) => command.run(&lease_client, global.output).await,
            Self::Release(command) => command.run(&lease_client, global.output).await,
        }
    }
}
