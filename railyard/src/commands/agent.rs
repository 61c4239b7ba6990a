//! `railyard agent`.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::global::Global;
use crate::agent::{self, AgentSettings};
use crate::cluster::credential;
use crate::host::node;
use crate::report::ExitStatus;
use crate::{resources, sweep};

/// Run this node's agent: offer VFs to the kubelet, keep the plugins' credential fresh, sweep, and serve metrics
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard agent --node gpu-17
  railyard agent --node gpu-17 --device-config devices.json
  curl localhost:9478/metrics     also /healthz and /readyz")]
pub struct Command {
    /// The address on which to serve metrics and health
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDRESS")]
    listen: IpAddr,
    /// The port of metrics and health; 0 for any free one, which the log then names
    #[arg(long, default_value = "9478")]
    port: u16,
    /// The pause between two runs of a task
    #[arg(long, default_value = "20s", value_name = "DURATION", value_parser = parse_interval)]
    interval: Duration,
    /// Offer nothing to the kubelet, as beside another device plugin
    #[arg(long)]
    no_device_plugin: bool,
    /// Leave the Node's labels alone
    #[arg(long)]
    no_node_labels: bool,
    #[command(flatten)]
    resources: resources::Options,
    #[command(flatten)]
    cluster_sweep: sweep::cluster::Options,
    #[command(flatten)]
    credential: credential::Options,
    #[command(flatten)]
    node: node::Options,
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = humantime::parse_duration(text)?;
    ensure!(
        (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&interval),
        "use 100ms to 1h"
    );
    Ok(interval)
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let settings = AgentSettings {
            endpoints: (self.listen, self.port).into(),
            interval: self.interval,
            labels_node: !self.no_node_labels,
            device_plugin: (!self.no_device_plugin).then_some(self.resources),
            cluster_sweep: self.cluster_sweep,
            credential: self.credential,
            node: self.node,
        };
        agent::run(&global.cluster, settings).await?;
        Ok(ExitStatus::Fine)
    }
}
