//! Labelling the Node with its RDMA hardware, its ToRs and its switches, for scheduling.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::net::IpAddr;
use std::sync::Arc;

use addresses::node::{Identity, LabelCache, Labels, Switches};
use addresses::protocol::end_confirmations;
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use netlink::{Rdma, RdmaMode};
use serde_json::{Map, Value, json};
use tokio::sync::watch::Receiver;
use topology::PciAddress;
use vf::{ClusterAddresses, HostDevices};

use crate::agent::context::{Agent, OwnNode};
use crate::agent::rail_ports::RailFacts;
use crate::agent::switch_labels::{self, SwitchLabels};
use crate::cluster::runner::Task;
use crate::cluster::watch::WatchCache;
use crate::host::inventory::{self, Inventory, Kind};
use crate::host::placement::Placements;
use crate::resources::config::Name;
use crate::resources::offer::Resources;
use crate::resources::tors;

/// With those of each rail, all of the labels that the agent sets and removes. The chart's admission policy names them too.
const OWN: [&str; 5] = [
    "railyard.cni/sriov",
    "railyard.cni/rdma",
    "railyard.cni/rdma-mode",
    "railyard.cni/link-layer",
    "railyard.cni/leaf-group",
];
const RAIL_PREFIXES: [&str; 2] = [tors::LABEL_PREFIX, switch_labels::LABEL_PREFIX];

/// What is kept of the Node.
#[derive(Clone, PartialEq)]
struct NodeMetadata {
    uid: Option<String>,
    labels: Labels,
    addresses: Vec<IpAddr>,
}

/// This task also finds each PF's ToR for the device plugin, with or without labelling.
pub struct NodeLabels {
    own_node: WatchCache<Node, NodeMetadata>,
    /// The Node at the last run.
    present: Option<NodeMetadata>,
    /// The UID that the Node had when the devices' confirmations were last ended.
    registration: Option<String>,
    /// The API server's addresses, once they are known.
    api_server: Option<Vec<IpAddr>>,
    inventory: Arc<Inventory>,
    switches: Receiver<Arc<Switches>>,
    is_labelling: bool,
    /// Whether the last run came before the device plugin had found the resources.
    lacked_resources: bool,
}

impl NodeLabels {
    pub fn new(agent: &Agent, is_labelling: bool) -> Self {
        let escaped = agent
            .node_name
            .replace('\\', "\\\\")
            .replace(',', "\\,")
            .replace('=', "\\=");
        let only_own = Config::default()
            .fields(&format!("metadata.name={escaped}"))
            .any_semantic();
        let own_node = WatchCache::new(Api::all(agent.client.clone()), only_own, |node: Node| {
            let addresses = node
                .status
                .and_then(|status| status.addresses)
                .unwrap_or_default();
            Some(NodeMetadata {
                addresses: addresses
                    .iter()
                    .filter_map(|own| own.address.parse().ok())
                    .collect(),
                uid: node.metadata.uid,
                labels: node.metadata.labels.unwrap_or_default(),
            })
        });
        Self {
            own_node,
            present: None,
            registration: None,
            api_server: None,
            inventory: Arc::default(),
            switches: agent.shared.switches.subscribe(),
            is_labelling,
            lacked_resources: false,
        }
    }

