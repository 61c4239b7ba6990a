//! Assigning a node GUID to each VF that is unhealthy because its GUID is zero or is shared.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use topology::DeviceId;
use vf::{DeviceLock, GuidRepair, HostDevices, InfinibandGuids, UverbsNumber};

use crate::agent::context::Agent;
use crate::cluster::runner::Task;
use crate::host::health::UnhealthyReason;
use crate::host::vf_usage::{self, LinkUp};
use crate::host::{attachments, guids, inventory};

/// A driver that did not take a GUID is not rebound every few seconds.
const RETRY_AFTER: Duration = Duration::from_secs(300);
/// A rebind takes seconds, and a run must end before its time limit.
const MAX_RUN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct GuidAssignment {
    /// When each VF's assignment last failed. A VF that has been created anew counts as another VF.
    failed: BTreeMap<(DeviceId, Option<u64>), Instant>,
}

impl Task<Agent> for GuidAssignment {
    const NAME: &str = "guids";
    const MAX_PAUSE: Duration = Duration::from_secs(2);

    /// A VF that cannot be given a GUID stays unhealthy, which is no failure of the agent's.
    async fn run(&mut self, agent: &Agent) -> Result<()> {
        self.failed.retain(|_, when| when.elapsed() < RETRY_AFTER);
        let start = Instant::now();
        for id in candidates(agent) {
            if start.elapsed() >= MAX_RUN || agent.shutdown.is_requested() {
                break;
            }
            let node = HostDevices::open()?;
            let key = (id.clone(), node.sysfs.instance(&id));
            if !self.failed.contains_key(&key)
                && let Err(error) = assign_guid(agent, &node, &id).await
            {
                log::warn!("cannot give {id} a node GUID: {error:#}");
                self.failed.insert(key, Instant::now());
            }
        }
        Ok(())
    }
}

fn candidates(agent: &Agent) -> Vec<DeviceId> {
    let resources = agent.shared.resources();
    let holders = agent.shared.holders();
    let devices = resources.values().flat_map(|resource| &resource.devices);
    // A VF may be without a driver because a repair was interrupted.
    let unhealthy = devices.filter(|device| match device.unhealthy_reason {
        Some(UnhealthyReason::ZeroGuid | UnhealthyReason::NoDriver) => true,
        // A pod of the host's network may be using the VF without moving it.
        Some(UnhealthyReason::SharedGuid(_)) => !holders.contains_key(&device.id),
        _ => false,
    });
    unhealthy
        .filter_map(|device| Some(device.function.as_ref()?.id.clone()))
        .collect()
}

async fn assign_guid(agent: &Agent, node: &HostDevices, id: &DeviceId) -> Result<()> {
    let journal_store = attachments::journal_store(&agent.node);
    if vf::idle::unfinished_change(&journal_store, id)?.is_some() {
        vf::idle::finish_change(node, &journal_store, id).await?;
    }
    if node.sysfs.driver(id)?.is_none() {
        return Ok(());
    }
    let pf = node.pf_link(id)?;
    let repair = GuidRepair::for_pf(&pf, node.sysfs.pf_of(id)?, InfinibandGuids::Keep)
        .context("on InfiniBand, a GUID must be one that the subnet manager knows")?;
    let lock = DeviceLock::acquire(id).await?;
    // Since the last inventory, the host may have begun to use the VF, or the VF that shared its GUID may have a new one.
    let mut inventory = inventory::observe(node)?;
    guids::flag_shared(&mut inventory, node, &journal_store);

    let (number, link_up) = match inventory
        .functions
        .get(id)
        .and_then(|function| function.unhealthy_reasons.first())
    {
        // The VF has never been offered, so no container has its `uverbsN`, and its link is up only by default.
        Some(UnhealthyReason::ZeroGuid) => (UverbsNumber::MayChange, LinkUp::MeansNothing),
        // The VF works, so it may carry the host's storage, or a pod of the host's network.
        Some(UnhealthyReason::SharedGuid(_)) => (UverbsNumber::Keep, LinkUp::InUseIfConfigured),
        _ => return Ok(()),
    };
    vf_usage::ensure_idle(node, &journal_store, id, link_up)?;
    vf::idle::repair_guid(node, &journal_store, &lock, repair, number).await?;
    log::info!("gave {id} a node GUID");
    Ok(())
}
