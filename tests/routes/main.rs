//! `cni-sbr`, on the kernel's routing in a fabric of namespaces.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
