//! Giving a waiting pod's VF the `uverbsN` that its container was given, so that the pod need not be deleted.
//!
//! The kernel hands out the lowest free number, so idle VFs are rebound in an order that leaves that one for it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use netlink::{Rdma, RdmaMode};
use topology::DeviceId;
use vf::{AllocationCheckpoint, DeviceLock, HostDevices, uverbs_numbers};

use crate::agent::Agent;
use crate::cluster::runner::Duty;
use crate::host::nics::Vf;
use crate::host::{attachments, vf_usage};
use crate::resources::offer::Holders;

/// Another pod's end may allow what could not be done.
const RETRY_AFTER: Duration = Duration::from_secs(15);

pub struct Uverbs {
    kubelet_dir: PathBuf,
    /// When each was last tried in vain, and why.
    failed: BTreeMap<DeviceId, (Instant, String)>,
}

/// The healthy VFs that are offered with their RDMA devices, and that no pod has attached.
#[derive(Default)]
struct AtHome {
    /// The number of each that may be given another.
    spare: BTreeMap<u32, DeviceId>,
    /// Those of waiting pods: the number that each has, and the one that it must have.
    wanted: BTreeMap<DeviceId, (u32, u32)>,
}

impl Uverbs {
    pub fn new(kubelet_dir: PathBuf) -> Self {
        Self {
            kubelet_dir,
            failed: BTreeMap::new(),
        }
    }

    fn look(&self, agent: &Agent, node: &HostDevices, holders: &Holders) -> Result<AtHome> {
        let (promises, mut home) = (
            AllocationCheckpoint::read(&agent.node.data_dir, &self.kubelet_dir),
            AtHome::default(),
        );
        let (resources, attached) = (
            agent.board.resources.borrow(),
            attachments::journal_store(&agent.node).entries()?,
        );
        let number_of = |id: &DeviceId| uverbs_numbers(&node.sysfs.rdma_files(id).ok()?).pop();
        let healthy = resources
            .iter()
            .flatten()
            .flat_map(|(_, it)| &it.devices)
            .filter(|it| it.flaw.is_none());
        for id in healthy
            .filter_map(|device| device.function.as_ref())
            .filter(|it| it.with_rdma)
            .map(|it| &it.id)
        {
            let is_home = attached.iter().all(|entry| entry.device != *id)
                && !node.sysfs.rdma_names(id)?.is_empty();
            let Some(own) = number_of(id).filter(|_| is_home) else {
                continue;
            };
            let Some(holder @ (resource, _)) = holders.get(&id.to_string()) else {
                home.spare.insert(own, id.clone());
                continue;
            };
            let promise = promises
                .for_device(resource, &id.to_string(), &[])
                .ok()
                .flatten()
                .unwrap_or_default();
            // A container's VFs of one resource may have its numbers in any order.
            let siblings = holders
                .iter()
                .filter(|(_, other)| *other == holder)
                .filter_map(|(id, _)| id.parse().ok());
            let of_siblings: Vec<u32> = siblings.filter_map(|id| number_of(&id)).collect();
            let given = promise.uverbs();
            if promise.cdi || given.contains(&own) {
                home.wanted.insert(id.clone(), (own, own));
            } else if let Some(&lost) = given.iter().find(|number| !of_siblings.contains(number)) {
                home.wanted.insert(id.clone(), (own, lost));
                home.spare.insert(own, id.clone());
            }
        }
        Ok(home)
    }

    async fn restore(&self, agent: &Agent, node: &HostDevices, id: &DeviceId) -> Result<()> {
        // The kubelet may have given a spare one out since it was last asked.
        let AtHome { mut spare, wanted } = self.look(
            agent,
            node,
            &crate::resources::holders(&self.kubelet_dir).await?,
        )?;
        let Some(&(own, target)) = wanted.get(id) else {
            return Ok(());
        };
        let journal_store = attachments::journal_store(&agent.node);
        let ensure_idle = |id: &DeviceId| {
            let vf = Vf::observe(node, node.sysfs.function(id)?)?;
            // A link that is up with an address may carry the host's storage, or a pod of the host's network.
            vf_usage::ensure_idle(
                node,
                &journal_store,
                &vf,
                !vf_usage::is_configured(node, &vf)?,
            )
        };
        // A pod that shares the host's network runs with its VF where it is.
        ensure_idle(id)?;
        spare.retain(|_, other| other != id && ensure_idle(other).is_ok());
        let order =
            order(&node.sysfs.uverbs_numbers()?, (id, own), target, &spare).with_context(|| {
                format!(
                    "too few VFs are idle to give it uverbs{target}: if that lasts, delete its pod"
                )
            })?;
        let mut locks = Vec::new();
        for device in order {
            locks.push(DeviceLock::acquire(device).await?);
            ensure_idle(device)?;
        }
        vf::idle::rebind(node, &journal_store, &locks).await?;
        log::info!(
            "rebound {} VFs, so that {id} is uverbs{target}, as its container was told",
            locks.len()
        );
        Ok(())
    }
}

