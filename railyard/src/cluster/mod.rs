//! The API server: its client, Leases, NADs and credentials, and the periodic tasks that depend on it.

pub mod agents;
mod backoff;
mod client;
pub mod credential;
pub mod events;
pub mod holders;
pub mod lease_index;
pub mod leases;
pub mod nad;
pub mod pages;
pub mod range_usage;
pub mod runner;
pub mod watch;

pub use self::client::Options;
