//! One call of a plugin's executable.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::{Condvar, Mutex};

use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::Value;

use crate::{Pod, lab};

const MAX_AT_ONCE: u64 = 32;

/// A plugin with its stdin and environment, ready for any verb.
#[derive(Clone, Debug)]
pub struct Invocation {
    program: PathBuf,
    stdin: Vec<u8>,
    variables: BTreeMap<&'static str, OsString>,
}

/// What a plugin answered.
#[derive(Clone, Debug)]
#[must_use = "assert that the call succeeded or was refused"]
pub struct Reply {
    /// Whether the plugin exited with 0.
    pub succeeded: bool,
    /// The plugin's stdout, which must be JSON; `null` if it was empty.
    pub body: Value,
    /// The plugin's stderr.
    pub log: String,
}

impl Invocation {
    /// A call of one of our executables or links.
    pub fn new(name: &str, config: &Value) -> Self {
        Self::for_program(lab::executable(name), config)
    }

    /// A call of any executable.
    pub fn for_program(program: PathBuf, config: &Value) -> Self {
        let variables = [
            ("CNI_PATH", lab::cni_path().into()),
            ("PATH", std::env::var_os("PATH").unwrap()),
        ]
        .into();
        Self {
            program,
            stdin: config.to_string().into_bytes(),
            variables,
        }
    }

    /// For this pod's `net1`.
    pub fn pod(self, pod: &Pod) -> Self {
        self.env("CNI_CONTAINERID", &pod.container_id)
            .env("CNI_NETNS", pod.netns.path())
            .env("CNI_ARGS", pod.arguments())
            .ifname("net1")
    }

    /// For another interface.
    pub fn ifname(self, ifname: &str) -> Self {
        self.env("CNI_IFNAME", ifname)
    }

    /// With a variable set; an empty one counts as unset.
    pub fn env(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name, value.as_ref().to_owned());
        self
    }

    /// With these bytes in place of the config.
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.stdin = bytes.into();
        self
    }

    /// With one top-level key of the config set, such as `prevResult`.
    pub fn with(self, key: &str, value: Value) -> Self {
        let mut config: Value = serde_json::from_slice(&self.stdin).unwrap();
        config[key] = value;
        self.stdin(config.to_string())
    }

    /// The command, for a test that starts it in its own way.
    pub fn command(&self, verb: &str) -> Command {
        let mut stdin = File::from(memfd_create("config", MFdFlags::MFD_CLOEXEC).unwrap());
        stdin.write_all(&self.stdin).unwrap();
        stdin.rewind().unwrap();
        let mut command = Command::new(&self.program);
        command
            .env_clear()
            .envs(&self.variables)
            .env("CNI_COMMAND", verb)
            .stdin(stdin);
        command
    }

    /// Runs a verb to its end.
    pub fn run(&self, verb: &str) -> Reply {
        Reply::from(with_bounded_load(|| self.command(verb).output()).unwrap())
    }

    /// Runs ADD.
    pub fn add(&self) -> Reply {
        self.run("ADD")
    }

    /// Runs DEL.
    pub fn del(&self) -> Reply {
        self.run("DEL")
    }

    /// The call of a runtime that has no attachment left, for GC.
    pub fn with_none_valid(&self) -> Self {
        self.clone()
            .with("cni.dev/valid-attachments", Value::Array(Vec::new()))
    }

    /// Runs CHECK, with ADD's result as `prevResult`.
    pub fn check(&self, result: &Value) -> Reply {
        self.clone().with("prevResult", result.clone()).run("CHECK")
    }
}

/// Bounds the load of all the tests that run at one time. `RAILYARD_AT_ONCE` lowers the bound on a shared machine.
pub(crate) fn with_bounded_load<T>(work: impl FnOnce() -> T) -> T {
    static RUNNING: Mutex<u64> = Mutex::new(0);
    static FREED: Condvar = Condvar::new();
    let bound = crate::rig::scale("RAILYARD_AT_ONCE", MAX_AT_ONCE).min(MAX_AT_ONCE);
    *FREED
        .wait_while(RUNNING.lock().unwrap(), |running| *running >= bound)
        .unwrap() += 1;
    let outcome = work();
    *RUNNING.lock().unwrap() -= 1;
    FREED.notify_one();
    outcome
}

impl From<Output> for Reply {
    fn from(output: Output) -> Self {
        let stdout = String::from_utf8_lossy(&output.stdout);
        let body = if stdout.is_empty() {
            Ok(Value::Null)
        } else {
            serde_json::from_str(&stdout)
        };
        Self {
            succeeded: output.status.success(),
            body: body
                .unwrap_or_else(|error| panic!("stdout is not one JSON value ({error}): {stdout}")),
            log: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

impl Reply {
    /// Asserts success, and returns the result.
    #[track_caller]
    pub fn ok(self) -> Value {
        assert!(
            self.succeeded,
            "the plugin failed: {}\n{}",
            self.body, self.log
        );
        self.body
    }

    /// Asserts a CNI error with this code, whose message has each of these parts.
    #[track_caller]
    pub fn refused(self, code: u32, parts: &[&str]) {
        assert!(!self.succeeded, "the plugin succeeded: {}", self.body);
        assert_eq!(self.body["code"], code, "{}\n{}", self.body, self.log);
        let message = self.body["msg"].as_str().unwrap();
        for part in parts {
            assert!(message.contains(part), "{part:?} is not in: {message}");
        }
    }
}
