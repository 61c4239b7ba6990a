//! From a link that is up to one that works: carrier, addresses, GIDs, and neighbours that know.

use std::net::IpAddr;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use cni::Ipam;
use log::{debug, warn};
use model::wait;
use model::{ErrorKind, NetworkResult};
use netlink::{Link, NeighbourSocket, RdmaMode};
use topology::Sysfs;
use vf::{HostDevices, NetnsHandle, Observed, Outage, Plan, Request};

use crate::addressing;
use crate::config::Readiness;
use crate::probe::Probe;

impl Readiness {
    /// Before anything is changed: a representor that is down gives its function no carrier, however long ADD waits.
    pub fn behind_representor(self, request: &Request, observed: &Observed) -> Result<Self> {
        let representor = observed
            .uplink
            .as_ref()
            .and_then(|uplink| uplink.representor.clone());
        let Some(mut representor) =
            representor.filter(|_| observed.link.is_some() && self.expects_carrier)
        else {
            return Ok(self);
        };
        representor.is_up |= request.link_state().is_some();
        let Some(outage) = Outage::from_representor(&representor) else {
            return Ok(self);
        };
        if representor.is_up {
            warn!("{} may carry no traffic, since {outage}", observed.device);
            return Ok(self);
        }
        self.give_up(&format!(
            "{} can have no carrier, since {outage}",
            observed.device
        ))?;
        Ok(Self {
            expects_carrier: false,
            ..self
        })
    }

    /// Fails with "try later", or under upstream's names only warns.
    pub fn give_up(&self, message: &str) -> Result<()> {
        if self.is_required {
            return Err(ErrorKind::TryLater.error(message));
        }
        warn!("{message}");
        Ok(())
    }
}

/// A pod's link, with the plan that put it or its RDMA device there.
pub struct Watch<'a> {
    pub node: &'a HostDevices,
    pub pod: &'a NetnsHandle,
    pub plan: &'a Plan,
    pub link: &'a Link,
    pub readiness: &'a Readiness,
}

impl Watch<'_> {
    pub async fn bring_into_service(
        &self,
        granted: &mut NetworkResult,
        ipam: Option<&Ipam>,
    ) -> Result<()> {
        if self.plan.original.link.is_some() {
            self.address(granted, ipam).await?;
        }
        let started = Instant::now();
        let Some(table) = self.gid_table()? else {
            return Ok(());
        };
        let mut missing = None;
        wait::until(self.readiness.timeout, || {
            missing = table.first_missing()?;
            Ok((missing.is_none() || table.is_gone()).then_some(()))
        })
        .await?;
        debug!("waited {} us for GIDs", started.elapsed().as_micros());
        let Some(address) = missing.filter(|_| !table.is_gone()) else {
            return Ok(());
        };
        self.readiness.give_up(&format!(
            "{} has no RoCE v2 GID for {address} after {} ms: see that RoCE is enabled on the NIC, and that its GID \
             table is not full",
            table.device,
            self.readiness.timeout.as_millis()
        ))
    }

    async fn address(&self, granted: &mut NetworkResult, ipam: Option<&Ipam>) -> Result<()> {
        let link = self.link;
        let wire = self.pod.namespace.run(|| {
            addressing::tune(&link.name, granted, self.readiness.ignores_advertisements)?;
            if granted.ips.is_empty() {
                Ok(None)
            } else {
                NeighbourSocket::open(link)
            }
        })?;
        let with_carrier = self.wait_for_carrier().await?;
        let Some(wire) = wire
            .zip(with_carrier)
            .map(|(wire, link)| wire.refreshed(&link))
        else {
            return addressing::apply(&self.pod.netlink, link, granted);
        };
        let probe = Probe {
            wire: &wire,
            pod: &self.pod.netlink,
            link,
            readiness: self.readiness,
        };
        probe.replace_what_is_in_use(granted, ipam).await?;
        let addresses: Vec<IpAddr> = granted.ips.iter().map(|ip| ip.address.ip()).collect();
        addressing::apply(&self.pod.netlink, link, granted)?;
        addresses
            .iter()
            .try_for_each(|address| wire.announce(*address))?;
        if self.readiness.probes_gateway {
            probe.gateways(granted, &addresses)?;
        }
        // Closing it takes the kernel some milliseconds, which the wait for the GIDs can use.
        thread::spawn(|| drop(wire));
        Ok(())
    }

    /// Returns the link as it is once it has carrier.
    async fn wait_for_carrier(&self) -> Result<Option<Link>> {
        if !self.readiness.expects_carrier {
            return Ok(None);
        }
        let started = Instant::now();
        let look = || {
            Ok(self
                .pod
                .netlink
                .link_at(self.link.index)?
                .filter(|link| link.has_carrier))
        };
        let link = wait::until(self.readiness.timeout, look).await?;
        debug!("waited {} us for carrier", started.elapsed().as_micros());
        if link.is_none() {
            let (Plan { device, index, .. }, waited) =
                (self.plan, self.readiness.timeout.as_millis());
            let outage = self.node.why_no_carrier(device, *index)?;
            self.readiness.give_up(&format!(
                "{} ({device}) has no carrier after {waited} ms, and {outage}",
                self.link.name
            ))?;
        }
        Ok(link)
    }

    /// The GIDs that the pod's programs will use; none if they have no RoCE device, or the link has no address.
    pub fn gid_table(&self) -> Result<Option<GidTable>> {
        let (Some(name), Some(rdma)) = (self.plan.rdma_name(), &self.pod.rdma) else {
            return Ok(None);
        };
        let addresses = self.pod.netlink.addresses_of(self.link.index)?;
        let addresses: Vec<IpAddr> = addresses
            .iter()
            .filter(|held| held.is_global)
            .map(|held| held.address.ip())
            .collect();
        let is_roce = self
            .pod
            .rdma_named(name)?
            .is_some_and(|device| device.protocol.as_deref() == Some("roce"));
        if !is_roce || addresses.is_empty() {
            return Ok(None);
        }
        let sysfs = if rdma.mode()? == RdmaMode::Shared {
            self.node.sysfs.clone()
        } else {
            self.pod.sysfs()?
        };
        Ok(Some(GidTable {
            sysfs,
            device: name.to_owned(),
            addresses,
        }))
    }
}

/// An RDMA device's table, and the addresses that belong in it.
pub struct GidTable {
    sysfs: Sysfs,
    pub device: String,
    addresses: Vec<IpAddr>,
}

impl GidTable {
    fn is_gone(&self) -> bool {
        !self.sysfs.rdma_directory(&self.device).exists()
    }

    /// The first address that has no RoCE v2 GID.
    pub fn first_missing(&self) -> Result<Option<IpAddr>> {
        for &address in &self.addresses {
            if self
                .sysfs
                .roce_v2_gid(&self.device, address)
                .context("cannot read the GID table")?
                .is_none()
            {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }
}
