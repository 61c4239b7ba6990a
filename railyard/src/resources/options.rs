//! The options of the commands that read the device config.

use std::path::PathBuf;

use anyhow::Result;

use super::config::{self, DeviceConfig};
use super::source::ConfigSource;
use crate::host::node;

/// What the agent offers, and to which kubelet.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Device plugin options")]
pub struct Options {
    /// The JSON file that names the resources [default: each PF's VFs, as railyard.cni/PF; for other commands than
    /// `agent`, the config that the agent last served]
    #[arg(long, env = "RAILYARD_DEVICE_CONFIG", value_name = "FILE")]
    pub device_config: Option<PathBuf>,
    /// The directory that holds the kubelet's device-plugins and pod-resources
    #[arg(long, default_value = kubelet::DIRECTORY, value_name = "DIRECTORY")]
    pub kubelet_dir: PathBuf,
}

impl Options {
    /// The named config, or else the agent's copy of its own, if it has one.
    pub fn config(&self, node: &node::Options) -> Result<Option<DeviceConfig>> {
        match &self.device_config {
            Some(path) => DeviceConfig::parse(&config::read(path)?, path).map(Some),
            None => Ok(ConfigSource::last_good(&node.data_dir).map(|(config, _)| config)),
        }
    }
}
