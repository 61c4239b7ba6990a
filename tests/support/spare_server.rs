//! A second API server on the lab's etcd, which a test may configure or kill without disturbing the others.

use std::process::{Child, Command, Stdio};

use crate::{lab, try_sh, wait_until};

/// The server, which ends with its value.
#[derive(Debug)]
pub struct SpareServer {
    process: Child,
    flags: Vec<String>,
}

impl SpareServer {
    /// Where it listens, on 127.0.0.1.
    pub const PORT: u16 = 6444;

    /// Starts one with these flags besides the lab's own.
    pub fn start(flags: &[String]) -> Self {
        let mut command = Command::new(lab::require("LAB_APISERVER", "the lab's control plane"));
        command
            .arg(format!("--secure-port={}", Self::PORT))
            .args(flags)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Self {
            process: command.spawn().unwrap(),
            flags: flags.to_vec(),
        }
    }

    /// `kill -9`, and a new process.
    pub fn restart(&mut self) {
        self.stop();
        *self = Self::start(&self.flags);
    }

    /// Waits until it serves.
    pub fn wait_until_ready(&mut self) {
        let ask = format!(
            "kubectl -s https://127.0.0.1:{} --insecure-skip-tls-verify get --raw /readyz",
            Self::PORT
        );
        wait_until("the second API server is ready", || {
            assert_eq!(
                self.process.try_wait().unwrap(),
                None,
                "the second API server has exited"
            );
            try_sh(&ask).is_ok()
        });
    }

    /// `kill -9`.
    pub fn stop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Drop for SpareServer {
    fn drop(&mut self) {
        self.stop();
    }
}
