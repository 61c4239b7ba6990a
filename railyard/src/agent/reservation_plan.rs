//! Which addresses the node's idle devices lack, and which they should give back. Nothing here does I/O.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use addresses::config::{CompatMode, Reserve};
use addresses::lease::AddressKey;
use addresses::node::DeviceRecord;
use addresses::plan::{ObservedNode, ObservedPf, Pool};
use topology::DeviceId;
use vf::is_userspace_driver;

use super::context::OwnNode;
use crate::cluster::nad::networks::{NadNetworks, Network};
use crate::host::device_holders::Holders;
use crate::host::health::UnhealthyReason;
use crate::host::inventory::{Function, HeardSwitches};
use crate::host::node;
use crate::host::placement::Placements;
use crate::resources::offer::Resources;

/// A device that has this many addresses gets no more ahead of a pod, or anyone who can write NADs could fill etcd.
const MAX_TAKEN_AHEAD: usize = 8;

/// What the plan needs to know of the node.
pub struct NodeFacts<'a> {
    pub name: &'a str,
    pub options: &'a node::Options,
    /// The addresses of all the node's links.
    pub addresses: Vec<IpAddr>,
    pub own_node: &'a OwnNode,
    pub placements: &'a Placements,
    pub switches: HeardSwitches,
    pub resources: &'a Resources,
    pub holders: &'a Holders,
}

impl NodeFacts<'_> {
    /// The node as an ADD of this function would see it.
    fn host_for(&self, function: &Function) -> ObservedNode {
        let mut pf = ObservedPf {
            vf_index: function.number,
            switches: self
                .switches
                .get(&function.pf.address)
                .cloned()
                .unwrap_or_default(),
            ..function.pf.last_known.clone()
        };
        // A PF that is down may have lost its addresses, and is still cabled to its ToR.
        if let Some(placement) = self.placements.get(&function.pf.address)
            && placement.is_lost_among(&pf.addresses)
        {
            pf.addresses.clone_from(&placement.required_addresses);
        }
        ObservedNode {
            node: self.name.into(),
            addresses: self.addresses.clone(),
            pf: Some(pf),
            labels: self.own_node.labels.clone(),
        }
    }

    /// The records alone would miss a pod whose record is lost.
    fn may_be_in_pod(&self, function: &Function) -> bool {
        // Without a driver of the kernel, a function has no link on the host either.
        let has_link_elsewhere = function.is_hidden
            && function.driver.is_some()
            && !is_userspace_driver(function.driver.as_deref());
        has_link_elsewhere || self.holders.contains_key(&function.id.to_string())
    }

    /// Whether an ADD on this network would find what the agent records. Under whereabouts' name, it may be whereabouts.
    fn shares_records_with(&self, network: &Network) -> bool {
        network.compat_mode == CompatMode::Railyard
            && network.settings.as_ref().is_some_and(|settings| {
                settings.data_dir == self.options.data_dir
                    && settings.store == self.options.installed_store()
            })
    }
}

/// The pools of one network, of which a device needs an address each.
pub struct Shortfall {
    pub device: DeviceId,
    pub space: String,
    pub pools: Vec<Pool>,
}

#[derive(Default)]
pub struct Plan {
    pub shortfalls: Vec<Shortfall>,
    pub unwanted: Vec<(DeviceId, AddressKey)>,
    /// Whether an ADD on some device chooses its ToR by the Node's labels.
    pub needs_labels: bool,
}

