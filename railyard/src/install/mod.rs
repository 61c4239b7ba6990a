//! `railyard install`.

pub mod credential;
mod files;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::json;

use crate::cli::Global;
use crate::output::table;
use crate::{Verdict, migrate, node};
use credential::Issuer;
use files::{Content, Step};

/// The IPAM comes first, so that a new plugin never calls an older one.
const EXECUTABLES: [&str; 3] = ["ipam-whereabouts-rs", "cni-sbr", "cni-sriov-rdma"];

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
    /// Also make links under these names, so that existing NADs run unchanged. What they replace is kept beside them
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

#[derive(Clone, Copy, Debug, ValueEnum)]
enum UpstreamName {
    Sriov,
    Rdma,
    IbSriov,
    Sbr,
    Whereabouts,
}

impl UpstreamName {
    fn link_and_target(self) -> (&'static str, &'static str) {
        match self {
            Self::Sriov => ("sriov", "cni-sriov-rdma"),
            Self::Rdma => ("rdma", "cni-sriov-rdma"),
            Self::IbSriov => ("ib-sriov", "cni-sriov-rdma"),
            Self::Sbr => ("sbr", "cni-sbr"),
            Self::Whereabouts => ("whereabouts", "ipam-whereabouts-rs"),
        }
    }
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Verdict> {
        // Everything is read first, so that a missing part changes nothing; the credential goes in place first.
        let mut steps = self.cluster_steps(global).await?;
        steps.extend(self.flat_file_step());
        steps.extend(self.executable_steps()?);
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
        if self.upstream_names.iter().any(|name| matches!(name, UpstreamName::Whereabouts)) {
            if !self.node.bin_dir.join("whereabouts").is_symlink() {
                migrate::ensure_begun(&global.cluster.client().await?).await?;
            }
            // Existing NADs name this file, which leads to another namespace and dies with whereabouts' pod.
            let named = self.node.config_dir.with_file_name("whereabouts.d").join("whereabouts.kubeconfig");
            steps.push(Step::plan(named, Content::Link(addresses::config::KUBECONFIG)));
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
        for name in EXECUTABLES {
            let source = from.join(name);
            let remedy =
                || format!("cannot read {source:?}: pass --from, with the folder that holds the three plugins");
            let bytes = std::fs::read(&source).with_context(remedy)?;
            steps.push(Step::plan(self.node.bin_dir.join(name), Content::Executable(bytes)));
        }
        let links = self.upstream_names.iter().map(|name| name.link_and_target());
        steps.extend(links.map(|(link, target)| Step::plan(self.node.bin_dir.join(link), Content::Link(target))));
        Ok(steps)
    }
}
