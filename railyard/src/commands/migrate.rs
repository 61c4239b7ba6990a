//! `railyard migrate`.

use anyhow::Result;

use super::global::Global;
use crate::cluster::leases::LeaseClient;
use crate::migrate::{self, IpamKind, Migration, Options, StaleAddresses};
use crate::report::ExitStatus;
use crate::report::outcome::{self, Action, Outcome};
use crate::report::output::Output;

/// Move a cluster from whereabouts to Railyard with pods running, or back
///
/// Run it as the cluster's administrator. docs/migrate.md has the steps.
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// First step: make the API server refuse the ADDs of the IPAM that is about to be installed
    #[command(after_help = "\
Examples:
  railyard migrate hold railyard       before any node is switched from whereabouts
  railyard migrate hold whereabouts    before going to whereabouts, on a cluster that never came from it")]
    Hold {
        /// Whose ADDs to hold
        #[arg(ignore_case = true)]
        side: IpamKind,
        #[command(flatten)]
        options: Options,
    },
    /// Last step to Railyard: stop whereabouts, make a Lease for each of its addresses, and let Railyard allocate
    #[command(after_help = "\
Examples:
  railyard migrate import --dry-run    where pools, reservations and pods disagree
  railyard migrate import
  railyard migrate import --free-stale")]
    Import {
        /// Free the addresses of pods that no longer exist. Be sure that no node that is cut off still runs them
        #[arg(long)]
        free_stale: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Last step back: stop Railyard, write its addresses into whereabouts' objects, and let whereabouts allocate
    #[command(
        after_help = "Examples:\n  railyard migrate export --dry-run\n  railyard migrate export"
    )]
    Export {
        /// The namespace of whereabouts' objects [default: that of its pools, or kube-system]
        #[arg(long, value_name = "NAME")]
        whereabouts_namespace: Option<String>,
        #[command(flatten)]
        options: Options,
    },
    /// Show which IPAM may allocate
    #[command(after_help = "Examples:\n  railyard migrate status -o json")]
    Status,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let lease_client = LeaseClient::connect(&global.cluster).await?;
        let output = global.output;
        match self {
            Self::Status => {
                let state = migrate::read_state(&lease_client.client).await?;
                output.print(&state, |state| {
                    state.map_or("no migration has begun".into(), |state| state.to_string())
                })?;
                Ok(ExitStatus::Fine)
            }
            Self::Hold { side, options } => {
                let state = Migration::open(&lease_client, options)
                    .await?
                    .hold(side)
                    .await?;
                let suffix = if options.dry_run { " (dry run)" } else { "" };
                output.print(&state, |state| format!("{state}{suffix}"))?;
                Ok(ExitStatus::Fine)
            }
            Self::Import {
                free_stale,
                options,
            } => {
                let stale = if free_stale {
                    StaleAddresses::Free
                } else {
                    StaleAddresses::Keep
                };
                let outcomes = Migration::open(&lease_client, options)
                    .await?
                    .import(stale)
                    .await?;
                report(output, &outcomes, options)
            }
            Self::Export {
                whereabouts_namespace,
                options,
            } => {
                let migration = Migration::open(&lease_client, options).await?;
                let outcomes = migration.export(whereabouts_namespace.as_deref()).await?;
                report(output, &outcomes, options)
            }
        }
    }
}

/// The table has only the addresses of which there is something to say.
fn report(output: Output, outcomes: &[Outcome], options: Options) -> Result<ExitStatus> {
    output.print(&outcomes, |outcomes| {
        let count = |holds: fn(Action) -> bool| {
            outcomes
                .iter()
                .filter(|outcome| holds(outcome.action))
                .count()
        };
        let changes = count(Action::is_change);
        let faults = count(Action::is_fault);
        let verb = if options.dry_run {
            "would be written"
        } else {
            "written"
        };
        let summary = format!(
            "{} addresses: {changes} {verb}, {faults} need attention",
            outcomes.len()
        );
        let notable = outcome::text(
            outcomes.iter().filter(|outcome| !outcome.note.is_empty()),
            options.dry_run,
        );
        match notable {
            Some(table) => format!("{table}\n\n{summary}"),
            None => summary,
        }
    })?;
    Ok(outcome::exit_status(outcomes))
}
