//! A namespace's links that have an RDMA port.

use std::net::IpAddr;

use anyhow::Result;
use netlink::{Link, Netlink, RdmaDevice, RdmaPort};
use topology::{Gid, Sysfs};
use vf::NetnsHandle;

/// A link and the RDMA port behind it.
pub struct Rail {
    pub link: Link,
    pub device: RdmaDevice,
    pub port: RdmaPort,
}

impl Rail {
    /// The rails of a namespace, in the order of their links' names. `sysfs` must show its RDMA devices.
    pub fn all(side: &NetnsHandle, sysfs: &Sysfs) -> Result<Vec<Self>> {
        let (ports, mut rails) = (ports_in(side)?, Vec::new());
        for link in side.netlink.links()? {
            // An InfiniBand port names no link, so there the two are tied only by their function.
            let function = link
                .device
                .as_ref()
                .filter(|_| link.is_infiniband)
                .and_then(|device| device.parse().ok());
            let names = function.map_or(Ok(Vec::new()), |function| sysfs.rdma_names(&function))?;
            let found = ports.iter().find(|(device, port)| {
                port.link == Some(link.index) || names.contains(&device.name)
            });
            // A link on top of another is known to the device only by its GIDs.
            let is_on_top = matches!(link.kind.as_deref(), Some("macvlan" | "ipvlan" | "vlan"));
            let addresses = if is_on_top {
                addresses_of(&side.netlink, &link)?
            } else {
                Vec::new()
            };
            let has_its_gid = |(device, port): &&(RdmaDevice, RdmaPort)| {
                let is_its = |gid: Gid| {
                    gid.port == port.number
                        && gid.link.as_ref() == Some(&link.name)
                        && addresses.contains(&gid.address)
                };
                !addresses.is_empty()
                    && sysfs
                        .gids(&device.name)
                        .is_ok_and(|mut gids| gids.any(is_its))
            };
            let found = found.or_else(|| ports.iter().find(has_its_gid));
            rails.extend(
                found
                    .cloned()
                    .map(|(device, port)| Self { link, device, port }),
            );
        }
        rails.sort_by_key(|rail| natural_order(&rail.link.name));
        Ok(rails)
    }

    /// Whether its GIDs come from IP addresses.
    pub fn is_roce(&self) -> bool {
        self.device.protocol.as_deref() == Some("roce")
    }

    /// The index of an address's RoCE v2 GID.
    pub fn gid_index(&self, sysfs: &Sysfs, address: IpAddr) -> Result<Option<u32>> {
        let mut gids = sysfs.gids(&self.device.name)?;
        Ok(gids
            .find(|gid| gid.port == self.port.number && gid.is_roce_v2 && gid.address == address)
            .map(|gid| gid.index))
    }
}

/// The RDMA ports that a namespace sees. In shared mode those are all of the node's.
pub fn ports_in(side: &NetnsHandle) -> Result<Vec<(RdmaDevice, RdmaPort)>> {
    let Some(rdma) = &side.rdma else {
        return Ok(Vec::new());
    };
    let mut ports = Vec::new();
    for device in rdma.devices()? {
        ports.extend(
            rdma.ports(device.index)?
                .into_iter()
                .map(|port| (device.clone(), port)),
        );
    }
    Ok(ports)
}

/// A link's global addresses, IPv4 first.
pub fn addresses_of(netlink: &Netlink, link: &Link) -> Result<Vec<IpAddr>> {
    let global = netlink
        .addresses_of(link.index)?
        .into_iter()
        .filter(|held| held.is_global);
    let mut addresses: Vec<IpAddr> = global.map(|held| held.address.ip()).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(addresses)
}

/// Puts `net2` before `net10`.
pub fn natural_order(name: &str) -> (String, Option<u64>) {
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    (stem.to_owned(), name[stem.len()..].parse().ok())
}
