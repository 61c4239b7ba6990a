//! From a link that is up to one that works: carrier, addresses, GIDs, and neighbours that know.

use std::net::IpAddr;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use cni::{Code, Ipam, NetworkResult};
use log::{debug, warn};
use netlink::{Link, RdmaMode, Wire};
use topology::Sysfs;
use vf::{Node, Plan, Side, wait};

use crate::addressing;
use crate::config::Readiness;
use crate::probe::Probe;

/// A pod's link, with the plan that put it or its RDMA device there.
pub struct Watch<'a> {
    pub node: &'a Node,
    pub pod: &'a Side,
    pub plan: &'a Plan,
    pub link: &'a Link,
    pub readiness: &'a Readiness,
}

impl Watch<'_> {
    pub async fn bring_into_service(&self, granted: &mut NetworkResult, ipam: Option<&Ipam>) -> Result<()> {
        if self.plan.original.link.is_some() {
            self.address(granted, ipam).await?;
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

    async fn address(&self, granted: &mut NetworkResult, ipam: Option<&Ipam>) -> Result<()> {
        let link = self.link;
        let wire = self.pod.namespace.run(|| {
            addressing::tune(&link.name, granted, self.readiness.ignores_advertisements)?;
            if granted.ips.is_empty() { Ok(None) } else { Wire::open(link) }
        })?;
        let has_carrier = self.wait_for_carrier().await?;
        let Some(wire) = wire.filter(|_| has_carrier) else {
            return addressing::apply(&self.pod.netlink, link, granted);
        };
        let probe = Probe { wire: &wire, pod: &self.pod.netlink, link, readiness: self.readiness };
        probe.replace_what_is_in_use(granted, ipam).await?;
        let addresses: Vec<IpAddr> = granted.ips.iter().map(|ip| ip.address.ip()).collect();
        addressing::apply(&self.pod.netlink, link, granted)?;
        addresses.iter().try_for_each(|address| wire.announce(*address))?;
        if self.readiness.probes_gateway {
            probe.gateways(granted, &addresses)?;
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
