//! Under upstream's names, beside upstream's own executables on the same configs.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
