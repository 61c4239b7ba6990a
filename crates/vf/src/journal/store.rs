//! The directory of a node's journals.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use sandbox::record::{self, Found};
use topology::DeviceId;

use crate::{DeviceLock, Journal, Role};

/// Names one journal. Keys sort in the order of their undo.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JournalKey {
    /// How much of the device the journal holds.
    pub role: Role,
    /// The journal's device.
    pub device: DeviceId,
}

/// A node's journals.
#[derive(Clone, Debug)]
pub struct JournalStore {
    directory: PathBuf,
}

impl JournalStore {
    /// The store under a `dataDir`.
    pub fn new(data_dir: &Path) -> Self {
        Self {
            directory: data_dir.join("vf"),
        }
    }

    /// The directory of the journals.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The file of one journal.
    pub fn path(&self, JournalKey { role, device }: &JournalKey) -> PathBuf {
        self.directory.join(match role {
            Role::Function => format!("{device}.json"),
            Role::RdmaOnly => format!("{device}.rdma.json"),
        })
    }

    /// The key of every journal, including those that a killed call had begun to write.
    pub fn entries(&self) -> Result<BTreeSet<JournalKey>> {
        let key = |path: PathBuf| {
            let name = path
                .file_name()?
                .to_str()?
                .trim_end_matches(".draft")
                .strip_suffix(".json")?;
            let (device, role) = name
                .strip_suffix(".rdma")
                .map_or((name, Role::Function), |id| (id, Role::RdmaOnly));
            Some(JournalKey {
                role,
                device: device.parse().ok()?,
            })
        };
        let files = [
            record::list(&self.directory, "json")?,
            record::list(&self.directory, "draft")?,
        ];
        Ok(files.into_iter().flatten().filter_map(key).collect())
    }

    /// Every journal that can be read, in the order of their undo.
    pub fn readable(&self) -> Result<impl Iterator<Item = Journal>> {
        Ok(self
            .entries()?
            .into_iter()
            .filter_map(|key| match self.read(&key) {
                Ok(Found::Whole(journal)) => Some(journal),
                _ => None,
            }))
    }

    /// Reads a journal. Without the device's lock, the answer may be out of date at once.
    pub fn read(&self, key: &JournalKey) -> Result<Found<Journal>> {
        record::read(&self.path(key))
    }

    /// Writes the journal of the locked device.
    pub fn write(&self, lock: &DeviceLock, journal: &Journal) -> Result<()> {
        record::write(&self.path(&lock.key(journal.role)), journal)
    }

    /// Removes a journal of the locked device.
    pub fn remove(&self, lock: &DeviceLock, role: Role) -> Result<()> {
        record::remove(&self.path(&lock.key(role)))
    }

    /// Removes a journal that is cut short or was never renamed into place, unless another call has the device's lock.
    pub async fn remove_if_incomplete(&self, key: &JournalKey) -> Result<()> {
        let Ok(lock) = DeviceLock::acquire_within(&key.device, Duration::ZERO).await else {
            return Ok(());
        };
        match self.read(key)? {
            Found::Whole(_) => return Ok(()),
            Found::Missing => {}
            Found::Damaged(how) => log::warn!(
                "removing {}, which is damaged: {how}",
                self.path(key).display()
            ),
        }
        self.remove(&lock, key.role)
    }
}
