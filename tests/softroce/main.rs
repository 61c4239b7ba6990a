//! Real RDMA traffic, over Soft-RoCE in the lab's VM.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod devices;
mod env;
mod jobs;
mod routes;
