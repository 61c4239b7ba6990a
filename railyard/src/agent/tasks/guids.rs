//! Giving a node GUID to each VF that is held back for want of one of its own.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use topology::DeviceId;
use vf::{DeviceLock, GuidRepair, HostDevices, InfinibandGuids, UverbsNumber};

use crate::agent::Agent;
use crate::cluster::runner::Duty;
use crate::host::health::Flaw;
use crate::host::inventory::Survey;
use crate::host::nics::Vf;
use crate::host::{attachments, guids, vf_usage};
use crate::resources::tors::Tors;

/// A driver that did not take a GUID is not rebound every few seconds.
const RETRY_AFTER: Duration = Duration::from_secs(300);
/// A rebind takes seconds, and a pass must end before its time limit.
const MAX_PASS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Guids {
    /// When each was last tried. VFs that are made anew count as others.
    tried: BTreeMap<(DeviceId, Option<u64>), Instant>,
}

impl Duty for Guids {
    const NAME: &str = "guids";
    const MAX_PAUSE: Duration = Duration::from_secs(2);

    /// A VF that cannot be mended stays unhealthy, which is no failure of the agent's.
    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        self.tried.retain(|_, when| when.elapsed() < RETRY_AFTER);
        let start = Instant::now();
        for id in flawed(agent)
            .into_iter()
            .take_while(|_| start.elapsed() < MAX_PASS)
        {
            let node = HostDevices::open()?;
            let key = (id.clone(), node.sysfs.instance(&id));
            if !self.tried.contains_key(&key)
                && let Err(error) = mend(agent, &node, &id).await
            {
                log::warn!("cannot give {id} a node GUID: {error:#}");
                self.tried.insert(key, Instant::now());
            }
            // The other duties have waited for the rebind.
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }
}

fn flawed(agent: &Agent) -> Vec<DeviceId> {
    let resources = agent.board.resources.borrow();
    let devices = resources
        .iter()
        .flatten()
        .flat_map(|(_, resource)| &resource.devices);
    // A VF may be without a driver because a repair was interrupted.
    let flawed = devices.filter(|it| match it.flaw {
        Some(Flaw::ZeroGuid | Flaw::NoDriver) => true,
        // A pod may be using it where it is.
        Some(Flaw::SharedGuid(_)) => !agent.board.holders.borrow().contains_key(&it.id),
        _ => false,
    });
    flawed
        .filter_map(|device| Some(device.function.as_ref()?.id.clone()))
        .collect()
}

async fn mend(agent: &Agent, node: &HostDevices, id: &DeviceId) -> Result<()> {
    let journal_store = attachments::journal_store(&agent.node);
    if vf::idle::unfinished_change(&journal_store, id)?.is_some() {
        vf::idle::finish_change(node, &journal_store, id).await?;
    }
    if node.sysfs.driver(id)?.is_none() {
        return Ok(());
    }
    let (pf, address) = (node.pf_link(id)?, node.sysfs.pf_of(id)?);
    let repair = GuidRepair::on(&pf, address, InfinibandGuids::Keep);
    let repair =
        repair.context("on InfiniBand, a GUID must be one that the subnet manager knows")?;
    let lock = DeviceLock::acquire(id).await?;
    // The host may have begun to use it since it was last looked at, and its twin may have been repaired.
    let mut survey = Survey::take(node, &Tors::new(), &Survey::default())?;
    guids::flag_shared(&mut survey, node, &journal_store);
    let vf = Vf::observe(node, node.sysfs.function(id)?)?;
    let (number, may_be_up) = match survey
        .functions
        .get(id)
        .and_then(|function| function.flaws.first())
    {
        // It has never been offered, so its `uverbsN` is promised to no one, and its link is up only by default.
        Some(Flaw::ZeroGuid) => (UverbsNumber::MayChange, true),
        // It works, so it may carry the host's storage, or a pod of the host's network.
        Some(Flaw::SharedGuid(_)) => (UverbsNumber::Keep, !vf_usage::is_configured(node, &vf)?),
        _ => return Ok(()),
    };
    vf_usage::ensure_idle(node, &journal_store, &vf, may_be_up)?;
    vf::idle::repair_guid(node, &journal_store, &lock, repair, number).await?;
    log::info!("gave {id} a node GUID");
    Ok(())
}
