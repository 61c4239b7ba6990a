//! The exit status of a command.

/// The exit status of a command that ran to its end. One that could not exits with 1, and a misused one with 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    /// It did all that was asked, and found nothing wrong.
    Fine = 0,
    /// It found a fault, or refused part of what was asked.
    Faults = 3,
}
