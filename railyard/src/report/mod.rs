//! Findings, outcomes, tables and the exit status.

mod exit_status;
pub mod finding;
pub mod endpoints;
pub mod outcome;
pub mod task_health;
pub mod output;

pub use self::exit_status::ExitStatus;
