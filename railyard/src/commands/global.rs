//! The options that every command takes.

use crate::cluster;
use crate::report::output::Output;

/// The options that every command takes.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    #[command(flatten)]
    pub cluster: cluster::Options,
    /// How to print the result
    #[arg(
        short,
        long,
        global = true,
        default_value = "table",
        ignore_case = true
    )]
    pub output: Output,
}
