//! A namespace's links that have an RDMA port.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use netlink::{Link, Netlink, RdmaDevice, RdmaPort};
use topology::{DeviceId, Sysfs};
use vf::NetnsHandle;

/// A link and the RDMA port behind it.
pub struct RdmaLink {
    pub link: Link,
    pub device: RdmaDevice,
    pub port: RdmaPort,
}

impl RdmaLink {
    /// The rails of a namespace, in the order of their links' names. `sysfs` must show the namespace's RDMA devices.
    pub fn all(netns: &NetnsHandle, sysfs: &Sysfs) -> Result<Vec<Self>> {
        let ports = ports_in(netns)?;
        let mut rails = Vec::new();
        for link in netns.netlink.links()? {
            if let Some((device, port)) =
                port_behind(&link, &ports, &netns.netlink, sysfs)?.cloned()
            {
                rails.push(Self { link, device, port });
            }
        }
        rails.sort_by_key(|rail| natural_order(&rail.link.name));
        Ok(rails)
    }

    /// Whether the rail's GIDs come from IP addresses.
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

/// An RDMA device, and one of its ports.
type DevicePort = (RdmaDevice, RdmaPort);

fn port_behind<'a>(
    link: &Link,
    ports: &'a [DevicePort],
    netlink: &Netlink,
    sysfs: &Sysfs,
) -> Result<Option<&'a DevicePort>> {
    // An InfiniBand port names no link, so the two are tied only by their function.
    let rdma_names = match function_of(link) {
        Some(function) if link.is_infiniband => sysfs.rdma_names(&function)?,
        _ => Vec::new(),
    };
    let direct = ports
        .iter()
        .find(|(device, port)| port.link == Some(link.index) || rdma_names.contains(&device.name));
    if !matches!(link.kind.as_deref(), Some("macvlan" | "ipvlan" | "vlan")) {
        return Ok(direct);
    }
    // A link on top of another is known to the device only by its GIDs.
    let addresses = addresses_of(netlink, link)?;
    if direct.is_some() || addresses.is_empty() {
        return Ok(direct);
    }
    Ok(ports.iter().find(|(device, port)| {
        sysfs.gids(&device.name).into_iter().flatten().any(|gid| {
            gid.port == port.number
                && gid.link.as_ref() == Some(&link.name)
                && addresses.contains(&gid.address)
        })
    }))
}

/// The device that a link belongs to.
pub fn function_of(link: &Link) -> Option<DeviceId> {
    link.device.as_ref()?.parse().ok()
}

/// The path of an RDMA device's `uverbsN`. The file need not exist in this mount namespace.
pub fn uverbs_file(netns: &NetnsHandle, device: &RdmaDevice) -> Result<Option<PathBuf>> {
    let Some(rdma) = &netns.rdma else {
        return Ok(None);
    };
    let name = rdma.uverbs_name(device.index)?;
    Ok(name.map(|name| Path::new("/dev/infiniband").join(name)))
}

/// The RDMA ports that a namespace sees. In shared mode a namespace sees all of the node's.
pub fn ports_in(netns: &NetnsHandle) -> Result<Vec<DevicePort>> {
    let mut ports = Vec::new();
    if let Some(rdma) = &netns.rdma {
        for device in rdma.devices()? {
            for port in rdma.ports(device.index)? {
                ports.push((device.clone(), port));
            }
        }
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
