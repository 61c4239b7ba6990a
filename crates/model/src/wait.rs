//! Waiting for what the kernel or a driver does in its own time.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

const MAX_PAUSE: Duration = Duration::from_millis(20);

/// Polls until something is found; none if `timeout` runs out first. The first poll is at once.
pub async fn until<T>(
    timeout: Duration,
    mut poll: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let deadline = Instant::now() + timeout;
    let mut pause = Duration::from_millis(1);
    loop {
        let is_last = Instant::now() >= deadline;
        let found = poll()?;
        if found.is_some() || is_last {
            return Ok(found);
        }
        sleep(pause).await;
        pause = (pause * 2).min(MAX_PAUSE);
    }
}
