//! The controller: the work that needs a view of the whole cluster.
//!
//! Pods start and stop without the controller. Two controllers at once do no harm, because every delete of a Lease names
//! the revision that it was decided on, so there is no election.

mod cluster_sweep;
mod context;
mod fabric_watch;
mod indexer;
mod lease_summary;

use std::sync::Arc;

use anyhow::Result;
use prometheus_client::registry::Registry;

use self::cluster_sweep::ClusterSweepTask;
use self::context::Controller;
use self::fabric_watch::FabricWatch;
use self::indexer::Indexer;
use crate::cluster::leases::LeaseClient;
use crate::cluster::runner::{self, Runner, Shutdown};
use crate::report::endpoints;
use crate::report::task_health::TaskHealth;
use crate::{cluster, sweep};

/// Runs until SIGTERM or SIGINT.
pub async fn run(
    cluster: &cluster::Options,
    service: &runner::Options,
    sweep: sweep::cluster::Options,
    max_withheld: u8,
) -> Result<()> {
    let shutdown = Shutdown::on_signals()?;
    let lease_client = LeaseClient::connect(cluster).await?;
    let mut registry = Registry::with_prefix("railyard");
    let health = TaskHealth::register(&mut registry);
    let controller = Controller::new(lease_client, service.interval, &mut registry);
    let address = endpoints::serve(service.endpoints(), registry, health.clone())?;

    let runner = Runner::new(Arc::new(controller), service.interval, health, shutdown);
    runner.spawn(move |controller| ClusterSweepTask::new(controller, &sweep))?;
    runner.spawn(Indexer::new)?;
    runner.spawn(move |controller| FabricWatch::new(controller, max_withheld))?;
    log::info!("the controller serves http://{address}");
    runner.join().await;
    Ok(())
}