    fn wanted(
        &self,
        node: &HostDevices,
        tors: &Placements,
        switches: &SwitchLabels,
        resources: &Resources,
    ) -> Result<Labels> {
        let rdma = node.host.rdma.as_ref();
        let devices = rdma.map_or(Ok(Vec::new()), Rdma::devices)?;
        let functions = || self.inventory.functions.values();
        // In exclusive mode the host may see no RDMA device, since all can be in pods.
        let is_infiniband: BTreeSet<bool> = functions()
            .filter(|function| function.has_rdma)
            .map(|function| function.pf.is_infiniband)
            .chain(
                devices
                    .iter()
                    .map(|device| device.protocol.as_deref() == Some("ib")),
            )
            .collect();
        let link_layer = match Vec::from_iter(is_infiniband)[..] {
            [] => None,
            [true] => Some("infiniband"),
            [false] => Some("ethernet"),
            _ => Some("mixed"),
        };
        let mode = link_layer.and(rdma).map(Rdma::mode).transpose()?;
        let has_vfs = functions().any(|function| function.kind == Kind::Vf);
        // In the order of `OWN`.
        let values = [
            has_vfs.then_some("true"),
            link_layer.and(Some("true")),
            mode.map(|mode| {
                if mode == RdmaMode::Shared {
                    "shared"
                } else {
                    "exclusive"
                }
            }),
            link_layer,
            switches.leaf_group.as_deref(),
        ];
        let own = OWN
            .into_iter()
            .zip(values)
            .filter_map(|(key, value)| Some((key.to_owned(), value?.to_owned())));
        let tors = tors
            .iter()
            .filter_map(|(&pf, placement)| Some((pf, placement.tor.clone()?)));
        let of_tors = self
            .by_rail(&tors.collect(), resources)
            .filter_map(|(rail, tor)| tors::label(&rail, &tor));
        let of_switches = self
            .by_rail(&switches.by_pf, resources)
            .filter_map(|(rail, switch)| {
                Some((
                    format!(
                        "{}{}",
                        switch_labels::LABEL_PREFIX,
                        Name::nearest_to(&rail)?.0
                    ),
                    switch,
                ))
            });
        Ok(own.chain(of_tors).chain(of_switches).collect())
    }

    /// The PFs' values, by the names of their rails. A rail is a resource whose PFs have one value, or else a PF.
    fn by_rail(
        &self,
        values: &BTreeMap<PciAddress, String>,
        resources: &Resources,
    ) -> impl Iterator<Item = (String, String)> + use<'_> {
        let mut rails = Vec::new();
        let mut unnamed = values.clone();
        for (name, resource) in resources {
            let own: BTreeSet<_> = resource
                .offers()
                .map(|offer| values.get(&offer.pf))
                .collect();
            if let [Some(value)] = Vec::from_iter(own)[..] {
                rails.push((name.without_prefix().to_owned(), value.clone()));
                unnamed.retain(|pf, _| resource.offers().all(|offer| offer.pf != *pf));
            }
        }
        let pfs = unnamed
            .into_iter()
            .filter_map(|(pf, value)| Some((self.inventory.pfs.get(&pf)?.name(), value)));
        pfs.chain(rails)
    }

    /// Tells the plugins which addresses no whole NIC may take away from the host.
    async fn keep_cluster_addresses(&mut self, agent: &Agent) -> Result<()> {
        let Some(present) = &self.present else {
            return Ok(());
        };
        let mut lookup = Ok(());
        if self.api_server.is_none() {
            let found = agent.lease_client.server_addresses().await;
            lookup = found.map(|addresses| self.api_server = Some(addresses));
        }
        let addresses = ClusterAddresses {
            node: present.addresses.clone(),
            api_server: self.api_server.clone().unwrap_or_default(),
        };
        addresses.keep(&agent.node.data_dir).and(lookup)
    }

    /// A Node that was deleted may have lost its devices' Leases. The first run cannot tell whether it was.
    async fn note_registration(&mut self, agent: &Agent) -> Result<()> {
        let uid = self.present.as_ref().and_then(|node| node.uid.clone());
        if uid != self.registration {
            end_confirmations(&agent.node.ipam_records(&agent.node_name)?).await?;
            self.registration = uid;
        }
        Ok(())
    }
}

