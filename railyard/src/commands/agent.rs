//! `railyard agent`.

use std::path::PathBuf;

use anyhow::Result;

use super::global::Global;
use crate::agent::dra::NodeSelector;
use crate::agent::{self, AgentSettings};
use crate::cluster::{credential, runner};
use crate::host::node;
use crate::report::ExitStatus;
use crate::resources;

/// Run this node's agent: offer VFs to the kubelet, keep the plugins' credential fresh, sweep, probe the rails, and
/// serve metrics
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard agent --node gpu-17
  railyard agent --node gpu-17 --device-config devices.json
  curl localhost:9478/metrics     also /healthz and /readyz")]
pub struct Command {
    #[command(flatten)]
    service: runner::Options,
    /// Offer nothing to the kubelet, as beside another device plugin
    #[arg(long)]
    no_device_plugin: bool,
    /// Give out the devices by Dynamic Resource Allocation, in place of the device plugin, while the Node has these labels
    #[arg(long, value_name = "KEY=VALUE,...", num_args = 0..=1, default_missing_value = "", conflicts_with = "no_device_plugin")]
    dra: Option<NodeSelector>,
    /// The container runtime's NRI socket, through which claims' networks are attached without Multus
    #[arg(long, default_value = nri::SOCKET, value_name = "FILE")]
    nri_socket: PathBuf,
    /// Leave the Node's labels alone
    #[arg(long)]
    no_node_labels: bool,
    /// Send and answer no probes on the rails, and so withhold no devices for them
    #[arg(long)]
    no_rail_probe: bool,
    /// The JSON file that says which PFs get how many VFs, before anything is offered [default: prepare nothing]
    #[arg(long, value_name = "FILE")]
    prepare_config: Option<PathBuf>,
    #[command(flatten)]
    resources: resources::Options,

    #[command(flatten)]
    credential: credential::Options,
    #[command(flatten)]
    node: node::Options,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let settings = AgentSettings {
            endpoints: self.service.endpoints(),
            interval: self.service.interval,
            labels_node: !self.no_node_labels,
            probes_rails: !self.no_rail_probe,
            dra: self.dra,
            nri_socket: self.nri_socket,
            prepare_config: self.prepare_config,
            kubelet_dir: self.resources.kubelet_dir.clone(),
            device_plugin: (!self.no_device_plugin).then_some(self.resources),
            credential: self.credential,
            node: self.node,
        };
        agent::run(&global.cluster, settings).await?;
        Ok(ExitStatus::Fine)
    }
}
