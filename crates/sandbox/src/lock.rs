//! A lock between the processes of one node. The kernel releases it when its holder dies.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use fs2::FileExt;
use model::ErrorKind;
use tokio::time::{Instant, sleep};

use crate::record::{open_with_parent, with_disk_hint};

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// An exclusive `flock`, held until dropped.
#[derive(Debug)]
pub struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// Waits for the lock at `path`, whose file and directory are made if need be.
    pub async fn acquire(path: &Path, timeout: Duration) -> Result<Self> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(lock) = Self::try_acquire(path)? {
                return Ok(lock);
            }
            if Instant::now() >= deadline {
                let message = format!(
                    "another call has held {} for {timeout:.0?}: try again",
                    path.display()
                );
                return Err(ErrorKind::TryLater.error(message));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Takes the lock if it is free.
    pub fn try_acquire(path: &Path) -> Result<Option<Self>> {
        let file = with_disk_hint(lock_file(path), "lock", path)?;
        Ok(file.map(|file| Self {
            path: path.to_owned(),
            _file: file,
        }))
    }

    /// Releases the lock and removes its file. Not for a lock that other programs share: they would not notice.
    pub fn remove(self) -> Result<()> {
        crate::record::remove_file(&self.path)
    }
}

fn lock_file(path: &Path) -> io::Result<Option<File>> {
    loop {
        let file = open_with_parent(
            OpenOptions::new().write(true).create(true).truncate(false),
            path,
        )?;
        match FileExt::try_lock_exclusive(&file) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            locked => locked?,
        }
        // The last holder may have removed the file after it was opened here; a lock on a removed file guards nothing.
        let inode = file.metadata()?.ino();
        if fs::metadata(path).is_ok_and(|current| current.ino() == inode) {
            return Ok(Some(file));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_held_lock_says_try_later_and_a_removed_one_leaves_no_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/a.lock");
        let held = Lock::acquire(&path, Duration::ZERO).await.unwrap();
        assert_eq!(
            ErrorKind::from_error(&Lock::acquire(&path, Duration::ZERO).await.unwrap_err()),
            ErrorKind::TryLater
        );
        held.remove().unwrap();
        assert!(!path.exists());
        assert!(Lock::try_acquire(&path).unwrap().is_some());
    }
}
