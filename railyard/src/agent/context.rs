//! What the agent's tasks share.

use std::sync::Arc;
use std::time::Duration;

use addresses::node::{Labels, Switches};
use anyhow::Result;
use kube::Client;
use tokio::sync::Mutex;
use tokio::sync::watch::Sender;

use super::metrics::Metrics;
use super::switch_labels::SwitchLabels;
use crate::cluster::credential::Issuer;
use crate::cluster::events::Events;
use crate::cluster::leases::LeaseClient;
use crate::cluster::nad::cache::NadCache;
use crate::cluster::nad::dra::ClaimNetwork;
use crate::cluster::nad::networks::NadNetworks;
use crate::cluster::runner::Shutdown;
use crate::fabric::report::{NodeReport, Port};
use crate::host::device_holders::Holders;
use crate::host::inventory::Inventory;
use crate::host::node;
use crate::host::placement::Placements;
use crate::resources::offer::Resources;

/// The context of every task. Unlike a task's own state, the context outlives a task's panic.
pub struct Agent {
    pub client: Client,
    pub lease_client: LeaseClient,
    pub issuer: Issuer,
    /// The cluster's NADs, from one watch that serves every task.
    pub nads: Mutex<NadCache>,
    pub interval: Duration,
    pub node_name: String,
    pub node: node::Options,
    pub metrics: Metrics,
    pub shared: SharedState,
    pub shutdown: Shutdown,
}

impl Agent {
    pub async fn read_nads(&self) -> Result<Vec<NadNetworks>> {
        self.nads.lock().await.read().await
    }

    pub async fn read_claim_networks(&self) -> Result<Vec<ClaimNetwork>> {
        self.nads.lock().await.read_claim_networks().await
    }

    pub fn events(&self) -> Events {
        Events::new(&self.client, "railyard.cni/agent", &self.node_name)
    }
}

/// This node's Node, and its hardware.
pub struct OwnNode {
    pub uid: Option<String>,
    pub labels: Labels,
    pub inventory: Arc<Inventory>,
}

/// What tasks tell each other. A borrow blocks the writer, so a reader takes a copy before any slow work.
#[derive(Default)]
pub struct SharedState {
    /// From `node-labels`; none until first read, and while the Node does not exist.
    pub own_node: Sender<Option<Arc<OwnNode>>>,
    /// The PFs' ToRs, from `node-labels`; none until first found.
    pub tors: Sender<Option<Placements>>,
    /// What is heard on the PFs, from `lldp`, which announces only a change of their switches.
    pub switches: Sender<Arc<Switches>>,
    /// The rails' switches as labels and attributes name them, from `node-labels`.
    pub switch_labels: Sender<Arc<SwitchLabels>>,
    /// The rails' ports, from `rail-probe`; none until first found.
    pub ports: Sender<Option<Vec<Port>>>,
    /// What the cluster holds of those ports, from `port-report`; none until it has first been asked.
    pub report: Sender<Option<Arc<NodeReport>>>,
    /// The node's resources, from `device-plugin`; none until first found.
    pub resources: Sender<Option<Arc<Resources>>>,
    /// What those resources were found in.
    pub inventory: Sender<Arc<Inventory>>,
    /// Whether the node gives out its devices by DRA, from `device-plugin`; none until that and the holders are known.
    pub uses_dra: Sender<Option<bool>>,
    /// Which pod has which device, as the kubelet last told `device-plugin`.
    pub holders: Sender<Arc<Holders>>,
    /// True until `prepare` has had its first try, before which nothing is offered.
    pub is_preparing: Sender<bool>,
    /// Set by `credential` at each renewal, and cleared by `calls` when the API server refuses a plugin.
    pub is_credential_trusted: Sender<bool>,
    /// Held by `uverbs` while it rebinds spare VFs, and by each Allocate, which must not read a VF's files just then.
    /// A claim is recorded under it too, so that no Allocate gives out the same VF.
    pub renumbering: Arc<Mutex<()>>,
}

impl SharedState {
    /// Empty until the resources have been found.
    pub fn resources(&self) -> Arc<Resources> {
        self.resources.borrow().clone().unwrap_or_default()
    }

    pub fn switches(&self) -> Arc<Switches> {
        self.switches.borrow().clone()
    }

    pub fn holders(&self) -> Arc<Holders> {
        self.holders.borrow().clone()
    }
}
