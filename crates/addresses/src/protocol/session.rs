//! A store's requests, tried until they are answered or time is up.

use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use model::ErrorKind;

use crate::deadline::RetryPolicy;
use crate::lease::{AddressKey, Lease, Revision, Stored};
use crate::set::Span;
use crate::store::{Answer, Deletion, Fault, Query, Store};

/// A store with a retry policy.
pub struct Session<'a, S, P> {
    /// The store.
    pub store: &'a S,
    /// How long to wait for the store.
    pub retry_policy: &'a P,
}

/// Sends a request to `peer` until `peer` answers or time is up.
pub async fn retry<T, F: Future<Output = Answer<T>>>(
    peer: &impl Display,
    retry_policy: &impl RetryPolicy,
    request: impl Fn() -> F,
) -> Result<T> {
    let mut is_in_doubt = false;
    retry_noting_doubt(peer, retry_policy, &mut is_in_doubt, request).await
}

/// Like [`retry`], and sets `is_in_doubt` if a try may have taken effect unseen, or may do so later.
async fn retry_noting_doubt<T, F: Future<Output = Answer<T>>>(
    peer: &impl Display,
    retry_policy: &impl RetryPolicy,
    is_in_doubt: &mut bool,
    request: impl Fn() -> F,
) -> Result<T> {
    loop {
        let (why, retry_after, kind) = match retry_policy.limit(request()).await {
            Ok(answer) => return Ok(answer),
            Err(Fault::Refused(error)) => return Err(error),
            Err(Fault::NotDone {
                why,
                retry_after,
                kind,
            }) => (why, retry_after, kind),
            Err(Fault::Unclear(why)) => {
                *is_in_doubt = true;
                (why, Duration::ZERO, ErrorKind::TryLater)
            }
        };
        log::debug!("{peer}: {why}");
        if !retry_policy.pause(retry_after).await {
            return Err(kind.error(format_args!(
                "gave up on {peer}: {why}. Check that it is up and not overloaded, then try again"
            )));
        }
    }
}

impl<S: Store, P: RetryPolicy> Session<'_, S, P> {
    /// [`Store::create`]. The Lease that is in the way may come from an earlier try of this call.
    pub async fn create(&self, lease: &Lease) -> Result<Option<Revision>> {
        retry(self.store, self.retry_policy, || self.store.create(lease)).await
    }

    /// [`Store::create`]. If `is_in_doubt` is set afterwards, the Lease that is in the way may be the caller's own.
    pub(super) async fn create_noting_doubt(
        &self,
        lease: &Lease,
        is_in_doubt: &mut bool,
    ) -> Result<Option<Revision>> {
        retry_noting_doubt(self.store, self.retry_policy, is_in_doubt, || {
            self.store.create(lease)
        })
        .await
    }

    /// [`Store::get`].
    pub async fn get(&self, address_key: &AddressKey) -> Result<Option<Stored>> {
        retry(self.store, self.retry_policy, || {
            self.store.get(address_key)
        })
        .await
    }

    /// [`Store::replace`]. A conflict may come from an earlier try of this call.
    pub async fn replace(&self, lease: &Lease, revision: &Revision) -> Result<Option<Revision>> {
        retry(self.store, self.retry_policy, || {
            self.store.replace(lease, revision)
        })
        .await
    }

    /// [`Store::delete`].
    pub async fn delete(&self, address_key: &AddressKey, revision: &Revision) -> Result<Deletion> {
        retry(self.store, self.retry_policy, || {
            self.store.delete(address_key, revision)
        })
        .await
    }

    /// [`Store::list`].
    pub async fn list(&self, query: &Query) -> Result<Vec<Stored>> {
        retry(self.store, self.retry_policy, || self.store.list(query)).await
    }

    /// [`Store::list_cached`], unless the store gives none, as behind a proxy that knows no tables. A 429 is waited out.
    pub async fn list_cached(&self, space: &str, span: Span) -> Result<Option<Vec<IpAddr>>> {
        let request = || async {
            match self.store.list_cached(space, span).await {
                Err(Fault::Refused(_) | Fault::Unclear(_)) => Ok(None),
                answer => answer.map(Some),
            }
        };
        retry(self.store, self.retry_policy, request).await
    }

    /// Deletes the address's Lease if `may_delete` accepts it. Otherwise returns the Lease that stays.
    ///
    /// `approved` is a revision for which the answer is already known, and saves reading the Lease.
    pub async fn delete_if(
        &self,
        address_key: &AddressKey,
        mut approved: Option<Revision>,
        may_delete: impl Fn(&Lease) -> bool,
    ) -> Result<Option<Lease>> {
        loop {
            if let Some(revision) = &approved
                && self.delete(address_key, revision).await? != Deletion::Changed
            {
                return Ok(None);
            }
            match self.get(address_key).await? {
                Some(stored) if may_delete(&stored.lease) => approved = Some(stored.revision),
                other => return Ok(other.map(|stored| stored.lease)),
            }
        }
    }
}
