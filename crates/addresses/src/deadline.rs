//! How long a store is waited for. Time decides only when to give up, never who holds an address.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::store::{Answer, Fault};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// The protocol's only notion of time.
#[allow(async_fn_in_trait, reason = "callers run on one thread")]
pub trait RetryPolicy {
    /// Waits for one answer, or returns [`Fault::Unclear`]. Once time is up, the request is not sent.
    async fn limit<T>(&self, request: impl Future<Output = Answer<T>>) -> Answer<T>;

    /// Waits before another try, for `at_least` this long. Returns false at once if no time is left for a try.
    async fn pause(&self, at_least: Duration) -> bool;

    /// Makes available the time that was kept back for undoing a failed ADD.
    fn start_undo(&self);
}

/// A retry policy with a time limit, and pauses that double.
#[derive(Debug)]
pub struct Deadline {
    total: Duration,
    try_timeout: Duration,
    may_retry: bool,
    end: Instant,
    reserve: Cell<Duration>,
    next_pause: Cell<Duration>,
}

impl Deadline {
    /// Ends `total` from now.
    pub fn after(total: Duration) -> Self {
        Self {
            total,
            // Long enough not to add to the load of a slow server, and short enough to try a second connection.
            try_timeout: total / 2,
            may_retry: true,
            end: Instant::now() + total,
            reserve: Cell::default(),
            next_pause: Cell::new(FIRST_PAUSE),
        }
    }

    /// Like [`Self::after`], for a time so short that one request may use all of it.
    pub fn brief(total: Duration) -> Self {
        Self {
            try_timeout: total,
            ..Self::after(total)
        }
    }

    /// Like [`Self::brief`], with no second try.
    pub fn one_try(total: Duration) -> Self {
        Self {
            may_retry: false,
            ..Self::brief(total)
        }
    }

    /// Like [`Self::after`], with the last quarter kept for [`RetryPolicy::start_undo`].
    pub fn with_time_to_undo(total: Duration) -> Self {
        Self {
            reserve: Cell::new(total / 4),
            ..Self::after(total)
        }
    }

    /// The time that remains.
    pub fn left(&self) -> Duration {
        self.end
            .saturating_duration_since(Instant::now())
            .saturating_sub(self.reserve.get())
    }
}

impl RetryPolicy for Deadline {
    async fn limit<T>(&self, request: impl Future<Output = Answer<T>>) -> Answer<T> {
        let wait = self.left().min(self.try_timeout);
        if wait.is_zero() {
            return Err(Fault::not_done(format!(
                "the time limit of {} ms is used up",
                self.total.as_millis()
            )));
        }
        let unanswered = |_| {
            Err(Fault::Unclear(format!(
                "no answer in {} ms",
                wait.as_millis()
            )))
        };
        timeout(wait, request).await.unwrap_or_else(unanswered)
    }

    async fn pause(&self, at_least: Duration) -> bool {
        let pause = self.next_pause.get();
        self.next_pause.set((pause * 2).min(MAX_PAUSE));
        // The random part keeps a job's pods from all coming back at once.
        let pause = at_least + pause.mul_f64(0.5 + fastrand::f64() / 2.0);
        let has_time = self.may_retry && pause < self.left();
        if has_time {
            sleep(pause).await;
        }
        has_time
    }

    fn start_undo(&self) {
        self.reserve.take();
        self.next_pause.set(FIRST_PAUSE);
    }
}
