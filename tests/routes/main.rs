//! `cni-sbr`, on the kernel's routing in a fabric of namespaces.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bad_input;
mod check;
mod default_route;
mod del;
mod fabric;
mod guest;
mod matrix;
mod odd_results;
mod probe;
mod repeat;
mod tables;
mod tap;
mod upstream;
mod wrong_path;
