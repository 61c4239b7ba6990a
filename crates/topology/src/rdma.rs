//! RDMA devices: their functions, their GID tables and their device files.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Result;

use crate::sysfs::{entries, read_trimmed, target_name};
use crate::{DeviceId, Sysfs};

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    /// The port's number.
    pub port: u32,
    /// The entry's index, as `NCCL_IB_GID_INDEX` takes it.
    pub index: u32,
    /// The GID as the IP address that it stands for.
    pub address: IpAddr,
    /// False for RoCE v1 and InfiniBand.
    pub is_roce_v2: bool,
    /// The name of the GID's link, in that link's own namespace.
    pub link: Option<String>,
}

impl Sysfs {
    /// An RDMA device's directory.
    pub fn rdma_directory(&self, name: &str) -> PathBuf {
        self.root.join("class/infiniband").join(name)
    }

    /// The names of a function's RDMA devices that this view shows, sorted.
    pub fn rdma_names(&self, id: &DeviceId) -> Result<Vec<String>> {
        entries(&self.directory_of(id).join("infiniband"))
    }

    /// Whether a function has an RDMA device in any namespace. A device that has moved leaves an empty directory.
    pub fn has_rdma(&self, id: &DeviceId) -> bool {
        self.directory_of(id).join("infiniband").exists()
    }

    /// The text of a file in an RDMA device's directory, if it is there.
    pub fn rdma_attribute(&self, name: &str, file: &str) -> Option<String> {
        read_trimmed(&self.rdma_directory(name).join(file))
    }

    /// Whether the first port of a function's RDMA device can carry traffic, if this view shows the device.
    pub fn is_port_active(&self, id: &DeviceId) -> Option<bool> {
        let state = self.rdma_attribute(self.rdma_names(id).ok()?.first()?, "ports/1/state")?;
        Some(state.ends_with("ACTIVE"))
    }

    /// The function that an RDMA device belongs to. Soft-RoCE has none.
    pub fn function_of_rdma(&self, name: &str) -> Option<DeviceId> {
        target_name(&self.rdma_directory(name).join("device"))
            .ok()??
            .parse()
            .ok()
    }

    /// Whether an RDMA device is Soft-RoCE, the only kind that names a parent link.
    pub fn is_soft_roce(&self, name: &str) -> bool {
        self.rdma_directory(name).join("parent").exists()
    }

    /// The RDMA device that runs on a link but is not under its function, as Soft-RoCE and a bond's are.
    ///
    /// The device is recognised by its first GID, which comes from the link's MAC, so the link may be in any namespace.
    pub fn rdma_name_on_link(
        &self,
        link: &str,
        [a, b, c, d, e, f]: [u8; 6],
    ) -> Result<Option<String>> {
        let interface_id = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
        let from_mac = Ipv6Addr::from_bits((0xfe80 << 112) | u128::from(interface_id));
        let is_on_link = |name: &String| {
            let first = read_gid_entry(&self.rdma_directory(name), 1, 0).unwrap_or_default();
            first.is_some_and(|gid| gid.address == from_mac && gid.link.as_deref() == Some(link))
        };
        Ok(entries(&self.root.join("class/infiniband"))?
            .into_iter()
            .find(is_on_link))
    }

    /// The GIDs of an RDMA device, by port and index. The iterator reads lazily, since a table has up to 1,024.
    pub fn gids(&self, name: &str) -> Result<impl Iterator<Item = Gid> + '_> {
        let directory = self.rdma_directory(name);
        let ports = entries(&directory.join("ports"))?
            .into_iter()
            .filter_map(|port| port.parse().ok());
        Ok(ports.flat_map(move |port| {
            let directory = directory.clone();
            (0..)
                .map_while(move |index| read_gid_entry(&directory, port, index).ok())
                .flatten()
        }))
    }

    /// The RoCE v2 GID of an address.
    pub fn roce_v2_gid(&self, name: &str, address: IpAddr) -> Result<Option<Gid>> {
        Ok(self
            .gids(name)?
            .find(|gid| gid.is_roce_v2 && gid.address == address))
    }

    /// The N of every `uverbsN` in use. Every view shows those of all namespaces.
    pub fn uverbs_numbers(&self) -> Result<BTreeSet<u32>> {
        let nodes = entries(&self.root.join("class/infiniband_verbs"))?;
        Ok(nodes
            .iter()
            .filter_map(|node| node.strip_prefix("uverbs")?.parse().ok())
            .collect())
    }

    /// The lowest free `uverbsN` below `node`, which a move or a rebind would give the device that has `node` now.
    pub fn uverbs_gap_below(&self, node: &str) -> Result<Option<String>> {
        let taken = self.uverbs_numbers()?;
        let number = node.trim_start_matches("uverbs").parse()?;
        Ok((0..number)
            .find(|lower| !taken.contains(lower))
            .map(|lower| format!("uverbs{lower}")))
    }

    /// The lowest free `uverbsN` and the highest one in use, if that is above it.
    pub fn uverbs_gap(&self) -> Result<Option<(String, String)>> {
        let Some(number) = self.uverbs_numbers()?.pop_last() else {
            return Ok(None);
        };
        let highest = format!("uverbs{number}");
        Ok(self.uverbs_gap_below(&highest)?.map(|gap| (gap, highest)))
    }
}

/// Fails past the table's end, and returns none for an empty entry.
fn read_gid_entry(device: &Path, port: u32, index: u32) -> io::Result<Option<Gid>> {
    let read = |file: &str| fs::read_to_string(device.join(format!("ports/{port}/{file}/{index}")));
    let gid = read("gids")?
        .trim()
        .parse::<Ipv6Addr>()
        .ok()
        .filter(|gid| !gid.is_unspecified());
    Ok(gid.map(|gid| Gid {
        port,
        index,
        address: gid.to_canonical(),
        is_roce_v2: read("gid_attrs/types").is_ok_and(|kind| kind.trim() == "RoCE v2"),
        link: read("gid_attrs/ndevs")
            .ok()
            .map(|link| link.trim().to_owned()),
    }))
}
