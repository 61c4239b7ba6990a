//! Executes a plan. No other module changes the pod.

use std::fs::{File, TryLockError};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use model::{ErrorKind, Failures};
use netlink::{MAIN_TABLE, Namespace, Netlink};

use crate::change::RoutingChange;

const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
const LOCK_POLL: Duration = Duration::from_millis(1);

/// Keeps two calls from choosing the same table. Upstream's sbr takes the same lock.
pub struct NamespaceLock(File);

impl NamespaceLock {
    pub fn acquire(namespace: &Namespace) -> Result<Self> {
        let file = File::from(namespace.as_fd().try_clone_to_owned()?);
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    thread::sleep(LOCK_POLL)
                }
                Err(TryLockError::WouldBlock) => {
                    return Err(ErrorKind::TryLater.error(format_args!(
"another process has held the pod's namespace for {LOCK_TIMEOUT:?}: try again"
)));
                }
                outcome => {
                    outcome.context("cannot lock the pod's namespace")?;
                    return Ok(Self(file));
                }
            }
        }
    }
}

impl Drop for NamespaceLock {
    /// Closing this copy of the descriptor would not unlock while the caller keeps the namespace open.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

/// Executes every change. If a change fails, undoes the earlier ones.
pub fn all_or_nothing(pod: &Netlink, changes: &[RoutingChange]) -> Result<()> {
    for (done, change) in changes.iter().enumerate() {
        let Err(error) = execute(pod, change) else {
            continue;
        };
        let mut failures = Failures::default();
        for change in changes[..done].iter().rev() {
            failures.note(execute(pod, &change.inverse()));
        }
        return Err(match failures.finish() {
            Ok(()) => error,
            Err(left) => anyhow!("{error:#}; undoing failed too, so send DEL: {left}"),
        });
    }
    Ok(())
}

/// Continues past a change that fails. Only a leftover rule or route of Railyard's is an error: a route or sysctl that
/// cannot be restored, because its address or link has gone, is no longer needed.
pub fn as_far_as_possible(pod: &Netlink, changes: &[RoutingChange]) -> Result<()> {
    let mut failures = Failures::default();
    for change in changes {
        let outcome = execute(pod, change);
        if matches!(
            change,
            RoutingChange::RemoveRule(_) | RoutingChange::RemoveRoute(_)
        ) {
            failures.note(outcome);
        }
    }
    failures.finish()
}

fn execute(pod: &Netlink, change: &RoutingChange) -> Result<()> {
    match change {
        RoutingChange::AddRule(rule) => pod.add_rule(rule),
        RoutingChange::RemoveRule(rule) => pod.remove_rule(rule),
        // The newest source hint for a subnet must win, as with upstream.
        RoutingChange::AddRoute(route)
            if route.table == MAIN_TABLE && route.protocol.is_ours() && route.source.is_some() =>
        {
            pod.prepend_route(route)
        }
        RoutingChange::AddRoute(route) => pod.add_route(route),
        RoutingChange::RemoveRoute(route) => pod.remove_route(route),
        RoutingChange::SetSysctl {
            link, sysctl, to, ..
        } => sysctl.write(link, *to).map_err(|error| {
            anyhow!("{error:#}; make /proc/sys writable, or set \"sysctls\": false")
        }),
    }
}
