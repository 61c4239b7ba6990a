//! Reading the inventory from sysfs and netlink.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use addresses::plan::ObservedPf;
use anyhow::Result;
use netlink::{Address, Guid, Link, Route};
use topology::{Affinity, DeviceId, PciAddress, Vdpa};
use vf::{HostDevices, Outage, carries_default_route, is_link_of, is_userspace_driver};

use super::types::{Function, Inventory, Kind, Pf};
use crate::host::health::UnhealthyReason;
use crate::host::placement::{BySwitch, Placements};

/// How long a function that has vanished stays in its resource, unhealthy.
const REMEMBER_FOR: Duration = Duration::from_secs(600);
/// How long after its link a driver may make a function's RDMA device.
const RDMA_TIMEOUT: Duration = Duration::from_secs(30);

/// The node as it is now, with no ToRs and nothing remembered.
pub fn observe(node: &HostDevices) -> Result<Inventory> {
    refresh(&Inventory::default(), node, &Placements::new())
}

/// The node as it is now. What the host cannot see at the moment is taken from the `earlier` inventory.
pub fn refresh(earlier: &Inventory, node: &HostDevices, tors: &Placements) -> Result<Inventory> {
    let sysfs = &node.sysfs;
    let observation = Observation {
        node,
        vdpa: sysfs.vdpa_devices()?.into_iter().collect(),
        links: node.host.netlink.links()?,
        addresses: node.host.netlink.addresses()?,
        routes: OnceCell::new(),
        earlier,
    };
    let mut inventory = Inventory::default();
    let mut found = Vec::new();
    let pci_devices = sysfs.pci_devices()?;
    for address in pci_devices.physical_functions {
        // A VF that is being removed first loses its link to the PF, and then looks like a PF.
        if recent_functions(earlier).any(|old| old.id == address.into()) {
            continue;
        }
        let pf = observation.pf(address, tors);
        let vfs = sysfs.virtual_functions(address)?;
        let scalable = sysfs.scalable_functions(address)?;
        // A PF that has just lost its functions is probably about to get new functions.
        let had_functions = recent_functions(earlier).any(|old| old.pf.address == address);
        if vfs.is_empty() && scalable.is_empty() && !had_functions {
            let id = address.into();
            let kind = match earlier.functions.get(&id) {
                Some(old) if old.kind == Kind::GuestVf => Kind::GuestVf,
                _ if sysfs.is_guest_vf(&id) => Kind::GuestVf,
                _ => Kind::WholeNic,
            };
            found.push(observation.function(id, kind, &pf, None));
        }
        for vf in vfs {
            found.push(observation.function(vf.id, Kind::Vf, &pf, vf.index));
        }
        for function in scalable {
            let number = sysfs
                .attribute(&function.id, "sfnum")
                .and_then(|number| number.parse().ok());
            found.push(observation.function(function.id, Kind::Scalable, &pf, number));
        }
        inventory.pfs.insert(address, pf);
    }
    for address in pci_devices.accelerators {
        let pf = observation.pf(address, tors);
        found.push(observation.function(address.into(), Kind::Accelerator, &pf, None));
    }
    let parents: BTreeSet<_> = found
        .iter()
        .filter(|function| function.number.is_some())
        .map(|function| function.pf.address)
        .collect();
    let affinity = Affinity::from_sysfs(sysfs, &pci_devices.gpus, parents)?;
    for mut function in found {
        if let Some(number) = function.number {
            function.gpu = affinity.gpu_of(function.pf.address, number);
        }
        inventory.functions.insert(function.id.clone(), function);
    }
    for old in recent_functions(earlier) {
        inventory
            .functions
            .entry(old.id.clone())
            .or_insert_with(|| Function {
                unhealthy_reasons: vec![UnhealthyReason::Gone],
                ..old.clone()
            });
    }
    Ok(inventory)
}

