//! All that the cluster says about who has which address.

use std::collections::{BTreeMap, BTreeSet};

use addresses::config::parse_address;
use addresses::lease::{AddressKey, PodHolder, Stored};
use addresses::store::Query;
use anyhow::{Result, bail};
use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::whereabouts::{self, Kind, Pool, Reservation};
use crate::cluster::holders::PodObject;
use crate::cluster::leases::LeaseClient;
use crate::cluster::nad::networks::{self, Network};
use crate::cluster::pages;

const STATUS: &str = "k8s.v1.cni.cncf.io/network-status";
const REQUEST: &str = "k8s.v1.cni.cncf.io/networks";

pub struct Snapshot {
    pub networks: Vec<Network>,
    pub pools: Vec<Pool>,
    pub reservations: Vec<Reservation>,
    pub leases: BTreeMap<AddressKey, Stored>,
    /// Those that may have a sandbox, by `namespace/name`.
    pub pods: BTreeMap<String, LivePod>,
    nodes: BTreeSet<String>,
}

#[derive(Debug)]
pub struct LivePod {
    pub pod: model::Pod,
    mirrored_uid: Option<String>,
    pub node: String,
    pub is_ending: bool,
    /// The networks that it asks Multus for, as written.
    pub request: String,
    /// Its addresses from our networks; none until Multus has written its status.
    pub reported: Option<Vec<Reported>>,
}

#[derive(Debug)]
pub struct Reported {
    pub address_key: AddressKey,
    pub ifname: String,
    /// The config's name.
    pub network: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    name: String,
    interface: String,
    ips: Option<Vec<String>>,
}

impl Snapshot {
    pub fn has_whereabouts_addresses(&self) -> bool {
        !self.reservations.is_empty()
            || self
                .pools
                .iter()
                .any(|pool| !pool.spec.allocations.is_empty())
    }

    /// Pods come last: one exists before its address does, so no newborn's address looks stale.
    pub async fn read(lease_client: &LeaseClient) -> Result<Self> {
        let client = &lease_client.client;
        let networks = networks::list(client).await?;
        let (pools, reservations) = (
            all(client, Kind::Pool).await?,
            all(client, Kind::Reservation).await?,
        );
        let leases = lease_client
            .list(&Query::All)
            .await?
            .into_iter()
            .map(|entry| entry.stored);
        let leases = leases
            .map(|stored| (stored.lease.address_key.clone(), stored))
            .collect();
        let pods = pages::list(client, "/api/v1/pods", ListParams::default(), |pod| {
            LivePod::of(pod, &networks)
        })
        .await?;
        let nodes = pods.iter().map(|live| live.node.clone()).collect();
        let pods = pods
            .into_iter()
            .map(|live| (live.pod.to_string(), live))
            .collect();
        Ok(Self {
            networks,
            pools,
            reservations,
            leases,
            pods,
            nodes,
        })
    }

    /// The tenant's pod, if it lives.
    pub fn pod_of(&self, pod_holder: &PodHolder) -> Option<&LivePod> {
        let pod = pod_holder.pod.as_ref()?;
        self.pods
            .get(&pod.to_string())
            .filter(|live| [&None, &live.pod.uid, &live.mirrored_uid].contains(&&pod.uid))
    }

