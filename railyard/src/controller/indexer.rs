//! Keeping each node's [`LeaseIndex`] true, which is how an agent learns that a Lease has vanished.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::watcher::Config;
use kube::{Api, Resource};

use super::context::Controller;
use crate::cluster::lease_index::{self, IndexedLease, LeaseIndex};
use crate::cluster::runner::Task;
use crate::cluster::watch::WatchCache;

/// The controller's service account, which owns the indexes so that they go with the chart.
const ACCOUNT: &str = "railyard-controller";
const CONCURRENT_WRITES: usize = 8;

pub struct Indexer {
    config_maps: Api<ConfigMap>,
    written: WatchCache<ConfigMap, LeaseIndex>,
}

impl Indexer {
    pub fn new(controller: &Controller) -> Self {
        let config_maps = Api::default_namespaced(controller.lease_client.client.clone());
        let indexes = Config::default().labels(lease_index::LABEL);
        Self {
            written: WatchCache::new(config_maps.clone(), indexes, LeaseIndex::from_object),
            config_maps,
        }
    }

    /// The indexes that differ from the Leases. An index without Leases is to be deleted.
    async fn changes(&mut self, controller: &Controller) -> Result<Vec<LeaseIndex>> {
        let mut wanted = BTreeMap::<String, Vec<IndexedLease>>::new();
        controller
            .read_leases(|leases| {
                for lease in leases {
                    if let Some(node) = lease.node.as_deref() {
                        wanted.entry(node.into()).or_default().push(IndexedLease {
                            address_key: lease.taken.address_key.clone(),
                            resource_version: lease.resource_version.to_string(),
                        });
                    }
                }
            })
            .await?;
        self.written
            .read(|indexes| {
                for index in indexes {
                    if *wanted.entry(index.node.clone()).or_default() == index.leases {
                        wanted.remove(&index.node);
                    }
                }
            })
            .await?;
        Ok(wanted
            .into_iter()
            .map(|(node, leases)| LeaseIndex { node, leases })
            .collect())
    }

    async fn write(&self, index: &LeaseIndex, owner: Option<&OwnerReference>) -> Result<()> {
        let name = LeaseIndex::name_for(&index.node);
        let written = if index.leases.is_empty() {
            match self
                .config_maps
                .delete(&name, &DeleteParams::default())
                .await
            {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                deleted => deleted.map(drop),
            }
        } else {
            let mut object = index.to_object();
            object.metadata.owner_references = owner.map(|owner| vec![owner.clone()]);
            let parameters = PatchParams::apply(ACCOUNT).force();
            self.config_maps
                .patch(&name, &parameters, &Patch::Apply(object))
                .await
                .map(drop)
        };
        written
            .with_context(|| format!("cannot write the ConfigMap {name}, for node {}", index.node))
    }
}

impl Task<Controller> for Indexer {
    const NAME: &str = "lease-index";
    // Long enough that one write usually covers all of a pod's rails.
    const MAX_PAUSE: Duration = Duration::from_secs(5);

    async fn run(&mut self, controller: &Controller) -> Result<()> {
        let changes = self.changes(controller).await?;
        if changes.is_empty() {
            return Ok(());
        }
        let accounts =
            Api::<ServiceAccount>::default_namespaced(controller.lease_client.client.clone());
        let account = accounts
            .get_opt(ACCOUNT)
            .await
            .with_context(|| format!("cannot read the service account {ACCOUNT}"))?;
        let owner = account.and_then(|account| account.owner_ref(&()));
        let mut writes = stream::iter(&changes)
            .map(|index| self.write(index, owner.as_ref()))
            .buffer_unordered(CONCURRENT_WRITES);
        // One node's failure must not keep the others from being told. An outage would repeat it for each.
        let mut first_failure = Ok(());
        while let Some(written) = writes.next().await {
            first_failure = first_failure.and(written);
        }
        first_failure
    }
}
