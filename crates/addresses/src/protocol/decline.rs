//! Giving up an address that was free in the store, but that another host on the network answers for.

use std::net::IpAddr;

use anyhow::Result;
use sandbox::Owner;

use super::Allocator;
use super::holder_record::HolderRecord;
use crate::deadline::RetryPolicy;
use crate::lease::{Lease, Stored};
use crate::node::{NodeState, RecordState};
use crate::store::Store;

impl<S: Store, P: RetryPolicy, N: NodeState> Allocator<'_, S, P, N> {
    /// Turns the attachment's Lease of `address` into an exclusion that `expires`, so that its next ADD takes another.
    ///
    /// The caller vouches that the pod has not begun to use any of the attachment's addresses.
    pub async fn decline(
        &self,
        owner: &Owner,
        address: IpAddr,
        reason: &str,
        expires: u64,
    ) -> Result<()> {
        let key = owner.key();
        let _guard = self.node.lock(&key).await?;
        let RecordState::Attached(mut record) = self.node.load(&key)? else {
            return Ok(());
        };
        if let Some(device) = &record.device {
            self.decline_on_device(device, address, reason, expires)
                .await?;
        }
        let Some(reservation) = record
            .reservations
            .iter_mut()
            .find(|reservation| reservation.address_key.address == address)
        else {
            return Ok(());
        };
        let exclusion = Lease::expiring_exclusion(reservation.address_key.clone(), reason, expires);
        // From here on no repair may create the address's Lease again.
        reservation.revision = None;
        record.is_given = false;
        self.node.save(&key, &record)?;
        while let Some(Stored { lease, revision }) =
            self.session.get(&exclusion.address_key).await?
            && record.holds(self.node.identity(), &lease)
            && self.session.replace(&exclusion, &revision).await?.is_none()
        {}
        record.remove(&exclusion.address_key);
        self.node.save(&key, &record)
    }
}
