//! A plugin as a process: its streams, its exit status and its time limit.

use std::io::{self, Write};
use std::process;
use std::sync::LazyLock;
use std::thread;
use std::time::Instant;

use anyhow::Error;
use serde_json::Value;

use crate::plugin::error_json;
use crate::{Code, Environment, Plugin, Version, call_log, serve};

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Serves the call in this process's environment and stdin, and exits.
pub fn run<P: Plugin>(plugin: &P) -> ! {
    let environment = Environment::current();
    if environment.get("CNI_COMMAND").is_none() {
        let versions = Version::ALL.map(Version::as_str).join(", ");
        eprintln!("{}\nA container runtime calls it. CNI protocol versions supported: {versions}", P::ABOUT);
        process::exit(0);
    }
    LazyLock::force(&STARTED);
    std::panic::set_hook(Box::new(|panic| {
        fail(&Code::INTERNAL.error(format_args!("please report this bug: {panic}")))
    }));
    // A thread, since no timer on the runtime could interrupt a stuck driver or a stdin that never ends.
    thread::spawn(|| {
        thread::sleep(P::TIME_LIMIT);
        let seconds = P::TIME_LIMIT.as_secs();
        fail(&Code::TRY_LATER.error(format_args!("gave up after {seconds} s: send DEL, then try again")))
    });
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => finish(runtime.block_on(serve(plugin, environment, io::stdin()))),
        Err(error) => fail(&Error::new(error).context("cannot start")),
    }
}

fn fail(error: &Error) -> ! {
    finish(Err(error_json(error, Version::LATEST)))
}

/// Keeps stdout locked until the exit, so that only one answer is ever written.
fn finish(reply: Result<Option<Value>, Value>) -> ! {
    let mut stdout = io::stdout().lock();
    call_log::append(&Environment::current(), &reply, STARTED.elapsed());
    let succeeded = reply.is_ok();
    let written = match reply {
        Ok(None) => Ok(()),
        Ok(Some(body)) | Err(body) => stdout.write_all(format!("{body}\n").as_bytes()),
    };
    process::exit(i32::from(!succeeded || written.is_err()))
}
