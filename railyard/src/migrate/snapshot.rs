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

use super::whereabouts::{self, IpPool, IpReservation, ObjectKind};
use crate::cluster::holders::PodObject;
use crate::cluster::leases::LeaseClient;
use crate::cluster::nad::networks::{self, Network};
use crate::cluster::pages;

const STATUS: &str = "k8s.v1.cni.cncf.io/network-status";
const REQUEST: &str = "k8s.v1.cni.cncf.io/networks";

pub struct Snapshot {
    pub networks: Vec<Network>,
    pub pools: Vec<IpPool>,
    pub reservations: Vec<IpReservation>,
    pub leases: BTreeMap<AddressKey, Stored>,
    /// The pods that may have a sandbox, by `namespace/name`.
    pub pods: BTreeMap<String, LivePod>,
    nodes: BTreeSet<String>,
}

impl Snapshot {
    pub fn has_whereabouts_addresses(&self) -> bool {
        !self.reservations.is_empty()
            || self
                .pools
                .iter()
                .any(|pool| !pool.spec.allocations.is_empty())
    }

    /// Pods are listed last: a pod exists before its address does, so no new pod's address seems stale.
    pub async fn read(lease_client: &LeaseClient) -> Result<Self> {
        let client = &lease_client.client;
        let networks = networks::list(client).await?;
        let pools = list_objects(client, ObjectKind::IpPool).await?;
        let reservations = list_objects(client, ObjectKind::IpReservation).await?;
        let leases = lease_client
            .list(&Query::All)
            .await?
            .into_iter()
            .map(|entry| (entry.stored.lease.address_key.clone(), entry.stored))
            .collect();
        let pods = pages::list(client, "/api/v1/pods", ListParams::default(), |pod| {
            LivePod::from_object(pod, &networks)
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

    pub fn networks_giving(&self, address_key: &AddressKey) -> impl Iterator<Item = &Network> {
        self.networks
            .iter()
            .filter(|network| network.may_give(address_key))
    }

    /// The holder's pod, unless that has ended.
    pub fn pod_of(&self, pod_holder: &PodHolder) -> Option<&LivePod> {
        let pod = pod_holder.pod.as_ref()?;
        self.pods
            .get(&pod.to_string())
            .filter(|live| [&None, &live.pod.uid, &live.mirrored_uid].contains(&&pod.uid))
    }

    /// A pool's address space, which only its name tells. The name of a node's slice has the node after the space.
    fn space_of<'a>(&self, pool: &'a IpPool) -> Option<&'a str> {
        let prefix = pool.prefix()?;
        if self
            .networks
            .iter()
            .any(|network| network.addressing.space == prefix)
        {
            return Some(prefix);
        }
        let slice = whereabouts::splits(prefix).find(|(_, node)| self.nodes.contains(*node));
        Some(slice.map_or(prefix, |(space, _)| space))
    }

    /// The address of one of a pool's entries.
    pub fn address_key_in(&self, pool: &IpPool, offset: &str) -> Option<AddressKey> {
        Some(AddressKey::new(
            self.space_of(pool)?,
            pool.spec.address_at(offset)?,
        ))
    }

    /// The address of a reservation: the only reading of its name, or else the reading that lies in a known range.
    pub fn address_key_of(&self, reservation: &IpReservation) -> Option<AddressKey> {
        let is_in_a_range = |address_key: &AddressKey| {
            let is_in_pool = |pool: &IpPool| {
                pool.spec
                    .subnet()
                    .is_some_and(|subnet| subnet.contains(address_key.address))
                    && self.space_of(pool) == Some(&address_key.space)
            };
            self.networks_giving(address_key).next().is_some() || self.pools.iter().any(is_in_pool)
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

async fn list_objects<T: DeserializeOwned>(client: &Client, kind: ObjectKind) -> Result<Vec<T>> {
    let api = Api::<DynamicObject>::all_with(client.clone(), &kind.resource());
    pages::list(client, api.resource_url(), ListParams::default(), Some).await
}

pub struct LivePod {
    pub pod: model::Pod,
    mirrored_uid: Option<String>,
    pub node: String,
    pub is_ending: bool,
    /// The networks that the pod asks Multus for, as written.
    pub request: String,
    /// The pod's addresses from the known networks; none until Multus has written the pod's network status.
    pub reported: Option<Vec<Reported>>,
}

impl LivePod {
    fn from_object(object: PodObject, networks: &[Network]) -> Option<Self> {
        if !object.may_have_a_sandbox() {
            return None;
        }
        let mirrored_uid = object.mirrored_uid().cloned();
        let metadata = object.metadata;
        let pod = model::Pod {
            namespace: metadata.namespace?,
            name: metadata.name?,
            uid: metadata.uid,
        };
        let mut annotations = metadata.annotations.unwrap_or_default();
        let statuses = annotations
            .get(STATUS)
            .and_then(|json| serde_json::from_str::<Vec<NetworkStatus>>(json).ok());
        let reported = statuses.map(|all| {
            all.iter()
                .flat_map(|status| status.addresses(&pod.namespace, networks))
                .collect()
        });
        Some(Self {
            pod,
            mirrored_uid,
            node: object.spec.node_name,
            is_ending: metadata.deletion_timestamp.is_some(),
            request: annotations.remove(REQUEST).unwrap_or_default(),
            reported,
        })
    }

    /// Whether the pod reports the address, or has yet to report any.
    pub fn may_have(&self, address_key: &AddressKey) -> bool {
        self.reported.is_none() || self.report_of(address_key).is_some()
    }

    pub fn report_of(&self, address_key: &AddressKey) -> Option<&Reported> {
        self.reported
            .iter()
            .flatten()
            .find(|reported| reported.address_key == *address_key)
    }
}

pub struct Reported {
    pub address_key: AddressKey,
    pub ifname: String,
    /// The `name` in the network's config.
    pub network: String,
}

/// One entry of a pod's `network-status` annotation.
#[derive(Default, Deserialize)]
#[serde(default)]
struct NetworkStatus {
    name: String,
    interface: String,
    ips: Option<Vec<String>>,
}

impl NetworkStatus {
    fn addresses(&self, namespace: &str, networks: &[Network]) -> Vec<Reported> {
        // Older releases of Multus leave the namespace out.
        let definition = if self.name.contains('/') {
            self.name.clone()
        } else {
            format!("{namespace}/{}", self.name)
        };
        let reported = |address| {
            networks.iter().find_map(|network| {
                let addressing = &network.addressing;
                let address_key = AddressKey::new(&addressing.space, address);
                let is_allocated = network.definition == definition
                    && network.may_give(&address_key)
                    && addressing
                        .statics
                        .iter()
                        .all(|ip| ip.address.ip() != address);
                is_allocated.then(|| Reported {
                    address_key,
                    ifname: self.interface.clone(),
                    network: network.name.clone(),
                })
            })
        };
        self.ips
            .iter()
            .flatten()
            .filter_map(|text| reported(parse_address(text).ok()?))
            .collect()
    }
}
