//! `railyard agent` and `railyard controller` as processes, with their HTTP endpoints.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitStatus};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::wait_until;

/// A running agent or controller, which ends with its value.
#[derive(Debug)]
pub struct Daemon {
    process: Child,
    log: NamedTempFile,
    address: String,
}

impl Daemon {
    /// Starts a command that has `--port 0`, and waits until it listens.
    pub fn start(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let process = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut daemon = Self {
            process,
            log,
            address: String::new(),
        };
        wait_until("the daemon listens", || {
            assert!(
                daemon.process.try_wait().unwrap().is_none(),
                "the daemon ended"
            );
            let log = daemon.log();
            let address = log
                .split_once("serves http://")
                .and_then(|(_, rest)| rest.split_once('\n'));
            address
                .map(|(address, _)| daemon.address = address.to_owned())
                .is_some()
        });
        daemon
    }

    /// The process ID.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// What the daemon has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// A connection to its endpoints.
    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(&self.address).unwrap()
    }

    /// The status and body of one of them.
    pub fn get(&self, path: &str) -> (u16, String) {
        let mut connection = self.connect();
        write!(connection, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut reply = String::new();
        connection.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (
            head.split(' ').nth(1).unwrap().parse().unwrap(),
            body.to_owned(),
        )
    }

    /// The value of one series, named with its labels as `/metrics` prints them.
    pub fn metric(&self, series: &str) -> Option<f64> {
        self.get("/metrics")
            .1
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// How many runs of a task have ended with this outcome: `ok` or `failed`.
    pub fn runs(&self, task: &str, outcome: &str) -> f64 {
        self.metric(&format!(
            r#"railyard_duty_passes_total{{duty="{task}",outcome="{outcome}"}}"#
        ))
        .unwrap_or_default()
    }

    /// Sends the daemon a signal.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().cast_signed()), signal).unwrap();
    }

    /// Waits until the daemon has exited.
    pub fn exit_status(&mut self) -> ExitStatus {
        wait_until("the daemon has exited", || {
            self.process.try_wait().unwrap().is_some()
        });
        self.process.wait().unwrap()
    }

    /// Waits until the last run of every task has succeeded.
    pub fn wait_until_ready(&self) {
        wait_until("the daemon is ready", || self.get("/readyz").0 == 200);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{}", self.log());
        }
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
