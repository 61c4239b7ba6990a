//! What the agent knows of its node's Leases. The agent watches none, because of what 5,000 such watches would cost.

use std::collections::BTreeSet;

use addresses::lease::{AddressKey, Stored};
use addresses::store::{Query, object};
use anyhow::{Context, Result};
use kube::api::ListParams;

use crate::cluster::lease_index::LeaseIndex;
use crate::cluster::leases::{LeaseClient, LeaseEntry};

/// The node's Leases, each as it was last read from etcd.
#[derive(Default)]
pub struct OwnLeases {
    entries: Vec<LeaseEntry>,
    has_refreshed: bool,
}

impl OwnLeases {
    /// Finds the Leases of `node` among the addresses that its records and its `index` name.
    ///
    /// A Lease is read only if the index does not vouch for the revision that was read last. So an idle node makes one
    /// request, and without a controller one for each Lease.
    pub async fn refresh(
        &mut self,
        lease_client: &LeaseClient,
        node: &str,
        recorded: BTreeSet<AddressKey>,
        index: Option<&LeaseIndex>,
    ) -> Result<&[LeaseEntry]> {
        let mut address_keys = recorded;
        match index {
            Some(index) => {
                address_keys.extend(index.leases.iter().map(|listed| listed.address_key.clone()))
            }
            None if self.has_refreshed => {
                address_keys.extend(self.stored().map(|own| own.lease.address_key.clone()))
            }
            // No record names the exclusions of PFs, or an imported Lease.
            None => address_keys.extend(list_cached(lease_client, node).await?),
        }
        let mut vouched_for = self.entries.clone();
        vouched_for.retain(|entry| index.is_some_and(|index| index.lists(&entry.stored)));
        if !is_latest_intact(lease_client, &vouched_for).await? {
            vouched_for.clear();
        }
        let mut entries = Vec::new();
        for address_key in &address_keys {
            let known = vouched_for
                .iter()
                .find(|entry| entry.stored.lease.address_key == *address_key);
            let found = match known {
                Some(known) => Some(known.clone()),
                None => lease_client.get(address_key).await?,
            };
            entries.extend(found.filter(|entry| entry.node() == Some(node)));
        }
        self.entries = entries;
        self.has_refreshed = true;
        Ok(&self.entries)
    }

    /// Whether the index lacks one of the Leases, or has another revision of it.
    pub fn is_contradicted_by(&self, index: Option<&LeaseIndex>) -> bool {
        self.stored()
            .any(|own| index.is_none_or(|index| !index.lists(own)))
    }

    /// Whether etcd still has the Leases.
    pub async fn is_intact(&self, lease_client: &LeaseClient) -> Result<bool> {
        is_latest_intact(lease_client, &self.entries).await
    }

    fn stored(&self) -> impl Iterator<Item = &Stored> {
        self.entries.iter().map(|entry| &entry.stored)
    }
}

/// After etcd is restored under a running API server, the server's cache, and so the index, keep what etcd has lost. A
/// restore loses the latest writes, so the Lease that was written last stands for all.
async fn is_latest_intact(lease_client: &LeaseClient, entries: &[LeaseEntry]) -> Result<bool> {
    let version = |entry: &&LeaseEntry| entry.stored.revision.resource_version.parse::<u128>().ok();
    let Some(latest) = entries.iter().max_by_key(version) else {
        return Ok(true);
    };
    let found = lease_client.get(&latest.stored.lease.address_key).await?;
    Ok(found.is_some_and(|found| found.stored == latest.stored))
}

/// The list comes from the server's cache, because every agent of a new installation asks at once.
async fn list_cached(lease_client: &LeaseClient, node: &str) -> Result<Vec<AddressKey>> {
    let selection = ListParams::default()
        .labels(&object::selector(&Query::Node(node.into())))
        .match_any();
    let listed = lease_client
        .api()
        .list(&selection)
        .await
        .context("cannot list the node's Leases")?;
    Ok(listed
        .iter()
        .filter_map(object::decode)
        .map(|stored| stored.lease.address_key)
        .collect())
}
