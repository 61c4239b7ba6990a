//! A process that a test has started.

use std::process::{Child, Command};

use crate::lab;

/// A process that ends with its value.
pub struct Process(pub Child);

impl Process {
    /// Runs a script with process IDs and mounts of its own, so that all that the script starts ends with it.
    pub fn contained(script: &str) -> Self {
        lab::require("LAB_ISOLATED", "namespaces of its own, as root");
        let mut command = Command::new("unshare");
        command.args(["--pid", "--mount-proc", "--kill-child", "sh", "-ec", script]);
        Self(command.spawn().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
