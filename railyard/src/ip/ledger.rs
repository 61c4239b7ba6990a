//! The cluster's Leases, with the caller's own credential.

use std::path::Path;
use std::time::Duration;

use addresses::deadline::Deadline;
use addresses::lease::Stored;
use addresses::protocol::Session;
use addresses::store::object::{self, Object};
use addresses::store::{ApiServer, LeaseStore, Query};
use anyhow::Result;
use kube::api::ListParams;
use kube::{Api, Client};

use super::pages;
use super::pf::PfAddress;
use crate::cluster;

/// How long the requests about one address are tried.
const PATIENCE: Duration = Duration::from_secs(30);

/// A Lease, and whose PF has its address if that is why it is excluded.
#[derive(Clone, Debug)]
pub struct Entry {
    pub stored: Stored,
    pub pf: Option<PfAddress>,
}

impl Entry {
    /// None for an object that stands for no address.
    pub fn of(object: Object) -> Option<Self> {
        Some(Self { stored: object::decode(&object)?, pf: PfAddress::of(&object) })
    }

    /// The node of its pod or PF.
    pub fn node(&self) -> Option<&str> {
        let of_pf = self.pf.as_ref().map(|pf| pf.node.as_str());
        self.stored.lease.tenant().map(|tenant| tenant.node.as_str()).or(of_pf)
    }
}

/// The Leases of one namespace.
pub struct Ledger {
    /// Its default namespace is the Leases'.
    pub client: Client,
    pub store: LeaseStore,
}

impl Ledger {
    /// Sends nothing yet.
    pub async fn connect(cluster: &cluster::Options) -> Result<Self> {
        let mut config = cluster.config().await?;
        config.default_namespace.clone_from(&cluster.namespace);
        let url = config.cluster_url.clone();
        let client = cluster::client_of(config)?;
        let store = LeaseStore::new(ApiServer::of_client(client.clone(), url, Path::new("of this command")));
        Ok(Self { client, store })
    }

    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub fn api(&self) -> Api<Object> {
        Api::default_namespaced(self.client.clone())
    }

    /// Requests that are tried again until `deadline`, which is usually [`deadline`].
    pub fn session<'a>(&'a self, deadline: &'a Deadline) -> Session<'a, LeaseStore, Deadline> {
        Session { store: &self.store, patience: deadline }
    }

    /// The matching Leases, by address space and address. A node's include the exclusions of its PFs' addresses.
    pub async fn list(&self, query: &Query) -> Result<Vec<Entry>> {
        let selection = ListParams::default().labels(&object::selector(query));
        let mut entries = pages::list(&self.client, self.api().resource_url(), selection, Entry::of).await?;
        entries.retain(|entry| match query {
            Query::Node(node) => entry.node() == Some(node),
            _ => query.matches(&entry.stored.lease),
        });
        entries.sort_unstable_by(|one, other| one.stored.lease.slot.cmp(&other.stored.lease.slot));
        Ok(entries)
    }
}

/// The time limit for the requests about one address.
pub fn deadline() -> Deadline {
    Deadline::after(PATIENCE)
}
