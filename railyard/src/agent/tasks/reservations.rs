//! Under `"reserve": "device"`: taking the addresses of idle devices ahead of their first pod, and giving back those
//! that no network allows any more. The node's sweep keeps their Leases confirmed.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use addresses::deadline::Deadline;
use addresses::lease::AddressKey;
use addresses::node::{ForeignRanges, LabelCache, LocalNode, NodeState};
use addresses::protocol::Allocator;
use addresses::set::AddressSet;
use anyhow::Result;
use model::ErrorKind;
use netlink::Netlink;
use topology::DeviceId;

use crate::agent::context::Agent;
use crate::agent::reservation_plan::{NodeFacts, Plan, Shortfall, reserving_networks};
use crate::cluster::runner::Task;

/// Every node of a cluster learns of a new NAD at once, so each takes only this many devices' addresses in one run.
const MAX_TAKEN_IN_A_RUN: usize = 2;
/// How many intervals an address stays unwanted before it is given back, so that it outlasts a NAD that is replaced, or
/// VFs that are created again.
const GRACE_INTERVALS: u32 = 3;
/// The pause after a range has looked full. Each look costs the API server a list, from every node of the range.
const RETRY_FULL_RANGE: Duration = Duration::from_hours(1);
/// The device's lock is held meanwhile, for which an ADD waits 10 s by default.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Reservations {
    unwanted_since: HashMap<(DeviceId, AddressKey), Instant>,
    /// The addresses among which none looked free, and when.
    full_ranges: Vec<(Vec<AddressSet>, Instant)>,
}

impl Reservations {
    async fn give_back(
        &mut self,
        agent: &Agent,
        records: &LocalNode,
        unwanted: Vec<(DeviceId, AddressKey)>,
    ) -> Result<()> {
        self.unwanted_since.retain(|key, _| unwanted.contains(key));
        for (device, address_key) in unwanted {
            let since = self
                .unwanted_since
                .entry((device.clone(), address_key.clone()))
                .or_insert_with(Instant::now);
            if since.elapsed() >= agent.interval * GRACE_INTERVALS
                && Allocator::new(
                    &agent.lease_client.store,
                    &Deadline::after(TIMEOUT),
                    records,
                )
                .release_from_device(&device, &address_key)
                .await?
            {
                log::info!(
                    "gave back {}: device {device} has no more use for it",
                    address_key.address
                );
            }
        }
        Ok(())
    }

    async fn take(
        &mut self,
        agent: &Agent,
        records: &LocalNode,
        shortfalls: Vec<Shortfall>,
    ) -> Result<()> {
        self.full_ranges
            .retain(|(_, since)| since.elapsed() < RETRY_FULL_RANGE);
        let foreign = ForeignRanges::read(&agent.node.data_dir);
        let mut tries = 0;
        for Shortfall {
            device,
            space,
            pools,
        } in shortfalls
        {
            let usable: Vec<AddressSet> = pools.iter().map(|pool| pool.usable.clone()).collect();
            if tries == MAX_TAKEN_IN_A_RUN
                || self.full_ranges.iter().any(|(full, _)| *full == usable)
                || foreign.ensure_apart(&space, &pools).is_err()
            {
                continue;
            }
            tries += 1;
            let deadline = Deadline::after(TIMEOUT);
            let allocator = Allocator::new(&agent.lease_client.store, &deadline, records);
            match allocator.reserve(&device, &space, &pools).await {
                Ok(taken) => log::debug!("device {device} has {taken:?}"),
                Err(error) if ErrorKind::from_error(&error) == ErrorKind::Exhausted => {
                    log::warn!("device {device} has no address yet: {error:#}");
                    self.full_ranges.push((usable, Instant::now()));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Task<Agent> for Reservations {
    const NAME: &str = "reservations";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let Some(own_node) = agent.shared.own_node.borrow().clone() else {
            return Ok(());
        };
        let Some(placements) = agent.shared.tors.borrow().clone() else {
            return Ok(());
        };
        let records = agent.node.ipam_records(&agent.node_name)?;
        let (devices, nads) = (records.own_devices()?, agent.read_nads().await?);
        if devices.is_empty() && reserving_networks(&nads).is_empty() {
            self.unwanted_since.clear();
            return Ok(());
        }
        let addresses = Netlink::open()?.addresses()?;
        let facts = NodeFacts {
            name: &agent.node_name,
            options: &agent.node,
            addresses: addresses.iter().map(|own| own.address.ip()).collect(),
            own_node: &own_node,
            placements: &placements,
            switches: own_node.inventory.heard(&agent.shared.switches())?,
            resources: &agent.shared.resources(),
            holders: &agent.shared.holders(),
        };
        let plan = Plan::new(&facts, &nads, &devices);
        if plan.needs_labels {
            LabelCache::keep(&agent.node.data_dir, records.identity(), &own_node.labels)?;
        }
        self.give_back(agent, &records, plan.unwanted).await?;
        self.take(agent, &records, plan.shortfalls).await
    }
}
