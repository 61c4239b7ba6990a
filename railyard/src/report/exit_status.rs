//! The exit status of a command.

/// The exit status of a command that ran to its end. An error exits with 1, and wrong usage with 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    /// The command did all that was asked, and found nothing wrong.
    Fine = 0,
    /// The command found a fault, or refused part of what was asked.
    Faults = 3,
}

impl ExitStatus {
    pub fn from_fault_count(faults: usize) -> Self {
        if faults == 0 {
            Self::Fine
        } else {
            Self::Faults
        }
    }
}
