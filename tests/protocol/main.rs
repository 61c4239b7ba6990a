//! The CNI protocol and sandboxes, through the built executables.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod delegation;
mod limits;
mod liveness;
mod neighbours;
mod results;
mod verbs;
