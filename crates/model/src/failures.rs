//! Collects errors, so that a teardown can continue past a step that fails.

use anyhow::{Error, Result};

use crate::ErrorKind;

/// The errors of steps that do not depend on each other.
#[derive(Debug, Default)]
pub struct Failures(Vec<Error>);

impl Failures {
    /// Keeps a step's error, or returns its value.
    pub fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.0.push(error)).ok()
    }

    /// Fails with every message, under the first error's kind.
    pub fn finish(self) -> Result<()> {
        let Some(first) = self.0.first() else {
            return Ok(());
        };
        let messages: Vec<String> = self.0.iter().map(|error| format!("{error:#}")).collect();
        Err(ErrorKind::from_error(first).error(messages.join("; ")))
    }
}
