//! Moving a cluster from whereabouts to Leases with pods running, and back.
//!
//! The API server itself keeps the two IPAMs apart (see [`policy`]), so it does not matter when each node's executable
//! is switched, or whether one was forgotten.

mod export;
mod import;
mod migration;
mod policy;
mod snapshot;
mod whereabouts;

use futures_util::{StreamExt, TryStreamExt, stream};

pub use self::import::StaleAddresses;
pub use self::migration::{Migration, Options, ensure_begun};
pub use self::policy::{IpamKind, read_state};
use crate::report::progress;

const CONCURRENT_WRITES: usize = 16;

/// Sends several writes at a time under a progress bar, and stops at the first failure.
async fn send_all<W, E>(
    title: &str,
    writes: &[W],
    send: impl AsyncFn(&W) -> Result<(), E>,
) -> Result<(), E> {
    let progress = progress(title.into(), Some(writes.len() as u64));
    stream::iter(progress.wrap_iter(writes.iter()))
        .map(Ok)
        .try_for_each_concurrent(CONCURRENT_WRITES, |write| send(write))
        .await
}
