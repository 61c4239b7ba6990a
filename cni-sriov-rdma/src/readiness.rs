//! From a link that is up to one that works: carrier, addresses, GIDs, and neighbours that know.

use std::net::IpAddr;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use cni::{Code, NetworkResult};
use log::{debug, warn};
use netlink::{Link, RdmaMode, Wire};
use topology::Sysfs;
use vf::{Node, Plan, Side, wait};

use crate::addressing;
use crate::config::Readiness;

/// A pod's link, with the plan that put it or its RDMA device there.
pub struct Watch<'a> {
    pub node: &'a Node,
    pub pod: &'a Side,
    pub plan: &'a Plan,
    pub link: &'a Link,
    pub readiness: &'a Readiness,
}

impl Watch<'_> {
    pub async fn bring_into_service(&self, granted: &NetworkResult) -> Result<()> {
        if self.plan.original.link.is_some() {
            self.address(granted).await?;
        }
        let started = Instant::now();
        let Some(table) = self.gid_table()? else { return Ok(()) };
        let mut missing = None;
        wait::until(self.readiness.timeout, || {
            missing = table.first_missing()?;
            Ok(missing.is_none().then_some(()))
        })
        .await?;
        debug!("waited {} us for GIDs", started.elapsed().as_micros());
        let Some(address) = missing else { return Ok(()) };
        self.give_up(
            &format!("{} has no RoCE v2 GID for {address}", table.device),
            "see that RoCE is enabled on the NIC, and that its GID table is not full",
        )
    }

    async fn address(&self, granted: &NetworkResult) -> Result<()> {
        let link = self.link;
        let wire = self.pod.namespace.run(|| {
            addressing::tune(&link.name, granted, self.readiness.ignores_advertisements)?;
            if granted.ips.is_empty() { Ok(None) } else { Wire::open(link) }
        })?;
        let has_carrier = self.wait_for_carrier().await?;
        let Some(wire) = wire.filter(|_| has_carrier) else {
            return addressing::apply(&self.pod.netlink, link, granted);
        };
        let addresses: Vec<IpAddr> = granted.ips.iter().map(|ip| ip.address.ip()).collect();
        if self.readiness.probes_address {
            self.probe_addresses(&wire, &addresses)?;
        }
        addressing::apply(&self.pod.netlink, link, granted)?;
        addresses.iter().try_for_each(|address| wire.announce(*address))?;
        if self.readiness.probes_gateway {
            self.probe_gateways(&wire, granted, &addresses)?;
        }
        // Closing it takes the kernel some milliseconds, which the wait for the GIDs can use.
        thread::spawn(|| drop(wire));
        Ok(())
    }

    async fn wait_for_carrier(&self) -> Result<bool> {
        if !self.readiness.expects_carrier {
            return Ok(false);
        }
        let started = Instant::now();
        let look = || Ok(self.pod.netlink.link_at(self.link.index)?.filter(|link| link.has_carrier));
        let has_carrier = wait::until(self.readiness.timeout, look).await?.is_some();
        debug!("waited {} us for carrier", started.elapsed().as_micros());
        if !has_carrier {
            let pf = self.node.pf_link(&self.plan.device)?.name;
            let remedy = format!("see that its PF {pf} is up and cabled, or raise readyTimeoutMs");
            self.give_up(&format!("{} ({}) has no carrier", self.link.name, self.plan.device), &remedy)?;
        }
        Ok(has_carrier)
    }

    fn give_up(&self, problem: &str, remedy: &str) -> Result<()> {
        let message = format!("{problem} after {} ms: {remedy}", self.readiness.timeout.as_millis());
        if self.readiness.is_required {
            return Err(Code::TRY_LATER.error(message));
        }
        warn!("{message}");
        Ok(())
    }

    fn probe_addresses(&self, wire: &Wire, addresses: &[IpAddr]) -> Result<()> {
        let answers = wire.ask(addresses, &[], self.readiness.probe_timeout)?;
        answers.into_iter().min_by_key(|(address, _)| *address).map_or(Ok(()), |(address, mac)| {
            Err(Code::TRY_LATER.error(format_args!(
                "{mac} already answers for {address} on the wire of {}: add the address to ipam.exclude, or take it \
                 from that host",
                self.link.name
            )))
        })
    }

    fn probe_gateways(&self, wire: &Wire, granted: &NetworkResult, sources: &[IpAddr]) -> Result<()> {
        let named = granted.ips.iter().map(|ip| ip.gateway).chain(granted.routes.iter().map(|route| route.gw));
        let is_router = |gateway: &IpAddr| !gateway.is_unspecified() && !sources.contains(gateway);
        let mut gateways: Vec<IpAddr> = named.flatten().filter(is_router).collect();
        gateways.sort();
        gateways.dedup();
        let answers = wire.ask(&gateways, sources, self.readiness.probe_timeout)?;
        gateways.iter().find(|gateway| !answers.contains_key(gateway)).map_or(Ok(()), |gateway| {
            Err(Code::TRY_LATER.error(format_args!(
                "the gateway {gateway} does not answer on {} within {} ms: see that the VLAN and the range are those of \
                 the switch that this PF is cabled to",
                self.link.name,
                self.readiness.probe_timeout.as_millis()
            )))
        })
    }

    /// The GIDs that the pod's programs will use; none if they have no RoCE device, or the link has no address.
    pub fn gid_table(&self) -> Result<Option<GidTable>> {
        let (Some(name), Some(rdma)) = (self.plan.rdma_name(), &self.pod.rdma) else { return Ok(None) };
        let addresses = self.pod.netlink.addresses_of(self.link.index)?;
        let addresses: Vec<IpAddr> =
            addresses.iter().filter(|held| held.is_global).map(|held| held.address.ip()).collect();
        let is_roce = self.pod.rdma_named(name)?.is_some_and(|device| device.protocol.as_deref() == Some("roce"));
        if !is_roce || addresses.is_empty() {
            return Ok(None);
        }
        let sysfs = if rdma.mode()? == RdmaMode::Shared { self.node.sysfs.clone() } else { self.pod.sysfs()? };
        Ok(Some(GidTable { sysfs, device: name.to_owned(), addresses }))
    }
}

/// An RDMA device's table, and the addresses that belong in it.
pub struct GidTable {
    sysfs: Sysfs,
    pub device: String,
    addresses: Vec<IpAddr>,
}

impl GidTable {
    /// The first address that has no RoCE v2 GID.
    pub fn first_missing(&self) -> Result<Option<IpAddr>> {
        for &address in &self.addresses {
            if self.sysfs.roce_v2_gid(&self.device, address).context("cannot read the GID table")?.is_none() {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }
}
