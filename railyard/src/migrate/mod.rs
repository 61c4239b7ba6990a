//! `railyard migrate`: from whereabouts to Leases with pods running, and back.
//!
//! The API server itself keeps the two apart (see [`fence`]), so it does not matter when each node's executable is
//! switched, or whether one was forgotten.

mod export;
mod import;
mod policy;
mod snapshot;
mod whereabouts;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, Client};

use crate::cluster::credential::PLUGINS_ACCOUNT;
use crate::cluster::leases::LeaseClient;
use crate::cluster::pages;
use crate::commands::global::Global;
use crate::report::ExitStatus;
use crate::report::outcome::{self, Action, Outcome};
use crate::report::output::Output;
use policy::{Fence, Side, State};
use snapshot::Survey;

/// How many writes are under way at once.
const WIDTH: usize = 16;

/// Move a cluster from whereabouts to Railyard with pods running, or back
///
/// Run it as the cluster's administrator. docs/migration.md has the steps.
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
        side: Side,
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

#[derive(Debug, clap::Args)]
pub struct Options {
    /// How long to wait, once one API server enforces a hold, for the others and for writes that are under way
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    settle: Duration,
    /// Show what would change
    #[arg(long)]
    dry_run: bool,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let (lease_client, output) = (LeaseClient::connect(&global.cluster).await?, global.output);
        let fence = Fence::of(&lease_client);
        let state = fence.state().await?;
        ensure!(
            matches!(self, Self::Status)
                || pages::is_served(&lease_client.client, whereabouts::GROUP).await?,
            "this cluster has no resources of {}: apply whereabouts' CRDs, or there is nothing to migrate",
            whereabouts::GROUP
        );
        if !matches!(self, Self::Status) {
            ensure_is_installed_in(&lease_client).await?;
        }
        match self {
            Self::Status => show(output, state, false),
            Self::Hold { side, options } => {
                let held = State {
                    allocator: side.other(),
                    is_paused: false,
                };
                if let Some(state) = state.filter(|state| *state != held) {
                    bail!(
                        "{state}: change that with `railyard migrate import` or `railyard migrate export`"
                    );
                }
                if state.is_none() && side == Side::Whereabouts {
                    ensure!(
                        !Survey::take(&lease_client)
                            .await?
                            .has_whereabouts_addresses(),
                        "whereabouts has given out addresses, which Railyard would give out again: to move to \
                         Railyard, run `railyard migrate hold railyard`"
                    );
                }
                if !options.dry_run {
                    fence.set(held, options.settle).await?;
                }
                show(output, Some(held), options.dry_run)
            }
            Self::Import {
                free_stale,
                options,
            } => {
                let transfer = async |survey: Survey, is_repeat| {
                    let steps = import::plan(&survey, is_repeat, free_stale);
                    if !options.dry_run {
                        import::apply(&lease_client, &steps).await?;
                    }
                    Ok(steps.into_iter().map(|step| step.outcome).collect())
                };
                report(
                    output,
                    &hand_over(&lease_client, state, Side::Railyard, &options, transfer).await?,
                    &options,
                )
            }
            Self::Export {
                whereabouts_namespace,
                options,
            } => {
                let transfer = async |survey: Survey, is_repeat| {
                    // Once whereabouts has allocated, it is the Leases that are out of date.
                    if is_repeat {
                        return Ok(Vec::new());
                    }
                    let plan = export::plan(
                        &survey,
                        &survey.whereabouts_namespace(whereabouts_namespace.as_deref())?,
                    );
                    if !options.dry_run {
                        export::apply(&lease_client.client, &plan).await?;
                    }
                    Ok(plan.outcomes)
                };
                report(
                    output,
                    &hand_over(&lease_client, state, Side::Whereabouts, &options, transfer).await?,
                    &options,
                )
            }
        }
    }
}

/// In any other namespace an export would find no Leases, and whereabouts would give their addresses out again.
async fn ensure_is_installed_in(lease_client: &LeaseClient) -> Result<()> {
    let namespace = lease_client.namespace();
    let accounts = Api::<ServiceAccount>::namespaced(lease_client.client.clone(), namespace);
    ensure!(
        accounts.get_opt(PLUGINS_ACCOUNT).await?.is_some(),
        "namespace {namespace} has no service account {PLUGINS_ACCOUNT}: install Railyard first, and pass its \
         namespace, not whereabouts', with -n"
    );
    Ok(())
}

/// Holds both sides, runs `transfer`, and frees `heir`. If that is the allocator already, nothing is held.
async fn hand_over(
    lease_client: &LeaseClient,
    state: Option<State>,
    heir: Side,
    options: &Options,
    transfer: impl AsyncFn(Survey, bool) -> Result<Vec<Outcome>>,
) -> Result<Vec<Outcome>> {
    let is_repeat = state.is_some_and(|state| state.allocator == heir);
    if options.dry_run {
        return transfer(Survey::take(lease_client).await?, is_repeat).await;
    }
    let fence = Fence::of(lease_client);
    if !is_repeat {
        fence
            .set(
                State {
                    allocator: heir.other(),
                    is_paused: true,
                },
                options.settle,
            )
            .await?;
    }
    let outcomes = async { transfer(Survey::take(lease_client).await?, is_repeat).await };
    let outcomes = outcomes
        .await
        .context("the transfer is unfinished, and ADDs may be held: run this command again")?;
    fence
        .set(
            State {
                allocator: heir,
                is_paused: false,
            },
            Duration::ZERO,
        )
        .await?;
    Ok(outcomes)
}

fn show(output: Output, state: Option<State>, is_dry_run: bool) -> Result<ExitStatus> {
    let suffix = if is_dry_run { " (dry run)" } else { "" };
    output.print(&state, |state| {
        state.map_or("no migration has begun".into(), |state| {
            format!("{state}{suffix}")
        })
    })?;
    Ok(ExitStatus::Fine)
}

/// The table has only the addresses of which there is something to say.
fn report(output: Output, outcomes: &[Outcome], options: &Options) -> Result<ExitStatus> {
    output.print(&outcomes, |outcomes| {
        let count = |holds: fn(Action) -> bool| {
            outcomes
                .iter()
                .filter(|outcome| holds(outcome.action))
                .count()
        };
        let (changes, faults) = (count(Action::is_change), count(Action::is_fault));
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
        notable
            .into_iter()
            .chain([summary])
            .collect::<Vec<_>>()
            .join("\n\n")
    })?;
    Ok(outcome::verdict(outcomes))
}

/// Fails on a cluster that has whereabouts, unless the API server keeps the two from allocating at once.
pub async fn ensure_begun(client: &Client) -> Result<()> {
    ensure!(
        !pages::is_served(client, whereabouts::GROUP).await?
            || policy::state(client).await?.is_some(),
        "this cluster uses whereabouts, whose addresses would be given out again: run `railyard migrate hold railyard` \
         first, as docs/migration.md says"
    );
    Ok(())
}