impl Task<Agent> for NodeLabels {
    const NAME: &str = "node-labels";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        self.lacked_resources = false;
        self.present = self.own_node.read(|nodes| nodes.next().cloned()).await?;
        // A faulty disk must not keep the ToRs from being found.
        let noted = self.note_registration(agent).await;
        if let Err(error) = self.keep_cluster_addresses(agent).await {
            log::warn!(
                "the addresses of the Node and the API server are not kept for the plugins: {error:#}"
            );
        }
        let present = self.present.clone().map(|node| node.labels);
        // Before the links are read, so that none is older than what was heard on it.
        let switches = self.switches.borrow_and_update().clone();
        let node = HostDevices::open()?;
        let data_dir = &agent.node.data_dir;
        if let Some(present) = &present {
            LabelCache::correct(
                data_dir,
                &Identity::for_this_machine(agent.node_name.clone())?,
                present,
            )?;
        }
        self.inventory = Arc::new(inventory::refresh(
            &self.inventory,
            &node,
            &Placements::new(),
        )?);
        let own_node = present.clone().map(|labels| OwnNode {
            uid: self.present.as_ref().and_then(|node| node.uid.clone()),
            labels,
            inventory: Arc::clone(&self.inventory),
        });
        agent.shared.own_node.send_replace(own_node.map(Arc::new));
        let nads = agent.read_nads().await?;
        // The file says which ToRs are remembered, since an operator may delete it. It lacks some of their fields.
        let mut earlier = tors::last_found(data_dir);
        for (pf, placement) in agent.shared.tors.borrow().iter().flatten() {
            earlier
                .entry(*pf)
                .and_modify(|stored| stored.clone_from(placement));
        }
        let tors = tors::find(
            &self.inventory,
            &agent.node_name,
            &present.clone().unwrap_or_default(),
            &self.inventory.heard(&switches)?,
            &nads,
            &earlier,
        );
        if let Err(error) = tors::keep(data_dir, &tors) {
            log::warn!("the PFs' ToRs are not kept for a restart: {error:#}");
        }
        agent.shared.tors.send_replace(Some(tors.clone()));
        // A rail is named after its resource, so labelling waits for the resources.
        let resources = agent.shared.resources.borrow().clone();
        self.lacked_resources = resources.is_none();
        let Some(resources) = resources else {
            return noted;
        };
        let facts = RailFacts {
            inventory: &self.inventory,
            tors: &tors,
            resources: &resources,
            switches: &switches,
        };
        let switch_labels = Arc::new(SwitchLabels::new(&facts.rails(), &switches));
        agent
            .shared
            .switch_labels
            .send_replace(Arc::clone(&switch_labels));
        if self.is_labelling
            && let Some(present) = present
        {
            let wanted = self.wanted(&node, &tors, &switch_labels, &resources)?;
            apply(&agent.client, &agent.node_name, changes(&present, &wanted)).await?;
        }
        noted
    }

    /// A changed label or switch may choose other ToRs for the node.
    async fn until_due(&mut self, agent: &Agent) {
        let mut resources = agent.shared.resources.subscribe();
        tokio::select! {
            true = self.own_node.until(|nodes| nodes.next() != self.present.as_ref()) => {}
            _ = resources.wait_for(Option::is_some), if self.lacked_resources => {}
            Ok(()) = self.switches.changed() => {}
            else => pending().await,
        }
    }
}

pub async fn apply(client: &Client, node: &str, changes: Map<String, Value>) -> Result<()> {
    if !changes.is_empty() {
        let patch = Patch::Merge(json!({"metadata": {"labels": changes}}));
        let patched = Api::<Node>::all(client.clone())
            .patch_metadata(node, &PatchParams::default(), &patch)
            .await;
        patched.context(
            "cannot label the Node (apply this release's chart, or pass --no-node-labels)",
        )?;
    }
    Ok(())
}

/// A patch from the `present` labels to the `wanted` ones, which touches only Railyard's.
pub fn changes(present: &Labels, wanted: &Labels) -> Map<String, Value> {
    present
        .keys()
        .filter(|key| {
            OWN.contains(&key.as_str())
                || RAIL_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
        })
        .chain(wanted.keys())
        .filter(|key| present.get(*key) != wanted.get(*key))
        .map(|key| (key.clone(), json!(wanted.get(key))))
        .collect()
}
