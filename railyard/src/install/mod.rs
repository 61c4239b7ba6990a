//! `railyard install`.

pub mod credential;
pub mod executables;
pub mod files;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::json;

use crate::cli::Global;
use crate::output::table;
use crate::{Verdict, migrate, node};
use credential::Issuer;
use executables::{TakenOver, UpstreamName, is_railyards};
use files::{Content, Step};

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
    /// The folder that holds the plugins to install [default: this executable's]
    #[arg(long, value_name = "FOLDER")]
    from: Option<PathBuf>,
    /// Also make copies under these names, so that existing NADs run unchanged. What they replace is kept beside them
    #[arg(long, value_name = "NAMES", value_delimiter = ',', ignore_case = true)]
    upstream_names: Vec<UpstreamName>,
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
    pub async fn run(self, global: &Global) -> Result<Verdict> {
        // Everything is read first, so that a missing part changes nothing; the credential goes in place first.
        let mut steps = self.cluster_steps(global).await?;
        steps.extend(self.flat_file_step());
        steps.extend(self.executable_steps()?);
        // Last, so that a running agent finds the files as this says.
        if !self.no_cluster {
            let names = sandbox::record::encode(&TakenOver { names: self.upstream_names.clone() })?;
            steps.push(Step::plan(self.node.upstream_names_file(), Content::Private(names)));
        }
        if !self.dry_run {
            steps.iter().try_for_each(Step::apply)?;
        }
        let suffix = if self.dry_run { " (dry run)" } else { "" };
        global.output.print(&steps, |steps| {
            table(
                ["PATH", "ACTION"],
                steps.iter().map(|step| [step.path.display().to_string(), format!("{}{suffix}", step.action)]),
            )
        })?;
        Ok(Verdict::Fine)
    }

    async fn cluster_steps(&self, global: &Global) -> Result<Vec<Step>> {
        if self.no_cluster {
            return Ok(Vec::new());
        }
        let name = format!("{}\n", self.node.name()?);
        let issuer = Issuer::new(&global.cluster, &self.credential).await?;
        let kubeconfig = issuer.kubeconfig(self.dry_run).await?;
        let mut steps = vec![
            Step::plan(self.node.name_file(), Content::Private(name.into_bytes())),
            Step::plan(self.node.plugin_kubeconfig(), Content::Private(kubeconfig)),
        ];
        if self.upstream_names.contains(&UpstreamName::Whereabouts) {
            if !is_railyards(&self.node.bin_dir.join("whereabouts")) {
                migrate::ensure_begun(&global.cluster.client().await?).await?;
            }
            // Existing NADs name this file, which leads to another namespace and dies with whereabouts' pod.
            let named = self.node.config_dir.with_file_name("whereabouts.d").join("whereabouts.kubeconfig");
            steps.push(
                Step::plan(named, Content::Link(std::path::absolute(self.node.plugin_kubeconfig())?))
                    .keeping_original(true),
            );
        }
        Ok(steps)
    }

    /// Without a flat file of its own the IPAM reads whereabouts', whose kubeconfig leads to another namespace, and
    /// nodes with and without that file would give out the same addresses. Once it exists, it is the operator's.
    fn flat_file_step(&self) -> Option<Step> {
        let path = self.node.config_dir.join("railyard.conf");
        let keys = json!({"kubernetes": {"kubeconfig": self.node.plugin_kubeconfig()}});
        (!self.no_cluster && !path.exists()).then(|| Step::plan(path, Content::Private(format!("{keys:#}\n").into())))
    }

    fn executable_steps(&self) -> Result<Vec<Step>> {
        let from = match &self.from {
            Some(folder) => folder.clone(),
            None => std::env::current_exe()?.with_file_name(""),
        };
        let log_folder = PathBuf::from(cni::call_log::PATH).with_file_name("");
        let mut steps = vec![Step::plan(log_folder, Content::Folder)];
        // A copy that an earlier install has made must not stay behind at an older release.
        let is_taken = |name: &UpstreamName| {
            self.upstream_names.contains(name) || is_railyards(&self.node.bin_dir.join(name.file_and_executable().0))
        };
        let names: Vec<UpstreamName> = UpstreamName::value_variants().iter().copied().filter(is_taken).collect();
        steps.extend(executables::steps(|name| from.join(name), &self.node.bin_dir, &names)?);
        Ok(steps)
    }
}
