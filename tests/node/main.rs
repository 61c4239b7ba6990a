//! Pods that a kubelet and containerd start through the plugins.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod kubelet;
mod lifecycle;
