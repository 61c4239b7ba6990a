//! From Leases back to whereabouts' pools and reservations.

use std::collections::BTreeMap;

use addresses::lease::{AddressKey, Holder, PodHolder, Stored};
use anyhow::{Context, Result};
use kube::api::{DeleteParams, DynamicObject, PostParams};
use kube::{Api, Client};
use serde::Serialize;
use serde_json::json;

use super::policy::MANAGER;
use super::snapshot::Snapshot;
use super::whereabouts::{self, Allocation, IpPool, Object, ObjectKind, PoolSpec};
use crate::report::outcome::{Action, Outcome};

type ByName<Spec> = BTreeMap<String, Object<Spec>>;

enum ObjectWrite {
    /// Creates the object, or replaces it if it has a resource version.
    Put(ObjectKind, Box<DynamicObject>),
    DeleteReservation(String),
}

/// What an export reports, and the objects that it writes.
pub struct ExportPlan {
    pub outcomes: Vec<Outcome>,
    namespace: String,
    writes: Vec<ObjectWrite>,
}

impl ExportPlan {
    /// Entries that are left from before the import go, unless a live pod may have the address and no Lease has it.
    pub fn new(snapshot: &Snapshot, namespace: String) -> Self {
        let old_pools = by_name(&snapshot.pools, &namespace);
        let mut pools = old_pools.clone();
        for (pool, old) in pools.values_mut().zip(old_pools.values()) {
            pool.spec.allocations.retain(|offset, entry| {
                is_current(snapshot, snapshot.address_key_in(old, offset), entry)
            });
        }
        let old_reservations = by_name(&snapshot.reservations, &namespace);
        let mut reservations = old_reservations.clone();
        reservations.retain(|_, old| is_current(snapshot, snapshot.address_key_of(old), &old.spec));

        let mut outcomes = Vec::new();
        for (address_key, Stored { lease, .. }) in &snapshot.leases {
            let (action, note) = match &lease.holder {
                Holder::Pod(pod_holder) if is_gone(snapshot, pod_holder) => {
                    (Action::Unchanged, "its pod is gone")
                }
                Holder::Pod(pod_holder) => {
                    let entry = pool_entry(pod_holder);
                    let name = whereabouts::reservation_name(address_key);
                    let old = old_reservations.get(&name).cloned();
                    let mut reservation =
                        old.unwrap_or_else(|| Object::new(&name, Allocation::default()));
                    reservation.spec = Allocation {
                        id: String::new(),
                        containerid: entry.id.clone(),
                        ..entry.clone()
                    };
                    reservations.insert(name, reservation);
                    match add_to_pool(&mut pools, snapshot, address_key, pod_holder, entry) {
                        Some(()) => (Action::Exported, ""),
                        None => (
                            Action::Kept,
                            "no pool can have it, so only a reservation does",
                        ),
                    }
                }
                _ if is_usable(snapshot, address_key) && lease.expires.is_none() => (
                    Action::Kept,
                    "whereabouts can give it out: add it to `exclude`",
                ),
                _ => (Action::Unchanged, ""),
            };
            outcomes.push(Outcome::from_lease(lease, action, note));
        }
        let mut plan = Self {
            outcomes,
            namespace,
            writes: Vec::new(),
        };
        for name in old_reservations.keys() {
            if !reservations.contains_key(name) {
                plan.writes
                    .push(ObjectWrite::DeleteReservation(name.clone()));
            }
        }
        plan.put_changed(ObjectKind::IpPool, &old_pools, pools);
        plan.put_changed(ObjectKind::IpReservation, &old_reservations, reservations);
        plan
    }

    fn put_changed<Spec: PartialEq + Serialize>(
        &mut self,
        kind: ObjectKind,
        old: &ByName<Spec>,
        new: ByName<Spec>,
    ) {
        for (name, object) in new {
            if old.get(&name) != Some(&object) {
                let mut put =
                    DynamicObject::new(&name, &kind.resource()).data(json!({"spec": object.spec}));
                put.metadata = object.metadata;
                self.writes.push(ObjectWrite::Put(kind, Box::new(put)));
            }
        }
    }

