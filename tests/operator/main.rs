//! The `railyard` command, its agent, its controller and its chart, against etcd and kube-apiserver.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod chart;
mod check;
mod command_line;
mod config_keys;
mod connection;
mod credential;
mod example_job;
mod gpu_direct;
mod install;
mod leases;
mod manual;
mod metrics;
mod monitoring;
mod neighbours;
mod resources;
mod secrets;
mod shutdown;
mod stored_formats;
mod uninstall;
mod upgrade;

use serde_json::{Value, json};

/// A network whose IPAM relies on what `railyard install` wrote.
fn network(range: &str) -> Value {
    json!({"cniVersion": "1.0.0", "name": "rail0", "ipam": {"type": "ipam-whereabouts-rs", "range": range, "timeout": 3}})
}
