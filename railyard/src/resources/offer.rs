//! From a config and what was seen of the node to its resources. Nothing here does I/O.

use std::collections::BTreeMap;

use netlink::RdmaMode;
use topology::{DeviceId, PciAddress, Vdpa};

use super::config::{Config, DeviceType, Listed, Name, NameBy, ResourceName, Selector, Shared};
use crate::host::device_holders::{DeviceHolder, Holders};
use crate::host::hca::{Hca, Hcas};
use crate::host::health::UnhealthyReason;
use crate::host::inventory::{Function, Inventory, Kind, Pf};

pub type Resources = BTreeMap<ResourceName, Resource>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resource {
    pub devices: Vec<Device>,
    /// For a shared resource: the RDMA devices that every one of its users gets.
    pub hcas: Vec<String>,
    pub cdi: bool,
}

/// What the kubelet counts: a function, or one user's share of some HCAs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub id: String,
    pub unhealthy_reason: Option<UnhealthyReason>,
    pub numa_node: Option<u32>,
    pub function: Option<Box<Offer>>,
}

/// A function, and what comes with it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub id: DeviceId,
    pub pf: PciAddress,
    pub with_rdma: bool,
    pub with_vhost_net: bool,
    pub vdpa: Option<Vdpa>,
    /// The config's `additionalInfo`.
    pub extra: BTreeMap<String, String>,
}

/// The resources that have a device here. A function is in the first one that takes it.
pub fn resources(
    config: &Config,
    inventory: &Inventory,
    hcas: &Hcas,
    holders: &Holders,
) -> Resources {
    let mut resources = Resources::new();
    for function in inventory.functions.values() {
        let found = listed(config, function).or_else(|| named(config, function));
        let Some((name, mut device)) = found.or_else(|| still_held(config, function, holders))
        else {
            continue;
        };
        // After a change of config, or beside another device plugin, the kubelet would give it out a second time.
        if let Some(DeviceHolder { resource, pod }) = holders
            .get(&device.id)
            .filter(|holder| holder.resource != name.as_str())
        {
            device.unhealthy_reason = Some(UnhealthyReason::HeldAs {
                resource: resource.clone(),
                pod: pod.clone(),
            });
        }
        resources.entry(name).or_default().devices.push(device);
    }
    let is_one_pods = |id: &DeviceId| {
        resources
            .values()
            .any(|resource| resource.offers().any(|offer| offer.id == *id))
    };
    let free: Vec<&Hca> = hcas
        .all
        .iter()
        .filter(|hca| !hca.function.as_ref().is_some_and(is_one_pods))
        .collect();
    for shared in &config.shared {
        resources.extend(
            share(shared, &free, hcas.mode).map(|resource| (shared.name.clone(), resource)),
        );
    }
    resources
        .values_mut()
        .for_each(|resource| resource.cdi = config.cdi);
    resources
}

/// The PFs that have VFs, and none of them in a resource.
pub fn left_out<'a>(inventory: &'a Inventory, resources: &Resources) -> Vec<&'a Pf> {
    let has_vfs = |pf: &Pf| {
        inventory
            .functions
            .values()
            .any(|it| it.kind == Kind::Vf && it.pf.address == pf.address)
    };
    let is_offered = |pf: &Pf| {
        resources
            .values()
            .flat_map(Resource::offers)
            .any(|offer| offer.pf == pf.address)
    };
    inventory
        .pfs
        .values()
        .map(AsRef::as_ref)
        .filter(|pf| has_vfs(pf) && !is_offered(pf))
        .collect()
}

fn listed(config: &Config, function: &Function) -> Option<(ResourceName, Device)> {
    let device_type = match function.kind {
        Kind::Vf | Kind::WholeNic => DeviceType::NetDevice,
        Kind::Scalable => DeviceType::AuxNetDevice,
        Kind::Accelerator => DeviceType::Accelerator,
    };
    config
        .listed
        .iter()
        .filter(|(_, listed)| listed.device_type == device_type)
        .find_map(|(name, listed)| {
            let selector = listed
                .selectors
                .iter()
                .find(|selector| selector.matches(function))?;
            Some((name.clone(), as_listed(function, listed, selector)))
        })
}

/// After a restart, a selector cannot see the names or partitions of what is inside a pod.
fn still_held(
    config: &Config,
    function: &Function,
    holders: &Holders,
) -> Option<(ResourceName, Device)> {
    let DeviceHolder { resource, .. } = holders
        .get(&function.id.to_string())
        .filter(|_| function.is_hidden)?;
    let (name, listed) = config
        .listed
        .iter()
        .find(|(name, _)| name.as_str() == resource)?;
    let selector = listed
        .selectors
        .iter()
        .max_by_key(|selector| selector.is_rdma == function.has_rdma)?;
    Some((name.clone(), as_listed(function, listed, selector)))
}

