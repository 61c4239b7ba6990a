//! `railyard ip`, `sweep` and `migrate`, and the agent's sweeps.

mod birth;
mod cluster_sweep;
mod export;
mod import;
mod ip;
mod machines;
mod node_sweep;
mod restore;
mod whereabouts;
mod whole;
pub mod world;