impl Plan {
    pub fn new(facts: &NodeFacts, nads: &[NadNetworks], records: &[DeviceRecord]) -> Self {
        let functions = &facts.own_node.inventory.functions;
        let mut plan = Self::default();
        for record in records {
            if !functions.contains_key(&record.holder.device) {
                plan.give_back(record, &[]);
            }
        }
        let networks = reserving_networks(nads);
        let mut resource_of = BTreeMap::new();
        for (name, resource) in facts.resources {
            resource_of.extend(resource.offers().map(|offer| (&offer.id, name.as_str())));
        }
        for function in functions.values() {
            let resource = resource_of.get(&function.id).copied();
            let record = records
                .iter()
                .find(|record| record.holder.device == function.id);
            let is_busy = facts.may_be_in_pod(function);
            let host = facts.host_for(function);
            let mut wanted = Vec::new();
            for &(nad, network) in &networks {
                if !may_use(nad, resource) {
                    continue;
                }
                let addressing = &network.addressing;
                plan.needs_labels |= addressing.needs_labels(&host);
                let Ok(pools) = addressing.pools(&host) else {
                    continue;
                };
                if let Some(held) =
                    record.and_then(|record| record.addresses_for(&addressing.space, &pools))
                {
                    wanted.extend(
                        held.into_iter()
                            .map(|address| AddressKey::new(&addressing.space, address)),
                    );
                    continue;
                }
                wanted.extend(
                    record
                        .into_iter()
                        .flat_map(|record| usable_in(record, &addressing.space, &pools)),
                );
                if !is_busy
                    && !function.unhealthy_reasons.contains(&UnhealthyReason::Gone)
                    && !pools.is_empty()
                    && resource.is_some_and(|own| nad.is_for(own))
                    && facts.shares_records_with(network)
                    && record.is_none_or(|record| record.held().count() < MAX_TAKEN_AHEAD)
                {
                    plan.shortfalls.push(Shortfall {
                        device: function.id.clone(),
                        space: addressing.space.clone(),
                        pools,
                    });
                }
            }
            let awaits_switch = |(nad, network): &(&NadNetworks, &Network)| {
                may_use(nad, resource) && network.addressing.awaits_switch(&host)
            };
            // A NAD that cannot be read, or that cannot choose its ToR for now, may want any of the addresses.
            if let Some(record) = record
                && !is_busy
                && !networks.iter().any(awaits_switch)
                && !nads
                    .iter()
                    .any(|nad| nad.is_unread() && may_use(nad, resource))
            {
                plan.give_back(record, &wanted);
            }
        }
        plan
    }

    fn give_back(&mut self, record: &DeviceRecord, wanted: &[AddressKey]) {
        for reservation in &record.reservations {
            if !wanted.contains(&reservation.address_key) {
                self.unwanted.push((
                    record.holder.device.clone(),
                    reservation.address_key.clone(),
                ));
            }
        }
    }
}

/// The networks that reserve for devices, oldest first, and only one of those that are copies of each other.
pub fn reserving_networks(nads: &[NadNetworks]) -> Vec<(&NadNetworks, &Network)> {
    let mut networks = Vec::new();
    for nad in nads {
        for network in &nad.networks {
            if network.addressing.reserve == Reserve::Device {
                networks.push((nad, network));
            }
        }
    }
    networks.sort_by_key(|&(_, network)| &network.created);
    let mut seen = HashSet::new();
    networks.retain(|&(nad, network)| {
        seen.insert((nad.default_for(), Arc::as_ptr(&network.addressing)))
    });
    networks
}

/// Whether a NAD's pods may get a device of this `resource`, which is unknown under another device plugin.
fn may_use(nad: &NadNetworks, resource: Option<&str>) -> bool {
    match (&nad.resource, resource) {
        (Some(named), Some(own)) => named == own,
        _ => true,
    }
}

/// The record's addresses that one of the pools allows, whether or not their Leases are confirmed.
fn usable_in(record: &DeviceRecord, space: &str, pools: &[Pool]) -> Vec<AddressKey> {
    let is_usable = |key: &AddressKey| {
        key.space == space && pools.iter().any(|pool| pool.usable.contains(key.address))
    };
    let keys = record
        .reservations
        .iter()
        .map(|reservation| reservation.address_key.clone());
    keys.filter(is_usable).collect()
}
