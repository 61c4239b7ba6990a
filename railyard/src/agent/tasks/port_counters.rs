//! The counters of the rails' PFs that show congestion.

use anyhow::Result;
use netlink::Netlink;
use topology::{Counters, Sysfs};

use crate::agent::context::Agent;
use crate::cluster::runner::Task;
use crate::fabric::report::Port;
use crate::host::inventory::Pf;
use crate::report::samples::Sample;

/// Parts of the names that drivers give to their counters of pause frames, and of congestion notifications and marks.
const PAUSE: [&str; 3] = ["pause", "xoff", "pfc"];
const CONGESTION: [&str; 2] = ["cnp", "ecn"];

pub struct PortCounters;

impl Task<Agent> for PortCounters {
    const NAME: &str = "port-counters";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let (ports, own_node) = (
            agent.shared.ports.borrow().clone(),
            agent.shared.own_node.borrow().clone(),
        );
        let (Some(ports), Some(own_node)) = (ports, own_node) else {
            return Ok(());
        };
        let (netlink, mut pause, mut congestion) = (Netlink::open()?, Vec::new(), Vec::new());
        for pf in own_node.inventory.pfs.values() {
            let Some(port) = ports.iter().find(|port| port.pf == pf.name()) else {
                continue;
            };
            // A card that is being reset has no counters, which must not cost the other cards theirs.
            let pauses = pf.link.as_ref().and_then(|link| {
                netlink
                    .driver_counters(link, |name| has_any(name, &PAUSE))
                    .ok()
            });
            pause.extend(samples(port, pauses));
            congestion.extend(samples(port, congestion_counters(pf)));
        }
        agent.metrics.port_pause.replace(pause);
        agent.metrics.port_congestion.replace(congestion);
        Ok(())
    }
}

fn has_any(name: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| name.to_lowercase().contains(part))
}

fn congestion_counters(pf: &Pf) -> Option<Counters> {
    let sysfs = Sysfs::default();
    let device = sysfs
        .rdma_names(&pf.address.into())
        .ok()?
        .into_iter()
        .next()?;
    sysfs
        .rdma_counters_named(&device, 1, |name| has_any(name, &CONGESTION))
        .ok()
}

fn samples(port: &Port, counters: Option<Counters>) -> impl Iterator<Item = Sample<3>> {
    counters.into_iter().flatten().map(|(counter, count)| {
        let labels = [
            ("pf", port.pf.clone()),
            ("rail", port.rail.clone()),
            ("counter", counter),
        ];
        (labels, count)
    })
}
