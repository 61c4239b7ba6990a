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

use crate::Verdict;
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
    pub async fn run(self, global: &Global) -> Result<Verdict> {
        let ledger = ledger::Ledger::connect(&global.cluster).await?;
        match self {
            Self::List(command) => command.run(&ledger, global.output).await,
            Self::Exclude(command) => command.run(&ledger, global.output).await,
            Self::Unexclude(command) => command.run(&ledger, global.output).await,
            Self::Release(command) => command.run(&ledger, global.output).await,
        }
    }
}

/// A holder for a table.
pub fn holder_text(holder: &Holder) -> String {
    match holder {
        Holder::Tenant(tenant) => tenant.to_string(),
        Holder::Excluded { reason } if reason.is_empty() => "excluded".into(),
        Holder::Excluded { reason } => format!("excluded: {reason}"),
        Holder::Unknown(description) => description.clone(),
    }
}
