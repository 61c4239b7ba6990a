//! What the tests and benchmarks share: the lab's programs, pods, and calls of a plugin as a runtime makes them.
//!
//! Everything here panics on failure, and a missing prerequisite panics with its remedy.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

pub mod cgroup;
mod cluster;
mod cnitool;
mod confinement;
pub mod crowd;
mod custom;
mod daemon;
pub mod device_plugin;
pub mod disk;
pub mod dra;
mod exec_stand_in;
pub mod fabric;
mod findings;
pub mod host;
mod invocation;
pub mod kill;
pub mod kinds;
pub mod lab;
pub mod manual;
pub mod measure;
mod netns;
pub mod node;
pub mod operator;
mod pod;
mod process;
mod relay;
pub mod rig;
pub mod secrets;
mod shell;
mod spare_server;
pub mod tree;

pub use cluster::Cluster;
pub use cnitool::Cnitool;
pub use confinement::Confinement;
pub use custom::definition;
pub use daemon::Daemon;
pub use exec_stand_in::ExecStandIn;
pub use findings::Findings;
pub use invocation::{Invocation, Reply};
pub use netns::Netns;
pub use pod::Pod;
pub use process::Process;
pub use relay::relay;
pub use shell::{
    Afterwards, in_parallel, runtime, sh, sh_json, try_sh, unique, wait_until, wrapped,
};
pub use spare_server::SpareServer;
