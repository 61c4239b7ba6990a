//! Railyard's command for operators, and its node agent.

mod agent;
mod check;
mod cluster;
mod commands;
mod doctor;
mod host;
mod migrate;
mod report;
mod resources;
mod selftest;
mod sweep;

use std::io;
use std::process::ExitCode;

use clap::Parser;

use crate::commands::Cli;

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