    pub async fn apply(&self, client: &Client) -> Result<()> {
        let api = |kind: ObjectKind| {
            Api::<DynamicObject>::namespaced_with(client.clone(), &self.namespace, &kind.resource())
        };
        // The migration policy admits this field manager's writes.
        let parameters = PostParams {
            dry_run: false,
            field_manager: Some(MANAGER.into()),
        };
        let send = async |write: &ObjectWrite| match write {
            ObjectWrite::Put(kind, object) => {
                let written = match (&object.metadata.name, &object.metadata.resource_version) {
                    (Some(name), Some(_)) => api(*kind).replace(name, &parameters, object).await,
                    _ => api(*kind).create(&parameters, object).await,
                };
                written.map(drop)
            }
            ObjectWrite::DeleteReservation(name) => api(ObjectKind::IpReservation)
                .delete(name, &DeleteParams::default())
                .await
                .map(drop),
        };
        super::send_all("writing pools and reservations", &self.writes, send)
            .await
            .context("cannot write whereabouts' objects")
    }
}

fn by_name<Spec: Clone>(objects: &[Object<Spec>], namespace: &str) -> ByName<Spec> {
    objects
        .iter()
        .filter(|object| object.metadata.namespace.as_deref() == Some(namespace))
        .map(|object| (object.name().to_owned(), object.clone()))
        .collect()
}

/// No DEL will come for a pod that is gone, so whereabouts would keep its address for good.
fn is_gone(snapshot: &Snapshot, pod_holder: &PodHolder) -> bool {
    pod_holder.pod.is_some() && snapshot.pod_of(pod_holder).is_none()
}

/// Whether an old entry stays. An entry whose address cannot be read always does.
fn is_current(snapshot: &Snapshot, address_key: Option<AddressKey>, old: &Allocation) -> bool {
    let Some(address_key) = address_key else {
        return true;
    };
    let stored = snapshot.leases.get(&address_key);
    match stored.and_then(|stored| stored.lease.pod_holder()) {
        Some(pod_holder) => {
            old.id == pod_holder.owner.container_id.as_str() && !is_gone(snapshot, pod_holder)
        }
        None => snapshot
            .pods
            .get(&old.podref)
            .is_some_and(|live| live.may_have(&address_key)),
    }
}

fn pool_entry(PodHolder { owner, pod, .. }: &PodHolder) -> Allocation {
    let podref = pod
        .as_ref()
        .map_or_else(|| format!("/{}", owner.container_id), ToString::to_string);
    Allocation {
        id: owner.container_id.to_string(),
        podref,
        ifname: owner.ifname.to_string(),
        ..Allocation::default()
    }
}

/// Returns none if no pool can have the address.
fn add_to_pool(
    pools: &mut BTreeMap<String, IpPool>,
    snapshot: &Snapshot,
    address_key: &AddressKey,
    pod_holder: &PodHolder,
    entry: Allocation,
) -> Option<()> {
    // Where ranges overlap, a DEL searches the pool of the holder's own network.
    let network = snapshot
        .networks_giving(address_key)
        .max_by_key(|network| network.name == pod_holder.owner.network.as_str())?;
    let subnet = network
        .addressing
        .ranges()
        .iter()
        .map(|range| range.subnet)
        .find(|subnet| subnet.contains(address_key.address))?;
    let name = whereabouts::pool_name(&address_key.space, subnet);
    let spec = PoolSpec {
        range: subnet.to_string(),
        allocations: BTreeMap::new(),
    };
    let empty = IpPool::new(&name, spec);
    let pool = &mut pools.entry(name).or_insert(empty).spec;
    pool.allocations
        .insert(pool.offset_of(address_key.address)?, entry);
    Some(())
}

/// Whether a config leaves the address to pods.
fn is_usable(snapshot: &Snapshot, address_key: &AddressKey) -> bool {
    snapshot.networks_giving(address_key).any(|network| {
        let addressing = &network.addressing;
        addressing.ranges().iter().any(|range| {
            addressing
                .pool(range, None, &[])
                .usable
                .contains(address_key.address)
        })
    })
}
