//! Mounts of the kernel's own file systems, such as sysfs as another network namespace sees it.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc::{self, c_long};

use crate::Sysfs;

const CLOSE_ON_EXEC: c_long = 1;
const FSCONFIG_CMD_CREATE: c_long = 6;
const NONE: c_long = 0;

/// A mount that is in no mount table, and ends with the value.
#[derive(Debug)]
pub struct PrivateMount(OwnedFd);

impl PrivateMount {
    /// Mounts a file system that needs no source.
    pub fn new(kind: &CStr) -> Result<Self> {
        // SAFETY: the only pointer is a C string, and fsopen and fsmount return new descriptors that nothing else owns.
        unsafe {
            let own = |returned: c_long| {
                anyhow::Ok(OwnedFd::from_raw_fd(Errno::result(returned)?.try_into()?))
            };
            let context = own(libc::syscall(
                libc::SYS_fsopen,
                kind.as_ptr(),
                CLOSE_ON_EXEC,
            ))?;
            let context = context.as_raw_fd();
            Errno::result(libc::syscall(
                libc::SYS_fsconfig,
                context,
                FSCONFIG_CMD_CREATE,
                NONE,
                NONE,
                NONE,
            ))?;
            own(libc::syscall(
                libc::SYS_fsmount,
                context,
                CLOSE_ON_EXEC,
                NONE,
            ))
            .map(Self)
        }
    }

    /// The path by which this process reaches the mount's root.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

impl Sysfs {
    /// The view of the calling thread's network namespace.
    pub fn for_current_namespace() -> Result<Self> {
        let mount =
            PrivateMount::new(c"sysfs").context("cannot mount sysfs in the network namespace")?;
        Ok(Self {
            root: mount.path(),
            _mount: Some(Arc::new(mount)),
        })
    }
}