    /// A pool's address space, which only its name tells. That of a node's slice has the node after it.
    pub fn space_of<'a>(&self, pool: &'a Pool) -> Option<&'a str> {
        let prefix = pool.prefix()?;
        if self
            .networks
            .iter()
            .any(|network| network.addressing.space == prefix)
        {
            return Some(prefix);
        }
        let splits = prefix
            .match_indices('-')
            .map(|(at, _)| (&prefix[..at], &prefix[at + 1..]));
        let slice = [("", prefix)]
            .into_iter()
            .chain(splits)
            .find(|(_, node)| self.nodes.contains(*node));
        Some(slice.map_or(prefix, |(space, _)| space))
    }

    /// The address of one of a pool's entries.
    pub fn address_key_in(&self, pool: &Pool, offset: &str) -> Option<AddressKey> {
        Some(AddressKey::new(
            self.space_of(pool)?,
            pool.spec.address_at(offset)?,
        ))
    }

    /// The address of a reservation: its name's only reading, or the one that lies in a known range.
    pub fn address_key_of(&self, reservation: &Reservation) -> Option<AddressKey> {
        let is_in_a_range = |address_key: &AddressKey| {
            let has_it = |pool: &&Pool| {
                pool.spec
                    .subnet()
                    .is_some_and(|subnet| subnet.contains(address_key.address))
            };
            self.networks
                .iter()
                .any(|network| network.may_give(address_key))
                || self
                    .pools
                    .iter()
                    .filter(has_it)
                    .any(|pool| self.space_of(pool) == Some(&address_key.space))
        };
        let mut readings: Vec<AddressKey> = whereabouts::readings(reservation.name()).collect();
        if readings.len() == 1 {
            readings.pop()
        } else {
            readings.into_iter().find(is_in_a_range)
        }
    }

    pub fn whereabouts_namespace(&self, chosen: Option<&str>) -> Result<String> {
        let used: BTreeSet<&str> = self
            .pools
            .iter()
            .filter_map(|pool| pool.metadata.namespace.as_deref())
            .collect();
        if chosen.is_none() && used.len() > 1 {
            bail!(
                "there are pools in the namespaces {used:?}: choose one with --whereabouts-namespace"
            );
        }
        Ok(chosen
            .or(used.first().copied())
            .unwrap_or("kube-system")
            .to_owned())
    }
}

async fn all<T: DeserializeOwned>(client: &Client, kind: Kind) -> Result<Vec<T>> {
    let api = Api::<DynamicObject>::all_with(client.clone(), &whereabouts::resource(kind));
    pages::list(client, api.resource_url(), ListParams::default(), Some).await
}

impl LivePod {
    fn of(object: PodObject, networks: &[Network]) -> Option<Self> {
        if !object.may_have_a_sandbox() {
            return None;
        }
        let mirrored_uid = object.mirrored_uid().cloned();
        let (metadata, node) = (object.metadata, object.spec.node_name);
        let pod = model::Pod {
            namespace: metadata.namespace?,
            name: metadata.name?,
            uid: metadata.uid,
        };
        let mut annotations = metadata.annotations.unwrap_or_default();
        let statuses = annotations
            .get(STATUS)
            .and_then(|json| serde_json::from_str::<Vec<Status>>(json).ok());
        let reported = statuses.map(|all| {
            all.iter()
                .flat_map(|status| status.addresses(&pod.namespace, networks))
                .collect()
        });
        let is_ending = metadata.deletion_timestamp.is_some();
        Some(Self {
            pod,
            mirrored_uid,
            node,
            is_ending,
            request: annotations.remove(REQUEST).unwrap_or_default(),
            reported,
        })
    }

    pub fn report_of(&self, address_key: &AddressKey) -> Option<&Reported> {
        self.reported
            .iter()
            .flatten()
            .find(|reported| reported.address_key == *address_key)
    }
}

impl Status {
    fn addresses(&self, namespace: &str, networks: &[Network]) -> Vec<Reported> {
        // Older releases of Multus leave the namespace out.
        let definition = if self.name.contains('/') {
            self.name.clone()
        } else {
            format!("{namespace}/{}", self.name)
        };
        let reported = |address| {
            networks
                .iter()
                .filter(|network| network.definition == definition)
                .find_map(|network| {
                    let address_key = AddressKey::new(&network.addressing.space, address);
                    let is_static = network
                        .addressing
                        .statics
                        .iter()
                        .any(|ip| ip.address.ip() == address);
                    let (ifname, name) = (self.interface.clone(), network.name.clone());
                    (network.may_give(&address_key) && !is_static).then_some(Reported {
                        address_key,
                        ifname,
                        network: name,
                    })
                })
        };
        self.ips
            .iter()
            .flatten()
            .filter_map(|text| parse_address(text).ok())
            .filter_map(reported)
            .collect()
    }
}