/// The VFs and scalable functions that were seen lately, and so stay listed if they vanish.
fn recent_functions(earlier: &Inventory) -> impl Iterator<Item = &Function> {
    earlier
        .functions
        .values()
        .filter(|old| old.number.is_some() && old.seen.elapsed() < REMEMBER_FOR)
}

/// What is read once for a whole inventory.
struct Observation<'a> {
    node: &'a HostDevices,
    links: Vec<Link>,
    addresses: Vec<Address>,
    /// Read only on demand, since a node may have a route to every other.
    routes: OnceCell<Option<Vec<Route>>>,
    vdpa: BTreeMap<DeviceId, Vdpa>,
    earlier: &'a Inventory,
}

impl Observation<'_> {
    fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    fn rdma_name(&self, id: &DeviceId) -> Option<String> {
        self.node.sysfs.rdma_names(id).ok()?.into_iter().next()
    }

    fn pf(&self, address: PciAddress, tors: &Placements) -> Arc<Pf> {
        let sysfs = &self.node.sysfs;
        let id = address.into();
        let earlier = self.earlier.pfs.get(&address);
        let link = sysfs
            .pf_link_name(&id)
            .ok()
            .and_then(|name| self.link_named(&name));
        let mut last_known = link
            .map(|link| ObservedPf::from_link(link, &self.links, &self.addresses))
            .unwrap_or_default();
        let addresses = last_known.addresses.clone();
        let placement = tors.get(&address).cloned();
        if addresses.is_empty()
            && let Some(placement) = &placement
        {
            last_known
                .addresses
                .clone_from(&placement.required_addresses);
        }
        if let Some(earlier) = earlier {
            let ObservedPf {
                names, addresses, ..
            } = &earlier.last_known;
            if last_known.names.is_empty() {
                last_known.names.clone_from(names);
            }
            if last_known.addresses.is_empty() {
                last_known.addresses.clone_from(addresses);
            }
        }
        let link_layer = || sysfs.rdma_attribute(&self.rdma_name(&id)?, "ports/1/link_layer");
        let is_infiniband = if let Some(link) = link {
            link.is_infiniband
        } else if let Some(layer) = link_layer() {
            layer == "InfiniBand"
        } else {
            earlier.is_some_and(|pf| pf.is_infiniband)
        };
        let outage = match link {
            Some(link) => Outage::from_pf(sysfs, address, link, &self.links),
            None if sysfs.has_link(&id)
                && sysfs.link_names(&id).is_ok_and(|names| names.is_empty()) =>
            {
                Some(Outage {
                    cause: format!("the PF {address} is in a pod"),
                    remedy: "wait for that pod to end".into(),
                })
            }
            None if is_infiniband => {
                Outage::from_infiniband_port(sysfs, address, &address.to_string())
            }
            None => None,
        };
        Arc::new(Pf {
            address,
            link: link.cloned(),
            has_rdma: self.rdma_name(&id).is_some(),
            max_vfs: sysfs.max_vfs(address),
            last_known,
            addresses,
            is_infiniband,
            outage,
            numa_node: sysfs.numa_node(address),
            placement,
        })
    }

    fn function(&self, id: DeviceId, kind: Kind, pf: &Arc<Pf>, number: Option<u32>) -> Function {
        let sysfs = &self.node.sysfs;
        let earlier = self.earlier.functions.get(&id);
        let on_pci = if kind == Kind::Scalable {
            pf.address.into()
        } else {
            id.clone()
        };
        let pci_id = |file: &str| sysfs.attribute(&on_pci, file)?.try_into().ok();
        // These never change, and an idle agent spends most of its time opening files.
        let (vendor, device, acpi_index) = match earlier {
            Some(old) if old.vendor.and(old.device).is_some() && old.pf.address == pf.address => {
                (old.vendor, old.device, old.acpi_index.clone())
            }
            _ => (
                pci_id("vendor"),
                pci_id("device"),
                sysfs.attribute(&id, "acpi_index"),
            ),
        };
        let driver = sysfs.driver(&id).ok().flatten();
        let first_seen = earlier.map_or_else(Instant::now, |old| old.first_seen);

        let rdma_name = self.rdma_name(&id);
        let rdma_attribute = |file| sysfs.rdma_attribute(rdma_name.as_ref()?, file);
        let p_key = if pf.is_infiniband {
            rdma_attribute("ports/1/pkeys/0").and_then(|key| key.try_into().ok())
        } else {
            None
        };
        let mut guid = rdma_attribute("node_guid").and_then(|guid| guid.parse().ok());
        let has_rdma = sysfs.has_rdma(&id);
        let had_rdma =
            earlier.is_some_and(|old| old.has_rdma && (driver.is_none() || driver == old.driver));
        let may_get_rdma = !has_rdma
            && !is_userspace_driver(driver.as_deref())
            && sysfs.has_rdma(&pf.address.into());
        let links = sysfs.link_names(&id).unwrap_or_default();

        let mut reasons = Vec::new();
        if driver.is_none() {
            reasons.push(UnhealthyReason::NoDriver);
        }
        if may_get_rdma && first_seen.elapsed() < RDMA_TIMEOUT {
            reasons.push(UnhealthyReason::RdmaPending);
        }
        if had_rdma && !has_rdma {
            reasons.push(UnhealthyReason::LostRdma);
        }
        if links.iter().any(|name| self.is_used_by_host(name)) {
            reasons.push(UnhealthyReason::UsedByHost);
        }
        // On InfiniBand a network may bring a GUID with each pod, and ADD refuses a pod without one.
        let needs_guid = kind == Kind::Vf && !pf.is_infiniband;
        if needs_guid && guid.is_some_and(Guid::is_blank) {
            reasons.push(UnhealthyReason::ZeroGuid);
        }
        // A whole NIC that is not in use is down and has no address, so these reasons do not apply.
        if number.is_some() {
            reasons.extend(pf.unhealthy_reasons());
        }
        let awaits_switch = pf
            .placement
            .as_ref()
            .is_some_and(|own| own.by_switch == BySwitch::Awaited);
        if awaits_switch && pf.link.is_some() {
            reasons.push(UnhealthyReason::NoSwitch(pf.name()));
        }

        // The host cannot read the GUID of an RDMA device that is in a pod.
        if has_rdma {
            guid = guid.or_else(|| earlier?.guid);
        }
        Function {
            kind,
            pf: Arc::clone(pf),
            number,
            vendor,
            device,
            acpi_index,
            p_key: p_key.or_else(|| earlier?.p_key),
            vdpa: self.vdpa.get(&id).cloned(),
            has_rdma: has_rdma || had_rdma,
            link: links
                .iter()
                .filter_map(|name| self.link_named(name))
                .find(|link| is_link_of(link, &id))
                .cloned(),
            driver: driver.or_else(|| earlier?.driver.clone()),
            guid,
            gpu: None,
            unhealthy_reasons: reasons,
            is_hidden: links.is_empty() || (has_rdma && rdma_name.is_none()),
            rdma_name,
            first_seen,
            seen: Instant::now(),
            id,
        }
    }

    /// An address that the host took by itself says nothing: DHCP or a router may give one to every link that is up.
    fn is_used_by_host(&self, name: &str) -> bool {
        let Some(link) = self.link_named(name) else {
            return false;
        };
        let is_deliberate = |own: &Address| {
            own.link == link.index
                && own.is_global
                && (own.is_permanent || self.has_default_route(link))
        };
        // A veth peer, or a link that is its own `lower`, is not an upper link.
        let is_upper =
            |upper: &Link| upper.lower == Some(link.index) && link.lower != Some(upper.index);
        link.controller.is_some()
            || (link.is_up
                && (self.addresses.iter().any(is_deliberate) || self.links.iter().any(is_upper)))
    }

    fn has_default_route(&self, link: &Link) -> bool {
        let routes = self
            .routes
            .get_or_init(|| self.node.host.netlink.routes().ok());
        routes
            .as_ref()
            .is_none_or(|routes| carries_default_route(routes, link))
    }
}
