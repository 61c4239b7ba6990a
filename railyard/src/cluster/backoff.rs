//! Pauses between tries, for the thousands of agents that share one API server.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use kube::core::Status;

/// The longest that one list or watch waits, in all, for a server that answers 429.
pub const MAX_THROTTLED: Duration = Duration::from_secs(30);

/// Pauses that double. Each is lengthened by a random part, so that agents that failed together do not retry together.
pub struct Backoff {
    shortest: Duration,
}

impl Backoff {
    pub fn new(first: Duration) -> Self {
        Self { shortest: first }
    }

    pub fn next_pause(&mut self) -> Duration {
        let shortest = self.shortest;
        self.shortest = shortest.saturating_mul(2);
        let thousandths = (RandomState::new().hash_one(()) % 1000) as u32;
        shortest.saturating_add(shortest / 1000 * thousandths)
    }
}

/// The pauses of one list or watch while the API server is overloaded, or is filling its cache after a restart.
pub struct Throttling {
    backoff: Backoff,
    waited: Duration,
}

impl Throttling {
    pub fn new() -> Self {
        Self {
            backoff: Backoff::new(Duration::from_secs(1)),
            waited: Duration::ZERO,
        }
    }

    /// At least as long as the server asks. None if the answer is not a 429, or the wait would exceed the limit.
    pub fn pause_after(&mut self, answer: &Status) -> Option<Duration> {
        let asked = answer
            .details
            .as_ref()
            .map_or(0, |details| details.retry_after_seconds);
        let pause = Duration::from_secs(asked.into()).max(self.backoff.next_pause());
        self.waited += pause;
        (answer.code == 429 && self.waited <= MAX_THROTTLED).then_some(pause)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn answer(code: u16, seconds: u32) -> Status {
        serde_json::from_value(json!({"code": code, "details": {"retryAfterSeconds": seconds}}))
            .unwrap()
    }

    #[test]
    fn pauses_double_differ_between_agents_and_never_overflow() {
        let mut backoff = Backoff::new(Duration::from_secs(2));
        for shortest in [2, 4, 8, 16] {
            assert!((shortest..2 * shortest).contains(&backoff.next_pause().as_secs()));
        }
        assert_eq!(
            (0..100).map(|_| backoff.next_pause()).last(),
            Some(Duration::MAX)
        );
        let first = || Backoff::new(Duration::from_secs(2)).next_pause();
        assert!((0..20).any(|_| first() != first()));
    }

    #[test]
    fn only_a_429_is_waited_out_as_long_as_it_asks_and_within_the_limit() {
        assert_eq!(Throttling::new().pause_after(&answer(500, 1)), None);
        let mut throttling = Throttling::new();
        let pauses: Vec<_> =
            std::iter::from_fn(|| throttling.pause_after(&answer(429, 9))).collect();
        assert_eq!(pauses, [Duration::from_secs(9); 3]);
    }
}
