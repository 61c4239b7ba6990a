//! `railyard agent`: a node's duties, each repeated for ever, and the endpoints that report on them.
//!
//! No plugin needs it to be running.

pub mod device_plugin;
mod endpoints;
mod nads;
pub mod tasks;

use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::{OptionFuture, join3};
use kube::Client;
use prometheus_client::registry::Registry;
use tokio::sync::Mutex;

use crate::cluster::leases::LeaseClient;
use crate::cluster::runner::Duties;
use crate::commands::global::Global;
use crate::host::node;
use crate::report::ExitStatus;
use crate::resources;
use crate::resources::offer::Resources;
use crate::sweep::{self, reporter};
use nads::Nads;
use tasks::{
    calls, coordinator, credential, election, guids, labels, node_sweep, plugins, rdma_counters,
    uverbs, whereabouts_ranges,
};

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
    /// Their port; 0 for any free one, which the log then names
    #[arg(long, default_value = "9478")]
    port: u16,
    /// The pause between two passes of a duty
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
    credential: crate::cluster::credential::Options,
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

/// What the duties share.
pub struct Agent {
    pub client: Client,
    /// Where the Leases are.
    pub namespace: String,
    pub lease_client: LeaseClient,
    pub interval: Duration,
    pub node_name: String,
    pub node: node::Options,
    /// Set when a plugin could not use the API server, so that its token is not trusted on its date alone.
    pub is_credential_suspect: Cell<bool>,
    /// Whether this is the agent that does the duties of the whole cluster.
    pub is_coordinator: Cell<bool>,
    /// One watch serves every duty.
    pub nads: Mutex<Nads>,
    pub board: device_plugin::Board,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let client = global.cluster.client().await?;
        // `railyard uninstall` knows by this lock that an agent runs. A faulty disk must not stop the agent.
        let _running = self
            .node
            .open_data_dir()
            .and_then(|directory| Ok(directory.try_lock_shared().map(|()| directory)?));
        let agent = Agent {
            nads: Mutex::new(Nads::new(&client)),
            board: device_plugin::Board::default(),
            client,
            namespace: global.cluster.namespace.clone(),
            lease_client: LeaseClient::connect(&global.cluster).await?,
            interval: self.interval,
            node_name: self.node.name()?,
            node: self.node,
            is_credential_suspect: Cell::new(true),
            is_coordinator: Cell::new(false),
        };
        let mut metrics = Registry::with_prefix("railyard");
        let duties = Arc::new(Duties::new(self.interval, &mut metrics));
        let issuer =
            crate::cluster::credential::Issuer::new(&global.cluster, &self.credential).await?;
        let credential = duties.repeat(&agent, credential::Renewal::new(issuer, &mut metrics));
        let plugins = duties.repeat(&agent, plugins::Plugins::default());
        let calls = duties.repeat(&agent, calls::Calls::new(&agent, &mut metrics));
        let sweeps = reporter::Metrics::register(&mut metrics);
        let node_sweep = duties.repeat(
            &agent,
            node_sweep::Sweep::new(&agent, &sweeps, &mut metrics),
        );
        let election = duties.repeat(
            &agent,
            election::Election::new(&agent, self.interval, &mut metrics),
        );
        let coordinator =
            coordinator::Coordinator::new(&agent, &self.cluster_sweep, &sweeps, &mut metrics);
        let cluster_sweep = duties.repeat(&agent, coordinator);
        let rdma = duties.repeat(&agent, rdma_counters::RdmaCounters::new(&mut metrics));
        let labels = duties.repeat(
            &agent,
            labels::NodeLabels::new(&agent, !self.no_node_labels),
        );
        let ranges = duties.repeat(&agent, whereabouts_ranges::Ranges);
        let device_plugin = if self.no_device_plugin {
            agent.board.resources.replace(Some(Resources::new()));
            None
        } else {
            let uverbs = duties.repeat(
                &agent,
                uverbs::Uverbs::new(self.resources.kubelet_dir.clone()),
            );
            let devices = duties.repeat(
                &agent,
                device_plugin::Devices::new(&agent, self.resources, &mut metrics)?,
            );
            Some(join3(
                devices,
                uverbs,
                duties.repeat(&agent, guids::Guids::default()),
            ))
        };

        let address = endpoints::serve(
            (self.listen, self.port).into(),
            metrics,
            Arc::clone(&duties),
        )?;
        log::info!(
            "the agent of node {} serves http://{address}",
            agent.node_name
        );
        let device_plugin = OptionFuture::from(device_plugin);
        tokio::join!(
            device_plugin,
            labels,
            credential,
            plugins,
            calls,
            node_sweep,
            election,
            cluster_sweep,
            rdma,
            ranges
        )
        .1
    }
}
