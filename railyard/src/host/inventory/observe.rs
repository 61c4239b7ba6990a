//! Reading the inventory from sysfs and netlink.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use addresses::plan::ObservedPf;
use anyhow::Result;
use netlink::{Address, Guid, Link, MAIN_TABLE, Route, RouteKind};
use topology::{Affinity, DeviceId, PciAddress, Vdpa};
use vf::{HostDevices, InfinibandGuids, Outage, is_link_of, is_userspace_driver};

use super::types::{Function, Inventory, Kind, Pf};
use crate::host::health::UnhealthyReason;
use crate::host::placement::Tors;

/// How long a function that has vanished stays in its resource, unhealthy.
const MISSED_FOR: Duration = Duration::from_secs(600);
/// How long after its link a driver may make a function's RDMA device.
const RDMA_TIMEOUT: Duration = Duration::from_secs(30);

/// One look at the node.
struct Observation<'a> {
    node: &'a HostDevices,
    links: Vec<Link>,
    addresses: Vec<Address>,
    /// Read only when they matter, since a node may have a route to every other.
    default_routes: OnceCell<Option<Vec<Route>>>,
    vdpa: BTreeMap<DeviceId, Vdpa>,
    earlier: &'a Inventory,
}

/// The node as it is now, with no ToRs and nothing remembered.
pub fn observe(node: &HostDevices) -> Result<Inventory> {
    refresh(&Inventory::default(), node, &Tors::new())
}

