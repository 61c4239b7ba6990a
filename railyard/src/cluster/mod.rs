//! The API server: its client, Leases, NADs and credentials.

mod client;
pub mod credential;
mod backoff;
pub mod confirmed_leases;
pub mod events;
pub mod nad_cache;
pub mod holders;
pub mod leases;
pub mod nad;
pub mod networks;
pub mod pages;
pub mod pf_exclusion;
pub mod range_usage;
pub mod runner;
pub mod watch;

pub use self::client::*;
