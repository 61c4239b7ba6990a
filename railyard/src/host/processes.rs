//! The node's processes, and how much memory they may lock. A process that ends while it is read is skipped.

use std::fs::{self, DirEntry};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

const CAP_IPC_LOCK: u64 = 1 << 14;

pub struct Process {
    pub id: u32,
    pub name: String,
}

impl Process {
    pub fn all() -> impl Iterator<Item = Self> {
        entries("/proc".into()).filter_map(|entry| {
            let id = entry.file_name().to_str()?.parse().ok()?;
            let name = fs::read(entry.path().join("comm")).ok()?;
            let name = String::from_utf8_lossy(&name).trim_end().into();
            Some(Self { id, name })
        })
    }

    /// A file of the process's directory in /proc.
    pub fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.id).into()
    }

    /// The paths of the process's open files, as the process named them.
    pub fn open_files(&self) -> impl Iterator<Item = PathBuf> + use<> {
        entries(self.path("fd")).filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
    }

    fn field(&self, file: &str, label: &str) -> Option<String> {
        let bytes = fs::read(self.path(file)).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        text.lines()
            .find_map(|line| line.strip_prefix(label)?.split_whitespace().next())
            .map(str::to_owned)
    }

    /// The soft limit on locked memory, in bytes. None if there is no limit.
    pub fn lock_limit(&self) -> Option<u64> {
        self.field("limits", "Max locked memory")?.parse().ok()
    }

    /// The kernel heeds the capability only in the first user namespace, which maps every ID.
    pub fn may_exceed_the_limit(&self) -> bool {
        let capabilities = self
            .field("status", "CapEff:")
            .and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        let maps_every_id = fs::read_to_string(self.path("uid_map"))
            .is_ok_and(|map| map.contains(&u32::MAX.to_string()));
        capabilities.is_some_and(|mask| mask & CAP_IPC_LOCK != 0) && maps_every_id
    }

    pub fn is_in_network_namespace(&self, inode: u64) -> bool {
        fs::metadata(self.path("ns/net")).is_ok_and(|namespace| namespace.ino() == inode)
    }
}

fn entries(directory: PathBuf) -> impl Iterator<Item = DirEntry> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}
