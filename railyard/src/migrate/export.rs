//! From Leases back to whereabouts' pools and reservations.

use std::collections::BTreeMap;

use addresses::lease::{AddressKey, Holder, Lease, PodHolder};
use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use ipnetwork::IpNetwork;
use kube::api::{DeleteParams, DynamicObject, ObjectMeta, PostParams};
use kube::{Api, Client};
use serde::Serialize;
use serde_json::json;

use super::CONCURRENT_WRITES;
use super::policy::MANAGER;
use super::snapshot::Snapshot;
use super::whereabouts::{self, Allocation, Kind, Object, Pool, PoolSpec, Reservation};
use crate::report::outcome::{Action, Outcome};
use crate::report::progress;

pub struct Plan {
    pub outcomes: Vec<Outcome>,
    namespace: String,
    writes: Vec<Write>,
}

enum Write {
    /// A create, or if it has a resource version a replacement.
    Put(Kind, Box<DynamicObject>),
    DeleteReservation(String),
}

/// What is left from before the import goes, unless a living pod may have that address and no Lease has it.
pub fn plan(snapshot: &Snapshot, namespace: &str) -> Plan {
    let (old_pools, old_reservations) = (
        named(&snapshot.pools, namespace),
        named(&snapshot.reservations, namespace),
    );
    let (mut pools, mut reservations) = (old_pools.clone(), old_reservations.clone());
    for (pool, old) in pools.values_mut().zip(old_pools.values()) {
        pool.spec.allocations.retain(|offset, entry| {
            is_current(snapshot, snapshot.address_key_in(old, offset), entry)
        });
    }
    reservations.retain(|_, reservation| {
        is_current(
            snapshot,
            snapshot.address_key_of(reservation),
            &reservation.spec,
        )
    });

    let mut outcomes = Vec::new();
    for Lease {
        address_key,
        holder,
        ..
    } in snapshot.leases.values().map(|stored| &stored.lease)
    {
        let outcome =
            |action, note| Outcome::from_lease(&snapshot.leases[address_key].lease, action, note);
        outcomes.push(match holder {
            Holder::Pod(pod_holder) if is_gone(snapshot, pod_holder) => {
                outcome(Action::Unchanged, "its pod is gone")
            }
            Holder::Pod(pod_holder) => {
                let (name, allocation) = (
                    whereabouts::reservation_name(address_key),
                    allocation(pod_holder),
                );
                let old = old_reservations
                    .get(&name)
                    .cloned()
                    .unwrap_or_else(|| new(&name, Allocation::default()));
                reservations.insert(
                    name,
                    Reservation {
                        spec: Allocation {
                            id: String::new(),
                            containerid: allocation.id.clone(),
                            ..allocation.clone()
                        },
                        ..old
                    },
                );
                match enter(
                    &mut pools,
                    address_key,
                    subnet_of(snapshot, address_key, pod_holder),
                    allocation,
                ) {
                    Some(()) => outcome(Action::Exported, ""),
                    None => outcome(
                        Action::Kept,
                        "no pool can have it, so only a reservation does",
                    ),
                }
            }
            _ if is_usable(snapshot, address_key)
                && snapshot.leases[address_key].lease.expires.is_none() =>
            {
                outcome(
                    Action::Kept,
                    "whereabouts can give it out: add it to `exclude`",
                )
            }
            _ => outcome(Action::Unchanged, ""),
        });
    }
    let gone = old_reservations
        .keys()
        .filter(|name| !reservations.contains_key(*name));
    let mut writes: Vec<Write> = gone.cloned().map(Write::DeleteReservation).collect();
    writes.extend(puts(Kind::Pool, &old_pools, &pools).chain(puts(
        Kind::Reservation,
        &old_reservations,
        &reservations,
    )));
    Plan {
        outcomes,
        namespace: namespace.into(),
        writes,
    }
}

fn named<Spec: Clone>(objects: &[Object<Spec>], namespace: &str) -> BTreeMap<String, Object<Spec>> {
    let here = objects
        .iter()
        .filter(|object| object.metadata.namespace.as_deref() == Some(namespace));
    here.map(|object| (object.name().to_owned(), object.clone()))
        .collect()
}

fn new<Spec>(name: &str, spec: Spec) -> Object<Spec> {
    Object {
        metadata: ObjectMeta {
            name: Some(name.into()),
            ..ObjectMeta::default()
        },
        spec,
    }
}

