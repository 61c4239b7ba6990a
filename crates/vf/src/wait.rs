//! Waiting for a driver that is resetting a VF.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use model::ErrorKind;
use netlink::{Errno, errno_of};

pub(crate) use model::wait::until;

const PAUSE: Duration = Duration::from_millis(20);
/// Intel's drivers reset a VF after some settings, and refuse most requests until that is over.
const RESET_TIMEOUT: Duration = Duration::from_secs(5);

/// Repeats a request for as long as the driver is resetting the VF. A link that the driver has detached meanwhile is
/// `ENODEV`.
pub(crate) fn through_reset<T>(mut request: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + RESET_TIMEOUT;
    loop {
        let error = match request() {
            Err(error)
                if matches!(
                    errno_of(&error),
                    Some(Errno::EBUSY | Errno::EAGAIN | Errno::ENODEV)
                ) =>
            {
                error
            }
            outcome => return outcome,
        };
        if Instant::now() >= deadline {
            let seconds = RESET_TIMEOUT.as_secs();
            let message =
                format!("{error:#}, for {seconds} s: see the kernel's log, and try again");
            return Err(ErrorKind::DeviceBusy.error(message));
        }
        thread::sleep(PAUSE);
    }
}