/// The node as it is now. What the host cannot see at the moment is taken from the `earlier` inventory.
pub fn refresh(earlier: &Inventory, node: &HostDevices, tors: &Tors) -> Result<Inventory> {
    let (sysfs, netlink) = (&node.sysfs, &node.host.netlink);
    let vdpa = sysfs.vdpa_devices()?.into_iter().collect();
    let (links, addresses) = (netlink.links()?, netlink.addresses()?);
    let look = Observation {
        node,
        links,
        addresses,
        default_routes: OnceCell::new(),
        vdpa,
        earlier,
    };
    let (mut inventory, mut found) = (Inventory::default(), Vec::new());
    // A VF that is being removed first loses its link to the PF, and then looks like one.
    let was_vf = |address: PciAddress| missed(earlier).any(|old| old.id == address.into());
    for address in sysfs
        .physical_functions()?
        .into_iter()
        .filter(|&address| !was_vf(address))
    {
        let pf = Arc::new(look.pf(address, tors));
        let (vfs, scalable) = (
            sysfs.virtual_functions(address)?,
            sysfs.scalable_functions(address)?,
        );
        // It is probably about to get new ones.
        let had_some = missed(earlier).any(|old| old.pf.address == address);
        if vfs.is_empty() && scalable.is_empty() && !had_some {
            found.push(look.function(address.into(), Kind::WholeNic, &pf, None));
        }
        found.extend(
            vfs.into_iter()
                .map(|vf| look.function(vf.id, Kind::Vf, &pf, vf.index)),
        );
        for function in scalable {
            let number = sysfs
                .attribute(&function.id, "sfnum")
                .and_then(|number| number.parse().ok());
            found.push(look.function(function.id, Kind::Scalable, &pf, number));
        }
        inventory.pfs.insert(address, pf);
    }
    for address in sysfs.accelerators()? {
        found.push(look.function(
            address.into(),
            Kind::Accelerator,
            &Arc::new(look.pf(address, tors)),
            None,
        ));
    }
    let parts = found.iter().filter(|function| function.number.is_some());
    inventory.affinity =
        Affinity::from_sysfs(sysfs, BTreeSet::from_iter(parts.map(|it| it.pf.address)))?;
    for mut function in found {
        function.gpu = function
            .number
            .and_then(|number| inventory.affinity.gpu_of(function.pf.address, number));
        inventory.functions.insert(function.id.clone(), function);
    }
    for old in missed(earlier) {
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

/// The functions that would be missed if they were gone now.
fn missed(earlier: &Inventory) -> impl Iterator<Item = &Function> {
    earlier
        .functions
        .values()
        .filter(|old| old.number.is_some() && old.seen.elapsed() < MISSED_FOR)
}

impl Observation<'_> {
    fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    fn rdma_name(&self, id: &DeviceId) -> Option<String> {
        self.node.sysfs.rdma_names(id).ok()?.into_iter().next()
    }

    fn pf(&self, address: PciAddress, tors: &Tors) -> Pf {
        let (sysfs, id, earlier) = (
            &self.node.sysfs,
            address.into(),
            self.earlier.pfs.get(&address),
        );
        let link = sysfs
            .pf_link_name(&id)
            .ok()
            .and_then(|name| self.link_named(&name));
        let mut last_known = link
            .map(|link| ObservedPf::from_link(link, &self.links, &self.addresses))
            .unwrap_or_default();
        let (addresses, placement) = (last_known.addresses.clone(), tors.get(&address).cloned());
        if addresses.is_empty() {
            last_known
                .addresses
                .extend(placement.iter().flat_map(|placement| &placement.needs));
        }
        if let Some(earlier) = earlier {
            if last_known.names.is_empty() {
                last_known.names.clone_from(&earlier.last_known.names);
            }
            if last_known.addresses.is_empty() {
                last_known
                    .addresses
                    .clone_from(&earlier.last_known.addresses);
            }
        }
        let port =
            |file: &str| sysfs.rdma_attribute(&self.rdma_name(&id)?, &format!("ports/1/{file}"));
        let is_infiniband = link
            .map(|link| link.is_infiniband)
            .or_else(|| Some(port("link_layer")? == "InfiniBand"));
        let is_infiniband = is_infiniband
            .or(earlier.map(|pf| pf.is_infiniband))
            .unwrap_or_default();
        let outage = match link {
            Some(link) => Outage::from_pf(sysfs, address, link, &self.links),
            None if is_infiniband => {
                Outage::from_infiniband_port(sysfs, address, &address.to_string())
            }
            None => None,
        };
        Pf {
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
        }
    }

    fn function(&self, id: DeviceId, kind: Kind, pf: &Arc<Pf>, number: Option<u32>) -> Function {
        let (sysfs, earlier) = (&self.node.sysfs, self.earlier.functions.get(&id));
        let on_pci = if kind == Kind::Scalable {
            pf.address.into()
        } else {
            id.clone()
        };
        let pci_id = |file: &str| sysfs.attribute(&on_pci, file)?.try_into().ok();
        let (driver, rdma) = (sysfs.driver(&id).ok().flatten(), self.rdma_name(&id));
        let of_rdma = |file: &str| sysfs.rdma_attribute(rdma.as_ref()?, file);
        let p_key = pf
            .is_infiniband
            .then(|| of_rdma("ports/1/pkeys/0")?.try_into().ok())
            .flatten();
        let shown_guid: Option<Guid> = of_rdma("node_guid").and_then(|guid| guid.parse().ok());
        // On InfiniBand a network may bring a GUID with each pod, and ADD refuses one that does not.
        let needs_guid = kind == Kind::Vf && InfinibandGuids::Keep.allow_repair(pf.is_infiniband);
        let has_rdma = sysfs.has_rdma(&id);
        let guid = shown_guid.or(earlier.and_then(|old| old.guid).filter(|_| has_rdma));
        let had_rdma =
            earlier.is_some_and(|old| old.has_rdma && (driver.is_none() || driver == old.driver));
        let first_seen = earlier.map_or_else(Instant::now, |old| old.first_seen);
        let is_userspace = is_userspace_driver(driver.as_deref());
        let may_get_rdma = !has_rdma && !is_userspace && sysfs.has_rdma(&pf.address.into());
        let links = sysfs.link_names(&id).unwrap_or_default();
        let unhealthy_reasons = [
            driver.is_none().then_some(UnhealthyReason::NoDriver),
            (may_get_rdma && first_seen.elapsed() < RDMA_TIMEOUT)
                .then_some(UnhealthyReason::RdmaPending),
            (had_rdma && !has_rdma).then_some(UnhealthyReason::LostRdma),
            links
                .iter()
                .any(|name| self.is_used_by_host(name))
                .then_some(UnhealthyReason::UsedByHost),
            (needs_guid && shown_guid.is_some_and(Guid::is_blank))
                .then_some(UnhealthyReason::ZeroGuid),
            // A NIC that is not in use is down, and so has none.
            number.and(pf.outage.clone()).map(UnhealthyReason::PfOutage),
            number
                .and(pf.lost_addresses())
                .map(|lost| UnhealthyReason::NoAddress {
                    pf: pf.name(),
                    lost,
                }),
        ];
        Function {
            kind,
            pf: Arc::clone(pf),
            number,
            vendor: pci_id("vendor"),
            device: pci_id("device"),
            acpi_index: sysfs.attribute(&id, "acpi_index"),
            p_key: p_key.or(earlier.and_then(|old| old.p_key)),
            vdpa: self.vdpa.get(&id).cloned(),
            has_rdma: has_rdma || had_rdma,
            link: links
                .iter()
                .filter_map(|name| self.link_named(name))
                .find(|link| is_link_of(link, &id))
                .cloned(),
            rdma_name: rdma.clone(),
            driver: driver.or_else(|| earlier?.driver.clone()),
            guid,
            gpu: None,
            unhealthy_reasons: unhealthy_reasons.into_iter().flatten().collect(),
            is_hidden: links.is_empty() || (has_rdma && rdma.is_none()),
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
        let is_meant = |own: &Address| {
            own.link == link.index
                && own.is_global
                && (own.is_permanent || self.has_default_route(link))
        };
        // Peers name each other, and some links name themselves.
        let is_on_it =
            |upper: &Link| upper.lower == Some(link.index) && link.lower != Some(upper.index);
        link.controller.is_some()
            || (link.is_up
                && (self.addresses.iter().any(is_meant) || self.links.iter().any(is_on_it)))
    }

    /// Whether the host's traffic may leave by it: by the default route of the lowest metric, in IPv4 if there is one.
    fn has_default_route(&self, link: &Link) -> bool {
        let read = || {
            self.node
                .host
                .netlink
                .routes()
                .ok()
                .map(|all| all.into_iter().filter(is_main_default).collect())
        };
        let Some(defaults) = self.default_routes.get_or_init(read) else {
            return true;
        };
        let rank = |route: &Route| {
            (
                route.destination.is_ipv6(),
                route.priority.unwrap_or_default(),
            )
        };
        let best = defaults.iter().map(rank).min();
        defaults
            .iter()
            .any(|route| Some(rank(route)) == best && route.link == Some(link.index))
    }
}

fn is_main_default(route: &Route) -> bool {
    route.is_default() && route.table == MAIN_TABLE && route.kind == RouteKind::UNICAST
}