/// No DEL will come for it, so whereabouts would keep its address for good.
fn is_gone(snapshot: &Snapshot, pod_holder: &PodHolder) -> bool {
    pod_holder.pod.is_some() && snapshot.pod_of(pod_holder).is_none()
}

/// What cannot be read is left as it is.
fn is_current(snapshot: &Snapshot, address_key: Option<AddressKey>, old: &Allocation) -> bool {
    address_key.is_none_or(|address_key| {
        match snapshot
            .leases
            .get(&address_key)
            .and_then(|stored| stored.lease.pod_holder())
        {
            Some(pod_holder) => {
                old.id == pod_holder.owner.container_id.as_str() && !is_gone(snapshot, pod_holder)
            }
            None => snapshot.pods.get(&old.podref).is_some_and(|live| {
                live.reported.is_none() || live.report_of(&address_key).is_some()
            }),
        }
    })
}

fn allocation(PodHolder { owner, pod, .. }: &PodHolder) -> Allocation {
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

/// Of ranges that overlap, the tenant's own network's is where its DEL will look.
fn subnet_of(
    snapshot: &Snapshot,
    address_key: &AddressKey,
    pod_holder: &PodHolder,
) -> Option<IpNetwork> {
    let having = snapshot
        .networks
        .iter()
        .filter(|network| network.may_give(address_key));
    let network = having.max_by_key(|network| network.name == pod_holder.owner.network.as_str())?;
    network
        .addressing
        .ranges()
        .iter()
        .map(|range| range.subnet)
        .find(|subnet| subnet.contains(address_key.address))
}

fn enter(
    pools: &mut BTreeMap<String, Pool>,
    address_key: &AddressKey,
    subnet: Option<IpNetwork>,
    entry: Allocation,
) -> Option<()> {
    let name = whereabouts::pool_name(&address_key.space, subnet?);
    let empty = new(
        &name,
        PoolSpec {
            range: subnet?.to_string(),
            allocations: BTreeMap::new(),
        },
    );
    let pool = &mut pools.entry(name).or_insert(empty).spec;
    pool.allocations
        .insert(pool.offset_of(address_key.address)?, entry);
    Some(())
}

/// Whether a config leaves the address to pods.
fn is_usable(snapshot: &Snapshot, address_key: &AddressKey) -> bool {
    snapshot
        .networks
        .iter()
        .filter(|network| network.may_give(address_key))
        .any(|network| {
            let addressing = &network.addressing;
            addressing.ranges().iter().any(|range| {
                addressing
                    .pool(range, None, &[])
                    .usable
                    .contains(address_key.address)
            })
        })
}

fn puts<'a, Spec: PartialEq + Serialize>(
    kind: Kind,
    old: &'a BTreeMap<String, Object<Spec>>,
    new: &'a BTreeMap<String, Object<Spec>>,
) -> impl Iterator<Item = Write> + 'a {
    new.iter()
        .filter(|(name, object)| old.get(*name) != Some(object))
        .map(move |(name, object)| {
            let blank = DynamicObject::new(name, &whereabouts::resource(kind))
                .data(json!({"spec": object.spec}));
            Write::Put(
                kind,
                Box::new(DynamicObject {
                    metadata: object.metadata.clone(),
                    ..blank
                }),
            )
        })
}

pub async fn apply(client: &Client, plan: &Plan) -> Result<()> {
    let api = |kind| {
        Api::<DynamicObject>::namespaced_with(
            client.clone(),
            &plan.namespace,
            &whereabouts::resource(kind),
        )
    };
    let past_the_fence = PostParams {
        dry_run: false,
        field_manager: Some(MANAGER.into()),
    };
    let send = async |write: &Write| match write {
        Write::Put(kind, object) => {
            match (&object.metadata.name, &object.metadata.resource_version) {
                (Some(name), Some(_)) => api(*kind)
                    .replace(name, &past_the_fence, object)
                    .await
                    .map(drop),
                _ => api(*kind).create(&past_the_fence, object).await.map(drop),
            }
        }
        Write::DeleteReservation(name) => api(Kind::Reservation)
            .delete(name, &DeleteParams::default())
            .await
            .map(drop),
    };
    let progress = progress(
        "writing pools and reservations".into(),
        Some(plan.writes.len() as u64),
    );
    let writes = stream::iter(progress.wrap_iter(plan.writes.iter())).map(Ok);
    writes
        .try_for_each_concurrent(CONCURRENT_WRITES, send)
        .await
        .context("cannot write whereabouts' objects")
}
