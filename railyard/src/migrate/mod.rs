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

pub use self::import::StaleAddresses;
pub use self::migration::{Migration, Settings, ensure_begun};
pub use self::policy::{IpamKind, State, read_state};

/// How many writes are under way at once.
const CONCURRENT_WRITES: usize = 16;
