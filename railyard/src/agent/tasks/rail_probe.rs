//! Probing each rail's peers, and withholding the devices of a port that fails.
//!
//! The task starts once the agent has read its Node and the networks, and from then on needs no API server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use model::Failures;
use netlink::{Address, Link, Netlink};
use topology::PciAddress;

use crate::agent::context::{Agent, OwnNode};
use crate::agent::rail_ports::RailFacts;
use crate::cluster::runner::Task;
use crate::fabric::monitor::Monitor;
use crate::fabric::report::{NodeReport, Port};
use crate::host::inventory::Pf;
use crate::resources::withheld::Withheld;

pub struct RailProbe {
    is_probing: bool,
    responder: u64,
    /// All links and addresses are listed only once for each inventory, since a node may have hundreds.
    listed_for: Option<Arc<OwnNode>>,
    links: Vec<Link>,
    addresses: Vec<Address>,
    monitors: BTreeMap<PciAddress, Monitor>,
}

impl RailProbe {
    pub fn new(is_probing: bool) -> Self {
        Self {
            is_probing,
            responder: fastrand::u64(1..),
            listed_for: None,
            links: Vec::new(),
            addresses: Vec::new(),
            monitors: BTreeMap::new(),
        }
    }

    /// None for a whole NIC that is down or in a pod, as it should be. `earlier` is the last state of all ports.
    async fn probe(
        &mut self,
        netlink: &Netlink,
        facts: &RailFacts<'_>,
        pf: &Pf,
        report: &NodeReport,
        earlier: &[Port],
    ) -> Result<Option<Port>> {
        let (name, monitor) = (pf.name(), self.monitors.remove(&pf.address));
        let pf_link = netlink.link_named(&name)?.unwrap_or_default();
        if !pf_link.is_up && !facts.has_functions(pf) {
            return Ok(None);
        }
        let mut port = Port {
            rail: facts.rail_name(pf),
            switch: facts.switches.last_heard(&name).cloned(),
            pf: name,
            has_carrier: pf_link.has_carrier,
            mtu: pf_link.mtu,
            has_devices: facts.can_withhold(pf),
            endpoint: None,
            results: BTreeMap::new(),
            failure: None,
            known_failures: Vec::new(),
        };
        let found = facts
            .endpoint(pf, &self.links, &self.addresses)
            .filter(|_| self.is_probing);
        let Some((listed, mut endpoint)) = found else {
            return Ok(Some(port));
        };
        let link = if listed.index == pf_link.index {
            Some(pf_link)
        } else {
            netlink.link_at(listed.index)?
        };
        let Some(link) = link else {
            return Ok(Some(port));
        };
        endpoint.mac = link.mac().unwrap_or(endpoint.mac);
        let mut monitor = match monitor.filter(|monitor| monitor.serves(&link, &endpoint)) {
            Some(monitor) => monitor,
            None => Monitor::start(&link, endpoint.clone(), self.responder)?,
        };
        // Without carrier there is nothing to learn, and old results must not count against the next cable.
        let peers = report
            .assignment
            .peers
            .get(&port.pf)
            .filter(|_| port.has_carrier);
        let (peers, earlier) = (
            peers.map_or(&[][..], Vec::as_slice),
            earlier.iter().find(|old| old.pf == port.pf),
        );
        port.results = monitor
            .round(
                &link,
                peers,
                earlier.map_or(&port.results, |old| &old.results),
            )
            .await;
        if !port.results.is_empty() && !port.reaches_a_peer() {
            port.failure = earlier
                .and_then(|old| old.failure)
                .or(Some(fastrand::u32(..)));
        }
        port.known_failures = peers.iter().filter_map(|peer| peer.failure).collect();
        (port.mtu, port.endpoint) = (link.mtu, Some(endpoint));
        self.monitors.insert(pf.address, monitor);
        Ok(Some(port))
    }
}

impl Task<Agent> for RailProbe {
    const NAME: &str = "rail-probe";
    const MAX_PAUSE: Duration = Duration::from_secs(2);
    const MIN_PAUSE: Duration = Duration::from_secs(2);

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let shared = &agent.shared;
        let (own_node, tors) = (
            shared.own_node.borrow().clone(),
            shared.tors.borrow().clone(),
        );
        let (resources, report) = (
            shared.resources.borrow().clone(),
            shared.report.borrow().clone(),
        );
        let (Some(own_node), Some(tors), Some(resources), Some(report)) =
            (own_node, tors, resources, report)
        else {
            return Ok(());
        };
        let netlink = Netlink::open()?;
        if !self
            .listed_for
            .as_ref()
            .is_some_and(|earlier| Arc::ptr_eq(earlier, &own_node))
        {
            (self.links, self.addresses) = (netlink.links()?, netlink.addresses()?);
            self.listed_for = Some(Arc::clone(&own_node));
        }
        let facts = RailFacts {
            inventory: &own_node.inventory,
            tors: &tors,
            resources: &resources,
            switches: &shared.switches(),
        };
        let rails = facts.rails();
        let earlier = shared
            .ports
            .borrow()
            .clone()
            .unwrap_or_else(|| report.ports.clone());
        self.monitors
            .retain(|address, _| rails.iter().any(|pf| pf.address == *address));
        let (mut ports, mut withheld, mut failures) =
            (Vec::new(), Withheld::default(), Failures::default());
        // A port whose probe fails to run is left out of the report, so that no peer takes its silence for a fault.
        for pf in rails {
            if let Some(Some(port)) =
                failures.note(self.probe(&netlink, &facts, pf, &report, &earlier).await)
            {
                withheld.pfs.extend(
                    report
                        .reason_to_withhold(&port)
                        .map(|reason| (pf.address, reason.clone())),
                );
                ports.push(port);
            }
        }
        failures.note(withheld.keep(&agent.node.data_dir));
        if shared.ports.borrow().as_ref() != Some(&ports) {
            shared.ports.send_replace(Some(ports));
        }
        failures.finish()
    }
}
