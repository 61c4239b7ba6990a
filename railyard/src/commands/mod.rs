//! The command line: each command's options, and how its result is printed.

mod agent;
mod check;
mod container_hook;
mod controller;
mod doctor;
mod env;
mod fabric;
mod global;
mod in_pod;
mod install;
mod ip;
mod migrate;
mod on_node;
mod part;
mod prepare;
mod resources;
mod schema;
mod selftest;
mod sweep;
mod topology;
mod uninstall;

use std::io::{self, Write};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use self::global::Global;
pub use self::in_pod::PodCli;
use crate::report::ExitStatus;

/// Install, inspect and repair the RDMA networks of a cluster's pods.
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "\
Exit status: 0 done, 1 could not run, 2 wrong usage, 3 found a fault or refused part of the work.

Examples:
  railyard ip list                   every address, and how full each range is
  railyard doctor default/worker-0   on its node: why this pod's RDMA does not work
  railyard fabric                    which switch port each rail is on, and which are faulty
  railyard check rails.nad.yaml      whether a config is right"
)]
pub struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Install(install::Command),
    Uninstall(uninstall::Command),
    Agent(agent::Command),
    Controller(controller::Command),
    #[command(subcommand)]
    Ip(ip::Command),
    Sweep(sweep::Command),
    #[command(subcommand)]
    Migrate(migrate::Command),
    Doctor(doctor::Command),
    Fabric(fabric::Command),
    OnNode(on_node::Command),
    Check(check::Command),
    Schema(schema::Command),
    Env(env::Command),
    ContainerHook(container_hook::Command),
    Prepare(prepare::Command),
    Selftest(selftest::Command),
    Resources(resources::Command),
    Topology(topology::Command),
    /// Print a shell's completions
    #[command(after_help = "Examples:\n  source <(railyard completion bash)")]
    Completion {
        /// The shell
        shell: Shell,
    },
}

impl Cli {
    /// Only Railyard's own lines are logged below the level of a warning, since a library's could hold a credential.
    pub fn log_filter(&self) -> &'static str {
        match self.command {
            // The lines of `attach` would only repeat the report.
            Command::Selftest(_) => "warn,railyard=info,vf=info,attach=off",
            _ => "warn,railyard=info,addresses=info,vf=info,attach=info",
        }
    }

    pub async fn run(self) -> Result<ExitStatus> {
        let Self { global, command } = self;
        match command {
            Command::Install(command) => command.run(&global).await,
            Command::Uninstall(command) => command.run(&global).await,
            Command::Agent(command) => command.run(&global).await,
            Command::Controller(command) => command.run(&global).await,
            Command::Ip(command) => command.run(&global).await,
            Command::Sweep(command) => command.run(&global).await,
            Command::Migrate(command) => command.run(&global).await,
            Command::Doctor(command) => command.run(&global).await,
            Command::Fabric(command) => command.run(&global).await,
            Command::OnNode(command) => command.run(),
            Command::Check(command) => command.run(&global).await,
            Command::Schema(command) => command.run(),
            Command::Env(command) => command.run(global.output),
            Command::ContainerHook(command) => command.run(),
            Command::Prepare(command) => command.run(&global).await,
            Command::Selftest(command) => command.run(&global).await,
            Command::Resources(command) => command.run(&global).await,
            Command::Topology(command) => command.run(&global),
            Command::Completion { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "railyard", &mut script);
                io::stdout().write_all(&script)?;
                Ok(ExitStatus::Fine)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_in_its_help() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            let help = command
                .get_after_help()
                .map(ToString::to_string)
                .unwrap_or_default();
            assert!(
                help.contains("Examples:") || command.has_subcommands(),
                "{} has none",
                command.get_name()
            );
            commands.extend(command.get_subcommands().cloned());
        }
        Cli::command().debug_assert();
    }
}
