//! Runs periodic tasks until the process is told to stop.
//!
//! Each task has its own thread and current-thread runtime, as a plugin's process has. So a task may block in the
//! kernel or panic without harm to the others, and its futures need not be `Send`. The main thread must never block,
//! because it carries the API server's connections, the HTTP endpoints and the signals.

use std::future::pending;
use std::net::{IpAddr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures_util::FutureExt;
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch::Sender;
use tokio::time::{sleep, timeout};

use super::backoff::Backoff;
use crate::report::task_health::TaskHealth;

const RUN_TIMEOUT: Duration = Duration::from_secs(300);
/// Bounds the work that a stream of changes can cause.
const PAUSE_BEFORE_DUE: Duration = Duration::from_secs(1);
/// The kubelet kills a pod 30 s after SIGTERM, unless the pod's spec says otherwise.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(25);

/// The options of a process that runs tasks.
#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The address on which to serve metrics and health
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDRESS")]
    listen: IpAddr,
    /// The port of metrics and health; 0 for any free one, which the log then names
    #[arg(long, default_value = "9478")]
    port: u16,
    /// The pause between two runs of a task
    #[arg(long, default_value = "20s", value_name = "DURATION", value_parser = parse_interval)]
    pub interval: Duration,
}

impl Options {
    pub fn endpoints(&self) -> SocketAddr {
        (self.listen, self.port).into()
    }
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = humantime::parse_duration(text)?;
    ensure!(
        (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&interval),
        "use 100ms to 1h"
    );
    Ok(interval)
}

/// A runtime for work that is not periodic, on a thread that lasts as long as the process.
pub fn runtime_on_thread(name: &str) -> Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name(name.into())
        .spawn(move || runtime.block_on(pending::<()>()))?;
    Ok(handle)
}

/// Work that is repeated. `C` is the context that all tasks of the process share.
pub trait Task<C> {
    /// The task's name in logs, metrics and `/readyz`.
    const NAME: &str;
    /// For a task that cannot wait a whole interval between its runs.
    const MAX_PAUSE: Duration = Duration::MAX;
    /// For a task that counts its runs, and so must not follow a short interval.
    const MIN_PAUSE: Duration = Duration::ZERO;
    /// The shortest pause after a failed run. The pause doubles with each further failure, up to the interval.
    const FIRST_RETRY: Duration = Duration::from_secs(2);

    /// A run that exceeds its time limit is dropped at an `await`, so a run must be safe to repeat.
    async fn run(&mut self, context: &C) -> Result<()>;

    /// Returns when the next run must not wait for the end of the pause.
    async fn until_due(&mut self, _context: &C) {
        pending().await
    }

    /// At shutdown, waits for work that the task does outside its runs.
    async fn finish(&mut self) {}
}

/// Whether the process has been told to stop. Clones share their state.
#[derive(Clone, Default)]
pub struct Shutdown(Sender<bool>);

impl Shutdown {
    /// Handles SIGTERM and SIGINT from now on. Without a handler, a container's PID 1 would ignore them.
    pub fn on_signals() -> Result<Self> {
        let shutdown = Self::default();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let mut signal = signal(kind)?;
            let shutdown = shutdown.clone();
            tokio::spawn(async move {
                signal.recv().await;
                shutdown.request();
            });
        }
        Ok(shutdown)
    }

    fn request(&self) {
        self.0.send_replace(true);
    }

    pub fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    async fn until_requested(&self) {
        _ = self.0.subscribe().wait_for(|&requested| requested).await;
    }
}

/// Starts tasks, and waits for their end.
pub struct Runner<C> {
    context: Arc<C>,
    interval: Duration,
    health: TaskHealth,
    shutdown: Shutdown,
    /// The names of the tasks that have not ended.
    running: Sender<Vec<&'static str>>,
}

