//! The CNI plugin that gives a pod a VF and its RDMA device, and that also answers to `sriov`, `rdma` and `ib-sriov`,
//! with the keys and defaults of those plugins.
//!
//! This crate parses the config, executes the IPAM and shapes the result. The `attach` crate does the work.

mod config;
mod ipam;
mod verbs;

pub use config::Settings;
pub use config::schema::schema;
pub use ipam::IpamExecutor;
pub use verbs::SriovRdma;
