//! Keeping addresses from pods while the cluster runs.
//!
//! An exclusion is a Lease of the same name as an allocation, so exactly one of the two is created.

use anyhow::{Result, ensure};

use super::Session;
use crate::deadline::Patience;
use crate::lease::{Holder, Lease, Slot};
use crate::set::Span;
use crate::store::Store;

/// Each address is an object, so more than this belongs in a config's `exclude`.
pub const MOST_EXCLUDED_AT_ONCE: u128 = 1024;

/// What came of excluding some addresses, or of the reverse.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Exclusion {
    /// The Leases of others, which stay as they are. Every other address is now as it was asked to be.
    pub in_use: Vec<Lease>,
}

impl<S: Store, P: Patience> Session<'_, S, P> {
    /// Holds each free address of `span` as excluded. Can be repeated, also after a failure.
    pub async fn exclude(&self, space: &str, span: Span, reason: &str) -> Result<Exclusion> {
        let mut in_use = Vec::new();
        for slot in slots(space, span)? {
            let lease = Lease::new(slot, Holder::Excluded { reason: reason.to_owned() });
            while self.create(&lease, &mut false).await?.is_none() {
                if let Some(stored) = self.get(&lease.slot).await? {
                    in_use.extend(Some(stored.lease).filter(|lease| !is_exclusion(lease)));
                    break;
                }
            }
        }
        Ok(Exclusion { in_use })
    }

    /// Deletes the exclusions in `span`, and no other Lease.
    pub async fn unexclude(&self, space: &str, span: Span) -> Result<Exclusion> {
        let mut in_use = Vec::new();
        for slot in slots(space, span)? {
            in_use.extend(self.delete_if(&slot, None, is_exclusion).await?);
        }
        Ok(Exclusion { in_use })
    }
}

fn is_exclusion(lease: &Lease) -> bool {
    matches!(lease.holder, Holder::Excluded { .. })
}

fn slots(space: &str, span: Span) -> Result<impl Iterator<Item = Slot>> {
    ensure!(
        span.size() <= MOST_EXCLUDED_AT_ONCE,
        "{span} has more than {MOST_EXCLUDED_AT_ONCE} addresses: list it under ipam.exclude in the config instead"
    );
    Ok(span.addresses().map(move |address| Slot::new(space, address)))
}