impl<C: Send + Sync + 'static> Runner<C> {
    pub fn new(
        context: Arc<C>,
        interval: Duration,
        health: TaskHealth,
        shutdown: Shutdown,
    ) -> Arc<Self> {
        Arc::new(Self {
            context,
            interval,
            health,
            shutdown,
            running: Sender::default(),
        })
    }

    /// Starts a task. `new_task` makes its state: once before this returns, and again after each panic.
    pub fn spawn<T: Task<C> + Send + 'static>(
        self: &Arc<Self>,
        new_task: impl Fn(&C) -> T + Send + 'static,
    ) -> Result<()> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let task = {
            let _inside = runtime.enter();
            new_task(&self.context)
        };
        self.health.add(T::NAME, 2 * RUN_TIMEOUT + self.interval);
        self.running.send_modify(|names| names.push(T::NAME));
        let runner = Arc::clone(self);
        thread::Builder::new().name(T::NAME.into()).spawn(move || {
            runtime.block_on(runner.supervise(task, new_task));
            runner
                .running
                .send_modify(|names| names.retain(|name| *name != T::NAME));
        })?;
        Ok(())
    }

    /// Waits for the shutdown, and then for the runs in progress.
    pub async fn join(&self) {
        self.shutdown.until_requested().await;
        log::info!("stopping, once the work in hand is done");
        let mut running = self.running.subscribe();
        if timeout(SHUTDOWN_TIMEOUT, running.wait_for(Vec::is_empty))
            .await
            .is_err()
        {
            let names = self.running.borrow().join(", ");
            log::warn!("stopped without waiting any longer for: {names}");
        }
    }

    /// Repeats a task until the shutdown. A panic counts as a failed run, and costs the task its state.
    async fn supervise<T: Task<C>>(&self, first: T, new_task: impl Fn(&C) -> T) {
        let mut first = Some(first);
        let mut backoff = Backoff::new(T::FIRST_RETRY);
        while !self.shutdown.is_requested() {
            let repeated = async {
                let task = first.take().unwrap_or_else(|| new_task(&self.context));
                self.repeat(task, &mut backoff).await;
            };
            if let Err(panic) = AssertUnwindSafe(repeated).catch_unwind().await {
                let formatted = panic.downcast_ref::<String>().map(String::as_str);
                let message = formatted.or(panic.downcast_ref().copied());
                let failure = anyhow!(
                    "panicked (please report this bug): {}",
                    message.unwrap_or_default()
                );
                let pause = self.record::<T>(&Err(failure), &mut backoff);
                _ = timeout(pause, self.shutdown.until_requested()).await;
            }
        }
    }

    async fn repeat<T: Task<C>>(&self, mut task: T, backoff: &mut Backoff) {
        while !self.shutdown.is_requested() {
            let outcome = timeout(RUN_TIMEOUT, task.run(&self.context))
                .await
                .unwrap_or_else(|_| Err(anyhow!("a run took over {RUN_TIMEOUT:?}")));
            let pause = self.record::<T>(&outcome, backoff);
            let until_due = async {
                sleep(pause.min(PAUSE_BEFORE_DUE)).await;
                _ = timeout(
                    pause.saturating_sub(PAUSE_BEFORE_DUE),
                    task.until_due(&self.context),
                )
                .await;
            };
            tokio::select! {
                () = until_due => {}
                () = self.shutdown.until_requested() => {}
            }
        }
        task.finish().await;
    }

    /// Records a run's outcome, and returns the pause before the next run.
    fn record<T: Task<C>>(&self, outcome: &Result<()>, backoff: &mut Backoff) -> Duration {
        self.health.record(T::NAME, outcome);
        let pause = self.interval.clamp(T::MIN_PAUSE, T::MAX_PAUSE);
        if outcome.is_err() {
            return backoff.next_pause().clamp(T::MIN_PAUSE, pause);
        }
        *backoff = Backoff::new(T::FIRST_RETRY);
        pause
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::sync::mpsc::{self, Receiver};

    use anyhow::bail;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const SHORT: Duration = Duration::from_millis(1);

    type ScriptStep = fn() -> Result<()>;

    /// A task whose every run reports its number, and then blocks its thread until the test sends it a step.
    struct Scripted<const N: usize> {
        runs: u32,
        started: mpsc::Sender<u32>,
        steps: Arc<Mutex<Receiver<ScriptStep>>>,
    }

    impl<const N: usize> Task<()> for Scripted<N> {
        const NAME: &str = ["first", "second"][N];
        const FIRST_RETRY: Duration = SHORT;

        async fn run(&mut self, (): &()) -> Result<()> {
            self.runs += 1;
            self.started.send(self.runs)?;
            let step = self.steps.lock().unwrap().recv()?;
            step()
        }
    }

    struct Script {
        started: Receiver<u32>,
        steps: mpsc::Sender<ScriptStep>,
    }

    impl Script {
        fn spawn<const N: usize>(runner: &Arc<Runner<()>>) -> Self {
            let (report, started) = mpsc::channel();
            let (steps, to_do) = mpsc::channel();
            let to_do = Arc::new(Mutex::new(to_do));
            let new_task = move |(): &()| Scripted::<N> {
                runs: 0,
                started: report.clone(),
                steps: Arc::clone(&to_do),
            };
            runner.spawn(new_task).unwrap();
            Self { started, steps }
        }

        /// The number of the run that starts next, or none once the task has ended.
        fn next_run(&self) -> Option<u32> {
            match self.started.recv_timeout(Duration::from_secs(60)) {
                Err(mpsc::RecvTimeoutError::Timeout) => panic!("the task neither ran nor ended"),
                run => run.ok(),
            }
        }

        fn end_run(&self, step: ScriptStep) {
            self.steps.send(step).unwrap();
        }
    }

    fn runner(interval: Duration) -> Arc<Runner<()>> {
        Runner::new(
            Arc::new(()),
            interval,
            TaskHealth::default(),
            Shutdown::default(),
        )
    }

    #[test]
    fn a_blocked_task_holds_up_no_other() {
        let runner = runner(SHORT);
        let (blocked, other) = (Script::spawn::<0>(&runner), Script::spawn::<1>(&runner));
        assert_eq!(blocked.next_run(), Some(1));
        for run in 1..=3 {
            assert_eq!(other.next_run(), Some(run));
            other.end_run(|| Ok(()));
        }
        assert_eq!(
            runner.health.failing(),
            ["first: its first run has not ended"]
        );
        runner.shutdown.request();
    }

    #[test]
    fn a_panic_is_a_failed_run_and_only_that_task_starts_afresh() {
        let runner = runner(SHORT);
        let (faulty, other) = (Script::spawn::<0>(&runner), Script::spawn::<1>(&runner));
        for script in [&faulty, &other] {
            script.end_run(|| Ok(()));
            assert_eq!([script.next_run(), script.next_run()], [Some(1), Some(2)]);
        }
        faulty.end_run(|| panic!("a bug"));
        assert_eq!(faulty.next_run(), Some(1));
        assert_eq!(
            runner.health.failing(),
            ["first: panicked (please report this bug): a bug"]
        );
        for (script, next) in [(&faulty, 2), (&other, 3)] {
            script.end_run(|| Ok(()));
            assert_eq!(script.next_run(), Some(next));
        }
        assert_eq!(runner.health.failing(), [""; 0]);
        runner.shutdown.request();
    }

    #[test]
    fn a_failed_run_is_repeated_long_before_the_interval_ends() {
        let runner = runner(HOUR);
        let script = Script::spawn::<0>(&runner);
        assert_eq!(script.next_run(), Some(1));
        for next in 2..=4 {
            script.end_run(|| bail!("refused"));
            assert_eq!(script.next_run(), Some(next));
            assert_eq!(runner.health.failing(), ["first: refused"]);
        }
        runner.shutdown.request();
    }

    #[test]
    fn the_pause_after_failures_grows_up_to_the_interval_and_a_success_resets_it() {
        let (runner, mut backoff) = (runner(HOUR), Backoff::new(SHORT));
        let mut pause_after = |outcome| runner.record::<Scripted<0>>(&outcome, &mut backoff);
        let pauses = Vec::from_iter((0..30).map(|_| pause_after(Err(anyhow!("refused")))));
        assert!(pauses.is_sorted() && pauses[0] < 2 * SHORT && pauses[29] == HOUR);
        assert_eq!(pause_after(Ok(())), HOUR);
        assert!(pause_after(Err(anyhow!("refused"))) < 2 * SHORT);
    }

    #[tokio::test]
    async fn a_shutdown_ends_a_pause_waits_for_the_run_in_hand_and_starts_no_other() {
        let runner = runner(HOUR);
        let (busy, idle) = (Script::spawn::<0>(&runner), Script::spawn::<1>(&runner));
        idle.end_run(|| Ok(()));
        assert_eq!([busy.next_run(), idle.next_run()], [Some(1); 2]);
        runner.shutdown.request();
        assert_eq!(idle.next_run(), None);
        assert_eq!(runner.join().now_or_never(), None);

        busy.end_run(|| bail!("would be repeated"));
        runner.join().await;
        assert_eq!(runner.health.failing(), ["first: would be repeated"]);
        assert_eq!(busy.next_run(), None);
    }
}
