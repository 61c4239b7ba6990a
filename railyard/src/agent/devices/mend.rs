//! Giving a node GUID to each VF that is held back for want of one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use topology::DeviceId;
use vf::{DeviceLock, Node};

use crate::agent::Agent;
use crate::agent::duty::Duty;
use crate::doctor::attachments;
use crate::doctor::inventory::{Pf, Vf};
use crate::prepare::{guid, usage};
use crate::resources::flaw::Flaw;
use crate::resources::survey::Survey;
use crate::resources::tors::Tors;

/// A driver that did not take a GUID is not rebound every few seconds.
const RETRY_AFTER: Duration = Duration::from_secs(300);
/// A rebind takes seconds, and a pass must end before its time limit.
const LONGEST_PASS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Guids {
    /// When each was last tried. VFs that are made anew count as others.
    tried: BTreeMap<(DeviceId, Option<u64>), Instant>,
}

impl Duty for Guids {
    const NAME: &str = "guids";
    const LONGEST_PAUSE: Duration = Duration::from_secs(2);

    /// A VF that cannot be mended stays unhealthy, which is no failure of the agent's.
    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        self.tried.retain(|_, when| when.elapsed() < RETRY_AFTER);
        let start = Instant::now();
        for id in flawed(agent).into_iter().take_while(|_| start.elapsed() < LONGEST_PASS) {
            let node = Node::open()?;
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
    let devices = resources.iter().flatten().flat_map(|(_, resource)| &resource.devices);
    let flawed = devices.filter(|device| device.flaw == Some(Flaw::ZeroGuid));
    flawed.filter_map(|device| Some(device.function.as_ref()?.id.clone())).collect()
}

async fn mend(agent: &Agent, node: &Node, id: &DeviceId) -> Result<()> {
    let _lock = DeviceLock::acquire(id).await?;
    let pf = Pf::observe(node, node.sysfs.pf_of(id)?)?;
    let vf: &Vf = pf.vfs.iter().find(|vf| vf.function.id == *id).context("it is gone")?;
    // The host may have begun to use it since it was last looked at.
    let survey = Survey::take(node, &Tors::new(), &Survey::default())?;
    if survey.functions.get(id).is_some_and(|function| function.flaws.first() == Some(&Flaw::ZeroGuid)) {
        // It is meant for pods and nothing is on its link, so that is not in use just because it is up.
        usage::ensure_idle(node, &attachments::ledger(&agent.node), &pf, vf, true)?;
        // It has never been offered, so its `uverbsN` is promised to no one.
        guid::renew(node, &pf, vf, true).await?;
        log::info!("gave {id} a node GUID");
    }
    Ok(())
}
