//! `ipam-whereabouts-rs`, against etcd and kube-apiserver and on the file store.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bad_input;
mod cached_list;
mod compatibility;
mod contract;
mod disk;
mod exclusions;
mod failed_sandboxes;
mod faults;
mod freeing;
mod history;
mod killed;
mod lost_state;
mod outage;
mod pod_author;
mod proxy;
mod ranges;
mod requested;
mod reserved;
mod rig;
mod scale;
mod secrets;
mod tors;
mod verbs;
