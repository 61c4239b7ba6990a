//! Setting the socket options that nix has no type for.

use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::errno::Errno;
use nix::libc::{self, c_int};

pub fn set<T>(socket: &impl AsRawFd, level: c_int, option: c_int, value: &T) -> Result<()> {
    let (size, value): (_, *const T) = (size_of::<T>().try_into()?, value);
    // SAFETY: the kernel only reads the `size` bytes of `value`, and the static filter that they may point to.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value.cast(), size) };
    Ok(Errno::result(status).map(drop)?)
}
