//! `railyard ip`, and how any command learns a cluster's ranges and who holds their addresses.

mod exclude;
pub mod ledger;
mod list;
pub mod networks;
pub mod outcome;
pub mod pages;
pub mod pf;
pub mod presence;
mod release;
pub mod room;

use addresses::lease::Holder;
use anyhow::Result;

use crate::ExitStatus;
use crate::cli::Global;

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
        let lease_client = ledger::LeaseClient::connect(&global.cluster).await?;
        match self {
            Self::List(command) => command.run(&lease_client, global.output).await,
            Self::Exclude(command) => command.run(&lease_client, global.output).await,
            Self::Unexclude(command) => command.run(&lease_client, global.output).await,
            Self::Release(command) => command.run(&lease_client, global.output).await,
        }
    }
}

/// A holder for a table.
pub fn holder_text(holder: &Holder) -> String {
    match holder {
        Holder::Pod(pod_holder) => pod_holder.to_string(),
        Holder::Excluded { reason } if reason.is_empty() => "excluded".into(),
        Holder::Excluded { reason } => format!("excluded: {reason}"),
        Holder::Unknown(description) => description.clone(),
    }
}
