//! A plugin as a process: its streams, its exit status and its time limit.

use std::io::{self, Write};
use std::process;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use model::{ErrorKind, Version};
use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::alarm;
use serde_json::Value;

use crate::{CallError, Environment, Plugin, call_log, serve};

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
static TIMEOUT_REPLY: OnceLock<String> = OnceLock::new();
/// Set by whoever writes to stdout, so that only one answer is ever written.
static IS_ANSWERED: AtomicBool = AtomicBool::new(false);

/// Serves the call in this process's environment and stdin, and exits.
pub fn run<P: Plugin>(plugin: &P) -> ! {
    let environment = Environment::current();
    if environment.get("CNI_COMMAND").is_none() {
        let versions = Version::ALL.map(Version::as_str).join(", ");
        eprintln!(
            "{}\nA container runtime calls it. CNI protocol versions supported: {versions}",
            P::ABOUT
        );
        process::exit(0);
    }
    LazyLock::force(&STARTED);
    std::panic::set_hook(Box::new(|panic| {
        fail(&ErrorKind::Internal.error(format_args!("please report this bug: {panic}")))
    }));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    if P::AWAITS {
        runtime.enable_all();
    }
    let started = limit_time(P::TIME_LIMIT).and_then(|()| Ok(runtime.build()?));
    match started.context("cannot start") {
        Ok(runtime) => finish(runtime.block_on(serve(plugin, environment, io::stdin()))),
        Err(error) => fail(&error),
    }
}

/// Uses a signal, because no timer on the runtime could interrupt a stdin that never ends, and a thread slows a short call.
fn limit_time(limit: Duration) -> Result<()> {
    let seconds = limit.as_secs().try_into()?;
    let error = ErrorKind::TryLater.error(format_args!(
        "gave up after {seconds} s: send DEL, then try again"
    ));
    TIMEOUT_REPLY.get_or_init(|| format!("{}\n", CallError::new(&error, Version::LATEST).json));
    // SAFETY: the handler touches only atomics and text that is already there, and calls only `write` and `_exit`.
    unsafe { signal(Signal::SIGALRM, SigHandler::Handler(give_up)) }?;
    SigSet::from(Signal::SIGALRM).thread_unblock()?;
    alarm::set(seconds);
    Ok(())
}

extern "C" fn give_up(_: libc::c_int) {
    let reply = match TIMEOUT_REPLY.get() {
        Some(reply) if !IS_ANSWERED.swap(true, Ordering::SeqCst) => reply,
        _ => "",
    };
    // SAFETY: both are safe in a signal handler, and `reply` is valid for its length.
    unsafe {
        libc::write(libc::STDOUT_FILENO, reply.as_ptr().cast(), reply.len());
        libc::_exit(1)
    }
}

fn fail(error: &Error) -> ! {
    finish(Err(CallError::new(error, Version::LATEST)))
}

fn finish(reply: Result<Option<Value>, CallError>) -> ! {
    // The lock keeps another thread's panic waiting until the exit.
    let mut stdout = io::stdout().lock();
    if IS_ANSWERED.swap(true, Ordering::SeqCst) {
        process::exit(1);
    }
    call_log::append(&Environment::current(), &reply, STARTED.elapsed());
    let succeeded = reply.is_ok();
    let written = match reply {
        Ok(None) => Ok(()),
        Ok(Some(body)) | Err(CallError { json: body, .. }) => {
            stdout.write_all(format!("{body}\n").as_bytes())
        }
    };
    process::exit(i32::from(!succeeded || written.is_err()))
}
