//! This node: its name, and where the plugins keep their files on it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// The options of every command that runs on a node.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Node options")]
pub struct Options {
    /// This node's name in the cluster [default: the one that `railyard install` wrote]
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node: Option<String>,
    /// The folder of the CNI plugins
    #[arg(long, default_value = "/opt/cni/bin", value_name = "FOLDER")]
    pub bin_dir: PathBuf,
    /// The folder of the plugins' kubeconfig and of the node's name
    #[arg(long, default_value = "/etc/cni/net.d/railyard.d", value_name = "FOLDER")]
    pub config_dir: PathBuf,
    /// The folder of the plugins' records and journals: the configs' dataDir
    #[arg(long, default_value = addresses::config::DATA_DIR, value_name = "FOLDER")]
    pub data_dir: PathBuf,
}

impl Options {
    pub fn name(&self) -> Result<String> {
        let written = || fs::read_to_string(self.name_file()).ok();
        let name = self.node.clone().or_else(written).map(|name| name.trim().to_owned());
        name.filter(|name| !name.is_empty())
            .context("this node's name is unknown: pass --node, as `kubectl get nodes` spells it")
    }

    pub fn name_file(&self) -> PathBuf {
        self.config_dir.join("nodename")
    }

    /// The kubeconfig with which the plugins reach the API server.
    pub fn plugin_kubeconfig(&self) -> PathBuf {
        self.config_dir.join("railyard.kubeconfig")
    }
}
