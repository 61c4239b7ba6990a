//! Commands, waits and threads.

use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

/// Runs a script, and returns its trimmed output, or if it fails everything that it printed.
pub fn try_sh(script: &str) -> Result<String, String> {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).trim().to_owned();
    if output.status.success() {
        Ok(stdout)
    } else {
        Err(format!(
            "`{script}` failed ({}): {stdout}\n{}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        ))
    }
}

/// `inner`, as `wrapper` runs it. Of the test's own environment it gets only `PATH`, as in a pod.
pub fn wrapped(wrapper: &[&str], inner: &Command) -> Command {
    let mut command = Command::new(wrapper[0]);
    command
        .args(&wrapper[1..])
        .arg(inner.get_program())
        .args(inner.get_args());
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap());
    command.envs(
        inner
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    command
}

/// Runs a script that must succeed.
#[track_caller]
pub fn sh(script: &str) -> String {
    match try_sh(script) {
        Ok(output) => output,
        Err(failure) => panic!("{failure}"),
    }
}

/// Runs a script that prints JSON.
#[track_caller]
pub fn sh_json(script: &str) -> Value {
    serde_json::from_str(&sh(script)).unwrap()
}

/// A name that no other test of this run has.
pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Waits for something that the kernel or a server does in its own time.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    let mut pause = Duration::from_millis(2);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(500));
    }
}

/// Does `work` for each item on `width` threads, and returns the outcomes in the items' order.
pub fn in_parallel<I: Send, O: Send>(
    width: usize,
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> O + Sync,
) -> Vec<O> {
    let queue = Mutex::new(
        items
            .into_iter()
            .enumerate()
            .collect::<Vec<_>>()
            .into_iter(),
    );
    let worker = || {
        let next = || queue.lock().unwrap().next();
        std::iter::from_fn(next)
            .map(|(position, item)| (position, work(item)))
            .collect::<Vec<_>>()
    };
    let mut outcomes: Vec<(usize, O)> = thread::scope(|scope| {
        let workers: Vec<_> = (0..width).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap())
            .collect()
    });
    outcomes.sort_by_key(|(position, _)| *position);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

/// A runtime on the calling thread, and so in its namespaces.
pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

/// A runtime whose tasks go on between calls of `block_on`, until this is dropped.
pub(crate) struct BackgroundRuntime {
    pub handle: tokio::runtime::Handle,
    _stop: tokio::sync::oneshot::Sender<()>,
}

impl BackgroundRuntime {
    pub fn start() -> Self {
        let (runtime, (_stop, stopped)) = (runtime(), tokio::sync::oneshot::channel());
        let handle = runtime.handle().clone();
        thread::spawn(move || runtime.block_on(stopped));
        Self { handle, _stop }
    }
}

/// Runs a script when the test ends, however it does.
#[derive(Debug)]
pub struct Afterwards(pub &'static str);

impl Drop for Afterwards {
    fn drop(&mut self) {
        _ = try_sh(self.0);
    }
}
