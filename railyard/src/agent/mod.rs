//! The node agent: periodic tasks, the device plugin, the DRA driver, and the endpoints that report on them.
//!
//! No CNI plugin needs the agent to be running. `cluster::runner` describes its threads, retries and shutdown.

pub mod cdi;
mod context;
pub mod device_plugin;
pub mod dra;
mod file_version;
mod listening_socket;
mod metrics;
mod own_leases;
mod rail_ports;
mod reservation_plan;
mod switch_labels;
pub mod tasks;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use prometheus_client::registry::Registry;
use tokio::sync::Mutex;
use vf::ClaimStore;

use self::context::{Agent, SharedState};
use self::device_plugin::{DevicePluginTask, GrpcServer};
use self::dra::{Driver, DriverTask, NodeSelector, SlicePublisher};
use self::metrics::Metrics;
use self::tasks::calls::CallLogReader;
use self::tasks::credential::CredentialRenewal;
use self::tasks::guids::GuidAssignment;
use self::tasks::labels::NodeLabels;
use self::tasks::lldp::LldpListener;
use self::tasks::node_sweep::NodeSweepTask;
use self::tasks::plugins::PluginRepair;
use self::tasks::port_counters::PortCounters;
use self::tasks::port_report::PortReport;
use self::tasks::prepare::NodePreparation;
use self::tasks::rail_probe::RailProbe;
use self::tasks::rdma_counters::RdmaCounters;
use self::tasks::reservations::Reservations;
use self::tasks::uverbs::UverbsRenumbering;
use self::tasks::whereabouts_ranges::WhereaboutsRanges;
use crate::cluster::credential::{self, Issuer};
use crate::cluster::leases::LeaseClient;
use crate::cluster::nad::cache::NadCache;
use crate::cluster::runner::{Runner, Shutdown};
use crate::host::node;
use crate::report::endpoints;
use crate::report::task_health::TaskHealth;
use crate::{cluster, resources};

/// What the command line asks of the agent.
pub struct AgentSettings {
    pub endpoints: SocketAddr,
    pub interval: Duration,
    pub labels_node: bool,
    pub probes_rails: bool,
    /// The device plugin's options; none beside another device plugin.
    pub device_plugin: Option<resources::Options>,
    /// The nodes that give out their devices by DRA; none for a cluster that does not use it.
    pub dra: Option<NodeSelector>,
    pub nri_socket: PathBuf,
    /// The list of how to prepare which nodes, if the agent is to do that.
    pub prepare_config: Option<PathBuf>,
    pub kubelet_dir: PathBuf,
    pub credential: credential::Options,
    pub node: node::Options,
}

/// Runs until SIGTERM or SIGINT.
pub async fn run(cluster: &cluster::Options, settings: AgentSettings) -> Result<()> {
    let shutdown = Shutdown::on_signals()?;
    let lease_client = LeaseClient::connect(cluster).await?;
    // `railyard uninstall` knows by this lock that an agent runs. A faulty disk must not stop the agent.
    let _running = settings
        .node
        .open_data_dir()
        .and_then(|directory| Ok(directory.try_lock_shared().map(|()| directory)?));
    // A pod cannot end without its driver, so a node that has had a claim keeps the driver without the option.
    let has_driver = settings.dra.is_some() || ClaimStore::new(&settings.node.data_dir).exists();
    let mut registry = Registry::with_prefix("railyard");
    let health = TaskHealth::register(&mut registry);
    let agent = Arc::new(Agent {
        client: lease_client.client.clone(),
        nads: Mutex::new(NadCache::new(&lease_client.client, has_driver)),
        lease_client,
        issuer: Issuer::new(cluster, &settings.credential, &settings.node.name()?).await?,
        interval: settings.interval,
        node_name: settings.node.name()?,
        node: settings.node,
        metrics: Metrics::register(&mut registry),
        shared: SharedState::default(),
        shutdown: shutdown.clone(),
    });
    // First, so that a port that is taken ends the agent before any task has touched a device.
    let address = endpoints::serve(settings.endpoints, registry, health.clone())?;

    let runner = Runner::new(Arc::clone(&agent), agent.interval, health, shutdown);
    if let Some(config) = settings.prepare_config {
        agent.shared.is_preparing.send_replace(true);
        let kubelet_dir = settings.kubelet_dir;
        runner
            .spawn(move |agent| NodePreparation::new(agent, config.clone(), kubelet_dir.clone()))?;
    }
    if let Some(options) = settings.device_plugin {
        let server = GrpcServer::start(&agent, &options.kubelet_dir)?;
        let kubelet_dir = options.kubelet_dir.clone();
        if has_driver {
            let driver = Driver::start(Arc::clone(&agent), server.clone(), settings.nri_socket)?;
            runner.spawn(move |_| DriverTask::new(Arc::clone(&driver)))?;
            runner.spawn(SlicePublisher::new)?;
        }
        runner.spawn(move |agent| {
            DevicePluginTask::new(agent, options.clone(), settings.dra.clone(), server.clone())
        })?;
        runner.spawn(move |_| UverbsRenumbering::new(kubelet_dir.clone()))?;
        runner.spawn(|_| GuidAssignment::default())?;
    } else {
        agent.shared.resources.send_replace(Some(Arc::default()));
    }
    runner.spawn(LldpListener::new)?;
    runner.spawn(move |agent| NodeLabels::new(agent, settings.labels_node))?;
    runner.spawn(|_| CredentialRenewal)?;
    runner.spawn(|_| PluginRepair::default())?;
    runner.spawn(CallLogReader::new)?;
    runner.spawn(NodeSweepTask::new)?;
    runner.spawn(|_| Reservations::default())?;
    runner.spawn(|_| RdmaCounters)?;
    runner.spawn(PortReport::new)?;
    runner.spawn(move |_| RailProbe::new(settings.probes_rails))?;
    runner.spawn(|_| PortCounters)?;
    runner.spawn(|_| WhereaboutsRanges)?;
    log::info!(
        "the agent of node {} serves http://{address}",
        agent.node_name
    );
    runner.join().await;
    Ok(())
}
