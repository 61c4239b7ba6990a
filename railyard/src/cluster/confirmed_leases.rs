//! Checking a watch of Leases against etcd. After a restore, a running API server's cache keeps what etcd has lost.

use addresses::lease::Stored;
use anyhow::Result;

use super::leases::{LeaseClient, LeaseEntry};

/// The watched Leases that have been read from etcd once.
#[derive(Default)]
pub struct ConfirmedLeases(Vec<Stored>);

impl ConfirmedLeases {
    /// The `watched` Leases of a node, as etcd has them. If no Lease is new, the check costs one request.
    pub async fn correct(
        &mut self,
        lease_client: &LeaseClient,
        watched: Vec<LeaseEntry>,
    ) -> Result<Vec<LeaseEntry>> {
        self.0
            .retain(|own| watched.iter().any(|entry| entry.stored == *own));
        if !self.is_intact(lease_client).await? {
            self.0.clear();
        }
        let mut entries = Vec::new();
        for entry in watched {
            if self.0.contains(&entry.stored) {
                entries.push(entry);
            } else if let Some(found) = lease_client.get(&entry.stored.lease.address_key).await? {
                if found.stored == entry.stored {
                    self.0.push(found.stored.clone());
                }
                if found.node() == entry.node() {
                    entries.push(found);
                }
            }
        }
        Ok(entries)
    }

    /// A restore loses the latest writes, so the Lease that was written last stands for all.
    pub async fn is_intact(&self, lease_client: &LeaseClient) -> Result<bool> {
        let version = |stored: &&Stored| stored.revision.resource_version.parse::<u128>().ok();
        let Some(latest) = self.0.iter().max_by_key(version) else {
            return Ok(true);
        };
        Ok(lease_client
            .get(&latest.lease.address_key)
            .await?
            .is_some_and(|found| found.stored == *latest))
    }
}
