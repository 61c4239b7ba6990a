//! Railyard's command for operators, and its node agent.

mod agent;
mod check;
mod cli;
mod cluster;
mod doctor;
mod env;
mod install;
mod ip;
mod migrate;
mod node;
mod output;
mod prepare;
mod resources;
mod selftest;
mod sweep;
mod uninstall;

use std::io;
use std::process::ExitCode;

use clap::Parser;

use crate::cli::Cli;

/// The exit status of a command that ran to its end. One that could not exits with 1, and a misused one with 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ExitStatus {
    /// It did all that was asked, and found nothing wrong.
    Fine = 0,
    /// It found a fault, or refused part of what was asked.
    Faults = 3,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    addresses::store::use_built_in_name_services();
    // Only our own lines: the libraries' could hold a credential.
    // The plugin's would only repeat the self-test's report.
    let filters = "warn,railyard=info,addresses=info,vf=info,cni_sriov_rdma=off";
    env_logger::Builder::new()
        .parse_filters(filters)
        .format_target(false)
        .init();
    match cli.run().await {
        Ok(verdict) => ExitCode::from(verdict as u8),
        // The reader, such as `head`, has what it wanted.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