fn as_listed(function: &Function, listed: &Listed, selector: &Selector) -> Device {
    let id = function.id.to_string();
    let extra = ["*", &id]
        .into_iter()
        .filter_map(|key| listed.additional_info.get(key).cloned())
        .flatten();
    let offer = Offer {
        with_rdma: selector.is_rdma,
        with_vhost_net: selector.need_vhost_net,
        vdpa: selector.vdpa_type.and(function.vdpa.clone()),
        extra: extra.collect(),
        ..Offer::of(function)
    };
    let device = Device::of(function, offer, selector.is_rdma);
    Device {
        numa_node: device.numa_node.filter(|_| !listed.exclude_topology),
        ..device
    }
}

fn named(config: &Config, function: &Function) -> Option<(ResourceName, Device)> {
    let (prefix, by) = config
        .name_by
        .as_ref()
        .filter(|_| function.kind == Kind::Vf)?;
    let name = match by {
        NameBy::Pf => Name::like(function.pf.last_known.names.first()?)?,
        NameBy::Tor => Name::like(function.pf.tor()?)?,
        NameBy::Gpu => Name(format!("gpu{}", function.gpu?)),
    };
    let name = ResourceName::new(prefix, &name);
    config
        .shared
        .iter()
        .all(|shared| shared.name != name)
        .then(|| (name, Device::of(function, Offer::of(function), true)))
}

fn share(shared: &Shared, hcas: &[&Hca], mode: Option<RdmaMode>) -> Option<Resource> {
    let hcas: Vec<&Hca> = hcas
        .iter()
        .copied()
        .filter(|hca| shared.selector.matches(hca))
        .collect();
    let unhealthy_reason = match mode {
        Some(RdmaMode::Exclusive) => Some(UnhealthyReason::ExclusiveMode),
        _ => (!hcas.iter().any(|hca| hca.is_active)).then_some(UnhealthyReason::NoActivePort),
    };
    let user = |number: u32| Device {
        id: number.to_string(),
        unhealthy_reason: unhealthy_reason.clone(),
        numa_node: None,
        function: None,
    };
    let names = hcas.iter().map(|hca| hca.name.clone()).collect();
    (!hcas.is_empty()).then(|| Resource {
        devices: (0..shared.users).map(user).collect(),
        hcas: names,
        cdi: false,
    })
}

impl Resource {
    pub fn offers(&self) -> impl Iterator<Item = &Offer> {
        self.devices
            .iter()
            .filter_map(|device| device.function.as_deref())
    }

    pub fn device(&self, id: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.id == id)
    }

    pub fn healthy(&self) -> usize {
        self.devices
            .iter()
            .filter(|device| device.unhealthy_reason.is_none())
            .count()
    }

    /// Each reason why devices are unhealthy, after their IDs.
    pub fn problems(&self) -> Vec<String> {
        let mut by_reason: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for device in &self.devices {
            if let Some(unhealthy_reason) = &device.unhealthy_reason {
                by_reason
                    .entry(unhealthy_reason.to_string())
                    .or_default()
                    .push(&device.id);
            }
        }
        let subject = |ids: Vec<&str>| {
            if self.hcas.is_empty() {
                ids.join(", ")
            } else {
                self.hcas.join(", ")
            }
        };
        by_reason
            .into_iter()
            .map(|(unhealthy_reason, ids)| format!("{}: {unhealthy_reason}", subject(ids)))
            .collect()
    }
}

impl Device {
    fn of(function: &Function, offer: Offer, wants_rdma: bool) -> Self {
        // A pod that gets no RDMA files has no use for a GUID, and the agent should rebind nothing for it.
        let matters = |unhealthy_reason: &&UnhealthyReason| {
            wants_rdma
                || ![
                    UnhealthyReason::ZeroGuid,
                    UnhealthyReason::RdmaPending,
                    UnhealthyReason::LostRdma,
                ]
                .contains(unhealthy_reason)
        };
        let unhealthy_reason = function.unhealthy_reasons.iter().find(matters).cloned();
        Self {
            id: function.id.to_string(),
            unhealthy_reason,
            numa_node: function.pf.numa_node,
            function: Some(Box::new(offer)),
        }
    }
}

impl Offer {
    fn of(function: &Function) -> Self {
        let (id, pf) = (function.id.clone(), function.pf.address);
        Self {
            id,
            pf,
            with_rdma: function.has_rdma,
            with_vhost_net: false,
            vdpa: None,
            extra: BTreeMap::new(),
        }
    }
}
