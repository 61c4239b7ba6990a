//! Exclusive RDMA namespace mode.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use netlink::{Errno, Rdma, RdmaMode, errno_of};

use super::{GoalOutcome, GoalReport};
use crate::host::module_option::{FILE, MissedOption};

const OPTION: &str = "options ib_core netns_mode=0\n";
const SUBJECT: &str = "RDMA mode";

/// Makes the RDMA core load in exclusive mode from now on.
pub fn at_next_boot(modprobe_dir: &Path, dry_run: bool) -> GoalReport {
    let path = modprobe_dir.join(FILE);
    let write = || {
        if fs::read(&path).is_ok_and(|found| found == OPTION.as_bytes()) {
            return Ok(GoalOutcome::Unchanged);
        }
        if !dry_run {
            let written = fs::create_dir_all(modprobe_dir).and_then(|()| fs::write(&path, OPTION));
            written.with_context(|| {
                format!("cannot write {path:?}: run as root on the node, or pass --modprobe-dir")
            })?;
        }
        Ok(GoalOutcome::Changed)
    };
    let check_next_boot = |outcome| match MissedOption::at_next_boot(modprobe_dir) {
        Some(MissedOption { cause, remedy }) => Err(anyhow!("{cause}: {remedy}")),
        None => Ok(outcome),
    };
    GoalReport::new(
        SUBJECT,
        format!("exclusive from the next boot on, by {}", path.display()),
        write().and_then(check_next_boot),
    )
}

/// Switches the running kernel.
pub fn now(dry_run: bool) -> GoalReport {
    GoalReport::new(SUBJECT, "exclusive now".into(), switch(dry_run))
}

fn switch(dry_run: bool) -> Result<GoalOutcome> {
    let rdma = Rdma::open()?.context("the kernel has no RDMA core: run `modprobe ib_core`")?;
    if rdma.mode()? == RdmaMode::Exclusive {
        return Ok(GoalOutcome::Unchanged);
    }
    if !dry_run {
        let busy = "the kernel switches only while no other network namespace exists \
                    (`lsns -t net` lists them): reboot";
        rdma.make_exclusive()
            .map_err(|error| match errno_of(&error) {
                Some(Errno::EBUSY) => anyhow!(busy),
                _ => error.context("run as root, in the host's network namespace"),
            })?;
    }
    Ok(GoalOutcome::Changed)
}
