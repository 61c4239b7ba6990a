//! From the node's resources to the pools of its ResourceSlices.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use topology::{DeviceId, Sysfs};

use crate::agent::switch_labels::SwitchLabels;
use crate::host::device_holders::Holders;
use crate::host::inventory::{Function, Inventory, Kind};
use crate::resources::config::ResourceName;
use crate::resources::offer::{Device, Resources};

/// A slice holds at most 128 devices. Each pool is one slice, so that every change is one write.
const POOL_SIZE: u32 = 128;
/// One longer text would make the API server refuse the whole slice.
const MAX_TEXT: usize = 64;
/// A pool's name has at most 253 characters.
const MAX_NODE_NAME: usize = 200;

/// The devices of each pool, as a slice lists them.
pub type Pools = BTreeMap<String, Vec<Value>>;

/// A device's name, which is a DNS label and is unique on its node.
pub fn device_name(resource: &ResourceName, device: &Device) -> String {
    match &device.function {
        Some(offer) => label(&offer.id),
        None => format!("{}-{}", shares_label(resource), device.id),
    }
}

fn label(id: &DeviceId) -> String {
    match id {
        DeviceId::Pci(address) => address.to_string().replace([':', '.'], "-"),
        // Such a name can be too long for a label, and two can differ only in what a label cannot hold.
        other => format!("function-{}", short_digest(&other.to_string())),
    }
}

fn shares_label(resource: &ResourceName) -> String {
    format!("share-{}", short_digest(resource.as_str()))
}

fn short_digest(text: &str) -> String {
    sandbox::hex_digest(&[text])[..12].to_owned()
}

/// What the scheduler is shown.
pub struct Published<'a> {
    pub node: &'a str,
    pub resources: &'a Resources,
    pub inventory: &'a Inventory,
    pub holders: &'a Holders,
    pub switches: &'a SwitchLabels,
    /// Whether the node gives out its devices by DRA.
    pub is_selected: bool,
}

impl Published<'_> {
    /// A device stays in its pool whatever its resource, since the scheduler knows an allocated device by both names.
    pub fn pools(&self, sysfs: &Sysfs) -> Pools {
        let node = match self.node.len() {
            ..=MAX_NODE_NAME => self.node.to_owned(),
            _ => short_digest(self.node),
        };
        let mut pools = Pools::new();
        let mut of_pfs = BTreeMap::new();
        for (name, resource) in self.resources {
            for device in resource.devices.iter().filter(|device| self.lists(device)) {
                let mut attributes = Attributes::of_resource(name);
                attributes.text("leafGroup", self.switches.leaf_group.as_ref());
                let (group, number) = match &device.function {
                    None => {
                        attributes.text("kind", Some("share"));
                        attributes.flag("rdma", true);
                        (shares_label(name), device.id.parse().ok())
                    }
                    Some(offer) => {
                        let Some(function) = self.inventory.functions.get(&offer.id) else {
                            continue;
                        };
                        let of_pf = of_pfs
                            .entry(offer.pf)
                            .or_insert_with(|| Attributes::of_pf(function, sysfs));
                        attributes.0.extend(of_pf.0.clone());
                        attributes.text("switch", self.switches.by_pf.get(&offer.pf));
                        attributes.add_function(name, device, function);
                        attributes.flag("rdma", offer.with_rdma);
                        (label(&offer.pf.into()), function.number)
                    }
                };
                let pool = match number.unwrap_or(0) / POOL_SIZE {
                    0 => format!("{node}/{group}"),
                    part => format!("{node}/{group}/{part}"),
                };
                let listed = json!({"name": device_name(name, device), "attributes": attributes.0});
                pools.entry(pool).or_default().push(listed);
            }
        }
        pools
    }

    /// A claim's device stays listed even if it is sick, because Multus looks it up for each sandbox.
    fn lists(&self, device: &Device) -> bool {
        // The shares of an HCA exclude nobody, so it does not matter who else has one.
        match device.function.as_ref().and(self.holders.get(&device.id)) {
            Some(holder) => holder.claim.is_some(),
            None => self.is_selected && device.unhealthy_reason.is_none(),
        }
    }
}

#[derive(Default)]
struct Attributes(Map<String, Value>);

impl Attributes {
    fn of_resource(name: &ResourceName) -> Self {
        let mut attributes = Self::default();
        let prefix = name.as_str().split('/').next();
        attributes.text("resource", Some(name.without_prefix()));
        attributes.text(
            "resourcePrefix",
            prefix.map(|all| &all[..all.len().min(MAX_TEXT)]),
        );
        attributes
    }

    fn of_pf(function: &Function, sysfs: &Sysfs) -> Self {
        let pf = &function.pf;
        let mut attributes = Self::default();
        attributes.text(
            "resource.kubernetes.io/pcieRoot",
            sysfs.pcie_root(pf.address),
        );
        if function.kind == Kind::Accelerator {
            return attributes;
        }
        let speed = pf.link.as_ref().and_then(|link| {
            let text = sysfs.attribute(&pf.address.into(), &format!("net/{}/speed", link.name))?;
            text.parse().ok()
        });
        let link_type = if pf.is_infiniband {
            "infiniband"
        } else {
            "ethernet"
        };
        attributes.text("pf", Some(pf.name()));
        attributes.text("rail", pf.rail());
        attributes.text("tor", pf.tor());
        attributes.text("linkType", Some(link_type));
        attributes.number("speedMbps", speed);
        attributes
    }

    fn add_function(&mut self, name: &ResourceName, device: &Device, function: &Function) {
        let kind = match function.kind {
            Kind::Vf => "vf",
            Kind::Scalable => "scalableFunction",
            Kind::WholeNic => "wholeNic",
            Kind::GuestVf => "guestVf",
            Kind::Accelerator => "accelerator",
        };
        let address = matches!(function.id, DeviceId::Pci(_)).then_some(&device.id);
        self.text("kind", Some(kind));
        self.text("resource.kubernetes.io/pciBusID", address);
        self.number("resource.kubernetes.io/numaNode", device.numa_node);
        self.number("gpu", function.gpu.and_then(|gpu| gpu.try_into().ok()));
        self.text("k8s.cni.cncf.io/resourceName", Some(name.as_str()));
        self.text("k8s.cni.cncf.io/deviceID", Some(&device.id));
    }

    fn text(&mut self, key: &str, value: Option<impl AsRef<str>>) {
        if let Some(text) = value.as_ref().map(AsRef::as_ref)
            && text.len() <= MAX_TEXT
        {
            self.0.insert(key.into(), json!({"string": text}));
        }
    }

    fn number(&mut self, key: &str, value: Option<u32>) {
        self.0
            .extend(value.map(|number| (key.into(), json!({"int": number}))));
    }

    fn flag(&mut self, key: &str, value: bool) {
        self.0.insert(key.into(), json!({"bool": value}));
    }
}
