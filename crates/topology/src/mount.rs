//! sysfs as another network namespace sees it.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc::{self, c_long};

use crate::Sysfs;

const CLOSE_ON_EXEC: c_long = 1;
const FSCONFIG_CMD_CREATE: c_long = 6;
const NONE: c_long = 0;

impl Sysfs {
    /// The view of the calling thread's network namespace. The mount is in no mount table, and ends with the value.
    pub fn of_current_namespace() -> Result<Self> {
        let mount = mount_sysfs().context("cannot mount sysfs in the network namespace")?;
        Ok(Self { root: format!("/proc/self/fd/{}", mount.as_raw_fd()).into(), _mount: Some(Arc::new(mount)) })
    }
}

fn mount_sysfs() -> Result<OwnedFd> {
    // SAFETY: the only pointer is a C string, and fsopen and fsmount return new descriptors that nothing else owns.
    unsafe {
        let own = |returned: c_long| anyhow::Ok(OwnedFd::from_raw_fd(Errno::result(returned)?.try_into()?));
        let context = own(libc::syscall(libc::SYS_fsopen, c"sysfs".as_ptr(), CLOSE_ON_EXEC))?;
        Errno::result(libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), FSCONFIG_CMD_CREATE, NONE, NONE, NONE))?;
        own(libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), CLOSE_ON_EXEC, NONE))
    }
}
