//! `ipam-whereabouts-rs`, against etcd and kube-apiserver and on the file store.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bad_input;
mod compatibility;
mod contract;
mod exclusions;
mod faults;
mod freeing;
mod history;
mod killed;
mod lost_state;
mod proxy;
mod ranges;
mod requested;
mod rig;
mod scale;
mod tors;
mod verbs;
