//! The `railyard` commands that look at a node, on the VFs of the lab's VM.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod claims;
mod container;
mod env;
mod job;
mod node;
mod pod;
mod prepare;
mod rig;
mod sweep;
