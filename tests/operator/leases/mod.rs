//! `railyard ip`, `sweep` and `migrate`, the agent's sweep and the controller.

mod birth;
mod cluster_sweep;
mod confinement;
mod controller;
mod export;
mod import;
mod ip;
mod machines;
mod node_sweep;
pub mod reserved;
mod restore;
mod whereabouts;
mod whole;
pub mod world;
