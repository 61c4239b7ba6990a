//! The plugins and `railyard` on VFs that behave as those of real drivers do: see tests/lab/vfrdma.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod broadcom;
mod card;
mod guids;
mod host_setup;
mod infiniband;
mod intel;
mod main_job;
mod mlx5;
mod ports;
mod selftest;
mod switchdev;
