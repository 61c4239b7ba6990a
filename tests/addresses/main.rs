//! `ipam-whereabouts-rs`, against etcd and kube-apiserver and on the file store.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
