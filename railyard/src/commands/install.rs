//! `railyard install`.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use kube::api::PostParams;
use sandbox::record::{self, Found};
use serde_json::json;

use super::global::Global;
use crate::cluster::credential::{self, Issuer};
use crate::host::executables::{self, TakenOver, UpstreamName, is_railyards};
use crate::host::files::{Content, Step, original_of};
use crate::host::node;
use crate::migrate;
use crate::report::ExitStatus;
use crate::report::output::{Output, table};

/// Put the plugins, the node's name and the plugins' kubeconfig on this node
///
/// Each file is replaced by a rename, so pods can start and stop meanwhile.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard install --node gpu-17
  railyard install --node gpu-17 --upstream-names sriov,sbr --dry-run
  railyard install --no-cluster      for the file store: only the executables")]
pub struct Command {
    /// The directory that holds the plugins to install [default: this executable's]
    #[arg(long, value_name = "DIRECTORY")]
    from: Option<PathBuf>,
    /// Also install the plugins under these upstream names, so that existing NADs run unchanged. A replaced file is
    /// kept as NAME.upstream, and is put back when a later list omits its name. The list may be empty [default: the
    /// names of the last install]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', ignore_case = true, num_args = 0..)]
    upstream_names: Option<Vec<UpstreamName>>,
    /// Write no kubeconfig and no node name
    #[arg(long)]
    no_cluster: bool,
    /// Show what would change
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    credential: credential::Options,
    #[command(flatten)]
    node: node::Options,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        // Everything is read first, so that a missing part changes nothing; the credential goes in place first.
        let mut steps = self.cluster_steps(global).await?;
        steps.extend(self.flat_file_step());
        let (kept, dropped) = self.names();
        steps.extend(self.executable_steps(&kept)?);
        // The record is written after the copies and before the restores, so that a running agent
        // finds every name in the record taken over.
        if !self.no_cluster {
            let names = record::encode(&TakenOver {
                names: self.asked_for(),
            })?;
            steps.push(Step::plan(
                self.node.upstream_names_file(),
                Content::Private(names),
            ));
        }
        steps.extend(executables::restore_upstream_steps(&dropped, &self.node));
        apply_and_print(&steps, self.dry_run, global.output)
    }

    fn earlier(&self) -> Vec<UpstreamName> {
        match record::read(&self.node.upstream_names_file()) {
            Ok(Found::Whole(TakenOver { names })) if !self.no_cluster => names,
            _ => Vec::new(),
        }
    }

    /// An install by hand, as for a new credential, must not undo a migration.
    fn asked_for(&self) -> Vec<UpstreamName> {
        self.upstream_names
            .clone()
            .unwrap_or_else(|| self.earlier())
    }

    /// The upstream names that are to be Railyard's, and those that an earlier install took and this one gives back.
    fn names(&self) -> (Vec<UpstreamName>, Vec<UpstreamName>) {
        let earlier = self.earlier();
        let asked_for = self.asked_for();
        let path = |name: &UpstreamName| self.node.bin_dir.join(name.file_and_executable().0);
        let was_taken =
            |name: &UpstreamName| earlier.contains(name) || original_of(&path(name)).exists();
        // Any other copy must not stay behind at an older release.
        let ours = UpstreamName::value_variants()
            .iter()
            .copied()
            .filter(|name| asked_for.contains(name) || is_railyards(&path(name)));
        ours.partition(|name| {
            self.upstream_names.is_none() || asked_for.contains(name) || !was_taken(name)
        })
    }

    async fn cluster_steps(&self, global: &Global) -> Result<Vec<Step>> {
        if self.no_cluster {
            return Ok(Vec::new());
        }
        let name = format!("{}\n", self.node.name()?);
        let issuer = Issuer::new(&global.cluster, &self.credential, &self.node.name()?).await?;
        let params = PostParams {
            dry_run: self.dry_run,
            field_manager: None,
        };
        let kubeconfig = issuer.kubeconfig(&params).await?;
        let mut steps = vec![
            Step::plan(self.node.name_file(), Content::Private(name.into_bytes())),
            Step::plan(self.node.plugin_kubeconfig(), Content::Private(kubeconfig)),
        ];
        if self.asked_for().contains(&UpstreamName::Whereabouts) {
            if !is_railyards(&self.node.bin_dir.join("whereabouts")) {
                migrate::ensure_begun(&global.cluster.client().await?).await?;
            }
            // Existing NADs name this file, which leads to another namespace and dies with whereabouts' pod.
            let link = Content::Link(std::path::absolute(self.node.plugin_kubeconfig())?);
            steps.push(Step::plan(self.node.whereabouts_kubeconfig(), link));
        }
        Ok(steps)
    }

    /// Without a flat file of its own the IPAM reads whereabouts', whose kubeconfig leads to another namespace, and
    /// nodes with and without that file would give out the same addresses. An existing file is the operator's.
    fn flat_file_step(&self) -> Option<Step> {
        let path = self.node.config_dir.join("railyard.conf");
        let keys = json!({"kubernetes": {"kubeconfig": self.node.plugin_kubeconfig()}});
        (!self.no_cluster && !path.exists())
            .then(|| Step::plan(path, Content::Private(format!("{keys:#}\n").into())))
    }

    fn executable_steps(&self, names: &[UpstreamName]) -> Result<Vec<Step>> {
        let from = match &self.from {
            Some(directory) => directory.clone(),
            None => std::env::current_exe()?.with_file_name(""),
        };
        let log_directory = PathBuf::from(cni::call_log::PATH).with_file_name("");
        let mut steps = vec![Step::plan(log_directory, Content::Directory)];
        steps.extend(executables::steps(
            |name| from.join(name),
            &self.node.bin_dir,
            names,
        )?);
        Ok(steps)
    }
}

/// Applies the steps, and prints them.
pub fn apply_and_print(steps: &[Step], is_dry_run: bool, output: Output) -> Result<ExitStatus> {
    if !is_dry_run {
        steps.iter().try_for_each(Step::apply)?;
    }
    let suffix = if is_dry_run { " (dry run)" } else { "" };
    let row = |step: &Step| {
        [
            step.path.display().to_string(),
            format!("{}{suffix}", step.action),
        ]
    };
    output.print(&steps, |steps| {
        table(["PATH", "ACTION"], steps.iter().map(row))
    })?;
    Ok(ExitStatus::Fine)
}
