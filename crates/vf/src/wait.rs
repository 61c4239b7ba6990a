//! Waiting for what the kernel or a driver does in its own time.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use sandbox::Lock;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};

const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// Looks until something is found; none if `patience` runs out first. The first look is at once.
pub async fn until<T>(patience: Duration, mut look: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let deadline = Instant::now() + patience;
    let mut pause = Duration::from_millis(1);
    loop {
        let is_last = Instant::now() >= deadline;
        let found = look()?;
        if found.is_some() || is_last {
            return Ok(found);
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Takes a lock, and says in the log if it has to wait.
pub(crate) async fn for_lock(path: &Path, patience: Duration) -> Result<Lock> {
    if let Some(lock) = Lock::try_acquire(path)? {
        return Ok(lock);
    }
    log::debug!("waiting for {}", path.display());
    Lock::acquire(path, patience).await
}

/// Does `work`, which blocks this thread in the kernel, while the IPAM's process serves `call`.
pub async fn alongside<C, W>(call: impl Future<Output = C>, work: impl Future<Output = W>) -> (C, W) {
    // The call's first turn starts the process, and its second writes the config to it.
    let work = async {
        yield_now().await;
        work.await
    };
    tokio::join!(biased; call, work)
}
