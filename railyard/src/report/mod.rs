//! Findings, outcomes, tables, the exit status, and the health of periodic tasks.

pub mod endpoints;
mod exit_status;
pub mod finding;
mod groups;
pub mod outcome;
pub mod output;
mod progress;
pub mod samples;
pub mod task_health;

pub use self::exit_status::ExitStatus;
pub use self::groups::{group_by, majority};
pub use self::progress::progress;
