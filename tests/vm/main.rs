//! Real VFs and the real RDMA core, in the lab's VM with kube-apiserver beside it.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod chain;
mod devices;
mod examples;
mod multus_limits;
mod routes;
mod tors;
mod upgrade;
