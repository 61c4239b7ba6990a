//! Railyard's command for operators, its node agent and its controller.
//!
//! A module imports only those below it in this list. `tests/imports.rs` holds the exact arrows.
//!
//! - `commands`: each command's options and printing.
//! - `agent`, `controller`, `doctor`: the node agent; the work that is done once for a cluster; diagnosis.
//! - `check`, `migrate`, `selftest`, `fabric`, `sweep`, `resources`: the logic of those commands, which the agent shares.
//! - `cluster`: the API server.
//! - `host`: this node's hardware, processes and files.
//! - `report`: findings, outcomes, tables and the exit status.

mod agent;
mod check;
mod cluster;
mod commands;
mod controller;
mod doctor;
mod fabric;
mod host;
mod migrate;
mod prepare;
mod report;
mod resources;
mod selftest;
mod sweep;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::commands::{Cli, PodCli};
use crate::report::ExitStatus;

/// The `railyard` executable.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> ExitCode {
    let cli = Cli::parse();
    addresses::store::use_built_in_name_services();
    env_logger::Builder::new()
        .parse_filters(cli.log_filter())
        .format_target(false)
        .init();
    exit_code(cli.run().await)
}

/// The `railyard-env` executable, which pods get in place of the whole command.
pub fn main_in_pod() -> ExitCode {
    exit_code(PodCli::parse().run())
}

fn exit_code(outcome: Result<ExitStatus>) -> ExitCode {
    let is_broken_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Ok(status) => ExitCode::from(status as u8),
        // The reader, such as `head`, has what it wanted.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
