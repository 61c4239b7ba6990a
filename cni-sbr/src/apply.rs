//! The only part that changes the pod.

use std::fs::{File, TryLockError};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use model::ErrorKind;
use netlink::{MAIN_TABLE, Namespace, Netlink};

use crate::change::Change;

const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
const LOCK_POLL: Duration = Duration::from_millis(1);

/// Keeps two calls from choosing the same table, until `namespace` is closed. Upstream's sbr takes the same lock.
pub fn lock(namespace: &Namespace) -> Result<()> {
    let file = File::from(namespace.as_fd().try_clone_to_owned()?);
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => thread::sleep(LOCK_POLL),
            Err(TryLockError::WouldBlock) => {
                let message = format!(
                    "another process has held the pod's namespace for {LOCK_TIMEOUT:?}: try again"
                );
                return Err(ErrorKind::TryLater.error(message));
            }
            outcome => return outcome.context("cannot lock the pod's namespace"),
        }
    }
}

/// Takes every step; if one fails, takes the earlier ones back.
pub fn all_or_nothing(pod: &Netlink, changes: &[Change]) -> Result<()> {
    for (done, change) in changes.iter().enumerate() {
        let Err(error) = take(pod, change) else {
            continue;
        };
        let undone = changes[..done]
            .iter()
            .rev()
            .map(|change| take(pod, &change.inverse()));
        return Err(match every_failure(undone) {
            Ok(()) => error,
            Err(left) => anyhow!("{error:#}; undoing failed too, so send DEL: {left}"),
        });
    }
    Ok(())
}

/// Goes on past a step that fails. Only a rule or a route of ours that stays is an error: what cannot be put back,
/// because its address or its link has gone, is no longer needed.
pub fn as_far_as_possible(pod: &Netlink, changes: &[Change]) -> Result<()> {
    every_failure(
        changes
            .iter()
            .map(|change| match (change, take(pod, change)) {
                (Change::RemoveRule(_) | Change::RemoveRoute(_), outcome) => outcome,
                _ => Ok(()),
            }),
    )
}

fn every_failure(outcomes: impl Iterator<Item = Result<()>>) -> Result<()> {
    let failures: Vec<String> = outcomes
        .filter_map(Result::err)
        .map(|error| format!("{error:#}"))
        .collect();
    ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}

fn take(pod: &Netlink, change: &Change) -> Result<()> {
    match change {
        Change::AddRule(rule) => pod.add_rule(rule),
        Change::RemoveRule(rule) => pod.remove_rule(rule),
        // Of several source hints for one subnet the newest counts, as with upstream.
        Change::AddRoute(route)
            if route.table == MAIN_TABLE && route.protocol.is_ours() && route.source.is_some() =>
        {
            pod.prepend_route(route)
        }
        Change::AddRoute(route) => pod.add_route(route),
        Change::RemoveRoute(route) => pod.remove_route(route),
        Change::Set {
            link, sysctl, to, ..
        } => sysctl.write(link, *to).map_err(|error| {
            anyhow!("{error:#}; make /proc/sys writable, or set \"sysctls\": false")
        }),
    }
}