/// The VFs to unbind and then bind, so that `id` gets `target` and no lower number is left free.
fn order<'a>(
    taken: &BTreeSet<u32>,
    (id, own): (&'a DeviceId, u32),
    target: u32,
    spare: &'a BTreeMap<u32, DeviceId>,
) -> Option<Vec<&'a DeviceId>> {
    let holder = if own != target && taken.contains(&target) {
        Some(spare.get(&target)?)
    } else {
        None
    };
    let free_below = (0..target)
        .filter(|number| *number == own || !taken.contains(number))
        .count();
    let higher = spare.range(target + 1..).rev().map(|(_, other)| other);
    let first: Vec<&DeviceId> = holder.into_iter().chain(higher).take(free_below).collect();
    let last = holder.filter(|_| free_below == 0);
    (first.len() == free_below).then(|| first.into_iter().chain([id]).chain(last).collect())
}

impl Duty for Uverbs {
    const NAME: &str = "uverbs";
    const MAX_PAUSE: Duration = Duration::from_secs(2);

    /// A number that cannot be given back keeps one pod waiting, which is no failure of the agent's.
    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        if agent.board.holders.borrow().is_empty() {
            return Ok(());
        }
        let node = HostDevices::open()?;
        let wanted = self
            .look(agent, &node, &agent.board.holders.borrow())?
            .wanted;
        self.failed.retain(|id, _| wanted.contains_key(id));
        let will_move =
            node.host.rdma.as_ref().map(Rdma::mode).transpose()? == Some(RdmaMode::Exclusive);
        let taken = node.sysfs.uverbs_numbers()?;
        let would_lose = |own: u32| will_move && (0..own).any(|lower| !taken.contains(&lower));
        let is_due = |id: &DeviceId| {
            self.failed
                .get(id)
                .is_none_or(|(when, _)| when.elapsed() > RETRY_AFTER)
        };
        // One in a pass, the lowest first, since each changes the numbers above it.
        let wrong = wanted
            .iter()
            .filter(|&(id, &(own, target))| (own != target || would_lose(own)) && is_due(id));
        let Some((id, _)) = wrong.min_by_key(|(_, (_, target))| target) else {
            return Ok(());
        };
        if let Err(why) = self
            .restore(agent, &node, id)
            .await
            .map_err(|error| format!("{error:#}"))
            && self
                .failed
                .insert(id.clone(), (Instant::now(), why.clone()))
                .is_none_or(|(_, earlier)| earlier != why)
        {
            log::warn!("cannot give {id} its device file back: {why}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every placing of up to five devices, of which any may be spare.
    #[test]
    fn an_order_gives_the_number_and_leaves_no_gap_below_it() {
        let id_at = |number: u32| format!("0000:3b:00.{number}").parse::<DeviceId>().unwrap();
        let set = |bits: u32| (0..5).filter(move |number| bits >> number & 1 == 1);
        let mut found = 0;
        for (taken, spare, own, target) in
            (0..1 << 15).map(|n| (n & 31, n >> 5 & 31, n >> 10 & 7, n >> 13))
        {
            let taken: BTreeSet<u32> = set(taken).collect();
            let spare = set(spare)
                .filter(|n| taken.contains(n) && *n != own)
                .map(|n| (n, id_at(n)))
                .collect();
            let id = id_at(own);
            let Some(order) =
                order(&taken, (&id, own), target, &spare).filter(|_| taken.contains(&own))
            else {
                continue;
            };
            let mut now: BTreeMap<u32, DeviceId> = taken
                .iter()
                .map(|&number| (number, id_at(number)))
                .collect();
            now.retain(|_, device| !order.contains(&&*device));
            for device in order {
                now.insert(
                    (0..).find(|number| !now.contains_key(number)).unwrap(),
                    device.clone(),
                );
            }
            assert!(
                now.get(&target) == Some(&id) && (0..target).all(|lower| now.contains_key(&lower)),
                "{now:?}"
            );
            assert_eq!(now.len(), taken.len());
            found += 1;
        }
        assert!(found > 1000, "{found}");
    }
}
