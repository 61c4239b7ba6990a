//! Diagnosis of the cluster, of a node and of a pod. Each check returns findings, and prints nothing.
//!
//! To add a check, write a function that returns a `Finding`, and call that from `cluster`, `node` or `pod`.

pub mod cluster;
mod credential;
pub mod nics;
pub mod node;
mod offers;
pub mod pod;
pub mod tors;
