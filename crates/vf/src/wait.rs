//! Waiting for what the kernel or a driver does in its own time.

use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use model::{ErrorKind, WithKind};
use netlink::{Errno, errno_of};
use sandbox::Lock;
use tokio::task::yield_now;
use tokio::time::Instant;

pub(crate) use model::wait::until;

const MAX_PAUSE: Duration = Duration::from_millis(20);
/// Intel's drivers reset a VF after some settings, and refuse most requests until that is over.
const RESET_TIMEOUT: Duration = Duration::from_secs(5);

/// Repeats a request for as long as the driver is resetting the VF. A link that it has detached meanwhile is `ENODEV`.
pub(crate) fn through_reset<T>(mut request: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + RESET_TIMEOUT;
    loop {
        let outcome = request();
        if !matches!(
            outcome.as_ref().err().and_then(errno_of),
            Some(Errno::EBUSY | Errno::EAGAIN | Errno::ENODEV)
        ) {
            return outcome;
        }
        if Instant::now() >= deadline {
            let seconds = RESET_TIMEOUT.as_secs();
            let explain = |error| {
                anyhow::anyhow!("{error:#}, for {seconds} s: see the kernel's log, and try again")
            };
            return outcome.map_err(explain).with_kind(ErrorKind::TryLater);
        }
        thread::sleep(MAX_PAUSE);
    }
}

/// Takes a lock, and says in the log if it has to wait.
pub(crate) async fn for_lock(path: &Path, timeout: Duration) -> Result<Lock> {
    if let Some(lock) = Lock::try_acquire(path)? {
        return Ok(lock);
    }
    log::debug!("waiting for {}", path.display());
    Lock::acquire(path, timeout).await
}

/// Does `work`, which blocks this thread in the kernel, while the IPAM's process serves `call`.
pub async fn alongside<C, W>(
    call: impl Future<Output = C>,
    work: impl Future<Output = W>,
) -> (C, W) {
    // The call's first turn starts the process, and its second writes the config to it.
    let work = async {
        yield_now().await;
        work.await
    };
    tokio::join!(biased; call, work)
}
