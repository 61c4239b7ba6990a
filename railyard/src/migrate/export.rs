//! From Leases back to whereabouts' pools and reservations.

use std::collections::BTreeMap;

use addresses::lease::{Holder, Lease, Slot, Tenant};
use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use ipnetwork::IpNetwork;
use kube::api::{DeleteParams, DynamicObject, ObjectMeta, PostParams};
use kube::{Api, Client};
use serde::Serialize;
use serde_json::json;

use super::WIDTH;
use super::fence::MANAGER;
use super::survey::Survey;
use super::whereabouts::{self, Allocation, Kind, Object, Pool, PoolSpec, Reservation};
use crate::ip::outcome::{Action, Outcome};
use crate::ip::pages::progress;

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
pub fn plan(survey: &Survey, namespace: &str) -> Plan {
    let (old_pools, old_reservations) = (
        named(&survey.pools, namespace),
        named(&survey.reservations, namespace),
    );
    let (mut pools, mut reservations) = (old_pools.clone(), old_reservations.clone());
    for (pool, old) in pools.values_mut().zip(old_pools.values()) {
        pool.spec
            .allocations
            .retain(|offset, entry| is_current(survey, survey.slot_in(old, offset), entry));
    }
    reservations.retain(|_, reservation| {
        is_current(survey, survey.slot_of(reservation), &reservation.spec)
    });

    let mut outcomes = Vec::new();
    for Lease { slot, holder, .. } in survey.leases.values().map(|stored| &stored.lease) {
        let outcome = |action, note| Outcome::of(&survey.leases[slot].lease, action, note);
        outcomes.push(match holder {
            Holder::Tenant(tenant) if is_gone(survey, tenant) => {
                outcome(Action::Unchanged, "its pod is gone")
            }
            Holder::Tenant(tenant) => {
                let (name, allocation) = (whereabouts::reservation_name(slot), allocation(tenant));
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
                    slot,
                    subnet_of(survey, slot, tenant),
                    allocation,
                ) {
                    Some(()) => outcome(Action::Exported, ""),
                    None => outcome(
                        Action::Kept,
                        "no pool can have it, so only a reservation does",
                    ),
                }
            }
            _ if is_usable(survey, slot) && survey.leases[slot].lease.expires.is_none() => outcome(
                Action::Kept,
                "whereabouts can give it out: add it to `exclude`",
            ),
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
fn is_gone(survey: &Survey, tenant: &Tenant) -> bool {
    tenant.pod.is_some() && survey.pod_of(tenant).is_none()
}

/// What cannot be read is left as it is.
fn is_current(survey: &Survey, slot: Option<Slot>, old: &Allocation) -> bool {
    slot.is_none_or(|slot| {
        match survey
            .leases
            .get(&slot)
            .and_then(|stored| stored.lease.tenant())
        {
            Some(tenant) => {
                old.id == tenant.owner.container_id.as_str() && !is_gone(survey, tenant)
            }
            None => survey
                .pods
                .get(&old.podref)
                .is_some_and(|live| live.reported.is_none() || live.report_of(&slot).is_some()),
        }
    })
}

fn allocation(Tenant { owner, pod, .. }: &Tenant) -> Allocation {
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
fn subnet_of(survey: &Survey, slot: &Slot, tenant: &Tenant) -> Option<IpNetwork> {
    let having = survey
        .networks
        .iter()
        .filter(|network| network.may_give(slot));
    let network = having.max_by_key(|network| network.name == tenant.owner.network.as_str())?;
    network
        .addressing
        .ranges()
        .iter()
        .map(|range| range.subnet)
        .find(|subnet| subnet.contains(slot.address))
}

fn enter(
    pools: &mut BTreeMap<String, Pool>,
    slot: &Slot,
    subnet: Option<IpNetwork>,
    entry: Allocation,
) -> Option<()> {
    let name = whereabouts::pool_name(&slot.space, subnet?);
    let empty = new(
        &name,
        PoolSpec {
            range: subnet?.to_string(),
            allocations: BTreeMap::new(),
        },
    );
    let pool = &mut pools.entry(name).or_insert(empty).spec;
    pool.allocations
        .insert(pool.offset_of(slot.address)?, entry);
    Some(())
}

/// Whether a config leaves the address to pods.
fn is_usable(survey: &Survey, slot: &Slot) -> bool {
    survey
        .networks
        .iter()
        .filter(|network| network.may_give(slot))
        .any(|network| {
            let addressing = &network.addressing;
            addressing.ranges().iter().any(|range| {
                addressing
                    .pool(range, None, &[])
                    .usable
                    .contains(slot.address)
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
        .try_for_each_concurrent(WIDTH, send)
        .await
        .context("cannot write whereabouts' objects")
}
