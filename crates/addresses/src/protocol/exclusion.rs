//! Keeping addresses from pods while the cluster runs.
//!
//! An exclusion is a Lease of the same name as an allocation, so exactly one of the two is created.

use anyhow::{Result, ensure};

use super::Session;
use crate::deadline::RetryPolicy;
use crate::lease::{AddressKey, Lease, Stored};
use crate::set::Span;
use crate::store::Store;

/// Each address is an object, so more than this belongs in a config's `exclude`.
pub const MAX_EXCLUDED_AT_ONCE: u128 = 1024;

/// The outcome of adding or removing exclusions.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Exclusion {
    /// The Leases that are not exclusions, and so were left alone.
    pub in_use: Vec<Lease>,
}

impl<S: Store, P: RetryPolicy> Session<'_, S, P> {
    /// Holds each free address of `span` as excluded, and asks for those of devices. Can be repeated, also after a failure.
    pub async fn exclude(&self, space: &str, span: Span, reason: &str) -> Result<Exclusion> {
        let mut in_use = Vec::new();
        for address_key in address_keys(space, span)? {
            let other = self
                .exclude_one(Lease::exclusion(address_key.clone(), reason))
                .await?;
            if other.as_ref().and_then(Lease::device_holder).is_some() {
                self.set_pending_exclusion(&address_key, Some(reason))
                    .await?;
            }
            in_use.extend(other);
        }
        Ok(Exclusion { in_use })
    }

    /// Returns the Lease that is in the way, if any.
    async fn exclude_one(&self, exclusion: Lease) -> Result<Option<Lease>> {
        while self.create(&exclusion).await?.is_none() {
            let Some(Stored { lease, revision }) = self.get(&exclusion.address_key).await? else {
                continue;
            };
            if !lease.is_exclusion() {
                return Ok(Some(lease));
            }
            // The DELETE of an earlier `unexclude` may still be on its way.
            let mut adopted = lease.adopted();
            if adopted.expires.take().is_some() {
                adopted.holder = exclusion.holder.clone();
            }
            if self.replace(&adopted, &revision).await?.is_some() {
                break;
            }
        }
        Ok(None)
    }

    /// Asks a device's node to exclude the address once no pod uses it, or withdraws that request.
    async fn set_pending_exclusion(
        &self,
        address_key: &AddressKey,
        reason: Option<&str>,
    ) -> Result<()> {
        while let Some(Stored {
            mut lease,
            revision,
        }) = self.get(address_key).await?
            && lease.device_holder().is_some()
            && lease.pending_exclusion.as_deref() != reason
        {
            lease.pending_exclusion = reason.map(str::to_owned);
            if self.replace(&lease, &revision).await?.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Deletes the exclusions in `span` and no other Lease, and withdraws those that are pending.
    pub async fn unexclude(&self, space: &str, span: Span) -> Result<Exclusion> {
        let mut in_use = Vec::new();
        for address_key in address_keys(space, span)? {
            let other = self
                .delete_if(&address_key, None, Lease::is_exclusion)
                .await?;
            if other
                .as_ref()
                .is_some_and(|lease| lease.pending_exclusion.is_some())
            {
                self.set_pending_exclusion(&address_key, None).await?;
            }
            in_use.extend(other);
        }
        Ok(Exclusion { in_use })
    }
}

fn address_keys(space: &str, span: Span) -> Result<impl Iterator<Item = AddressKey>> {
    ensure!(
        span.size() <= MAX_EXCLUDED_AT_ONCE,
        "{span} has more than {MAX_EXCLUDED_AT_ONCE} addresses: list it under ipam.exclude in the config instead"
    );
    Ok(span
        .addresses()
        .map(move |address| AddressKey::new(space, address)))
}
