//! The agent's periodic tasks, one to a file.

pub mod calls;
pub mod credential;
pub mod guids;
pub mod labels;
pub mod lldp;
pub mod node_sweep;
pub mod plugins;
pub mod port_counters;
pub mod port_report;
pub mod prepare;
pub mod rail_probe;
pub mod rdma_counters;
pub mod reservations;
pub mod uverbs;
pub mod whereabouts_ranges;
