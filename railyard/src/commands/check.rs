//! `railyard check`.

use std::path::PathBuf;

use anyhow::Result;

use super::global::Global;
use crate::check::check_files;
use crate::report::ExitStatus;
use crate::report::finding::conclude;

/// Say whether the plugins accept a config, and whether its ranges have free addresses
///
/// The command reads conflists, single configs and NetworkAttachmentDefinitions, in JSON or YAML, and changes nothing.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard check rails.nad.yaml
  railyard check --no-cluster *.conflist
  kubectl get net-attach-def -A -o yaml | railyard check -")]
pub struct Command {
    /// The files; - for stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Do not ask the cluster how many free addresses the ranges have
    #[arg(long)]
    no_cluster: bool,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let cluster = (!self.no_cluster).then_some(&global.cluster);
        conclude(check_files(&self.files, cluster).await?, global.output)
    }
}
