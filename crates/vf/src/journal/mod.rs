//! Who holds each device, and what they are owed.

mod debt;
mod idle;

mod release;
#[cfg(test)]
mod tests;
mod unique;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use cni::Environment;
use model::Pod;
use sandbox::record::{self, Found, Record};
use sandbox::{Lock, Owner, Sandbox};
use serde::{Deserialize, Serialize};
use topology::DeviceId;

use crate::{Plan, Role, upstream, wait};
pub use debt::{IpamCall, PendingRelease};
pub use idle::UverbsNumber;
pub use unique::IdentityLocks;

/// Locks are apart from the journals, so that a device comes back even when their disk is full or read-only.
pub(crate) const RUN_DIR: &str = "/run/railyard/vf";
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// One device's attachment. It is written before the first change, and removed after the last step of the undo.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    /// Who holds the device.
    pub owner: Owner,
    /// The owner's pod, for people.
    pub pod: Option<Pod>,
    /// The owner's namespace.
    pub sandbox: Sandbox,
    /// How much of the device is held.
    pub role: Role,
    /// [`topology::Sysfs::instance`] of the device.
    pub instance: Option<u64>,
    /// What the device was like, and what is done to it.
    pub plan: Plan,
    /// The call that may have taken addresses, until they are given back.
    pub ipam: Option<IpamCall>,
    /// Multus's device-info file, if it is written.
    pub device_info: Option<PathBuf>,
    /// Whether the owner has let go and the undo could not finish, so that anyone may try it again.
    pub is_released: bool,
}

impl Journal {
    /// Its pod for a message, or else its owner.
    pub fn holder(&self) -> String {
        self.pod
            .as_ref()
            .map_or(self.owner.to_string(), |pod| format!("pod {pod}"))
    }
}

impl Record for Journal {
    const VERSION: u32 = 1;
    // A power cut resets the device too, and a sync can take seconds while the node unpacks images.
    const IS_DURABLE: bool = false;
}

/// The place of one journal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// Its role. Sorting by this puts journals in the order of their undo.
    pub role: Role,
    /// Its device.
    pub device: DeviceId,
}

/// The right to read and change one device and its journals.
#[derive(Debug)]
pub struct DeviceLock {
    device: DeviceId,
    _locks: (Lock, Option<Lock>),
}

impl DeviceLock {
    /// Waits for the device's lock, and for sriov-cni's on a node where that has run.
    pub async fn acquire(device: &DeviceId) -> Result<Self> {
        Self::acquire_within(device, LOCK_TIMEOUT).await
    }

    async fn acquire_within(device: &DeviceId, timeout: Duration) -> Result<Self> {
        let ours =
            wait::for_lock(&Path::new(RUN_DIR).join(format!("{device}.lock")), timeout).await?;
        let theirs = match upstream::lock_file(device) {
            Some(path) => Some(wait::for_lock(&path, timeout).await?),
            None => None,
        };
        Ok(Self {
            device: device.clone(),
            _locks: (ours, theirs),
        })
    }

    /// The device.
    pub fn device(&self) -> &DeviceId {
        &self.device
    }

    /// The place of one of its journals.
    pub fn entry(&self, role: Role) -> Entry {
        Entry {
            role,
            device: self.device.clone(),
        }
    }
}

/// A node's journals, and the addresses that are still to be given back.
#[derive(Clone, Debug)]
pub struct JournalStore {
    directory: PathBuf,
    environment: Environment,
    ipam_root: Option<PathBuf>,
}

impl JournalStore {
    /// The ledger under a `dataDir`. IPAMs of earlier calls run in `environment`, which needs `CNI_PATH`.
    pub fn new(data_dir: &Path, environment: &Environment) -> Self {
        Self {
            directory: data_dir.join("vf"),
            environment: environment.clone(),
            ipam_root: None,
        }
    }

    /// With another root folder for those IPAMs.
    pub fn running_ipams_under(self, root: Option<&Path>) -> Self {
        Self {
            ipam_root: root.map(Path::to_owned),
            ..self
        }
    }

    /// The folder of the journals.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The file of one journal.
    pub fn path(&self, Entry { role, device }: &Entry) -> PathBuf {
        self.directory.join(if *role == Role::Function {
            format!("{device}.json")
        } else {
            format!("{device}.rdma.json")
        })
    }

    /// Every journal, and every one that a killed call had begun to write, in the order of their undo.
    pub fn entries(&self) -> Result<BTreeSet<Entry>> {
        let entry = |path: PathBuf| {
            let name = path
                .file_name()?
                .to_str()?
                .trim_end_matches(".draft")
                .strip_suffix(".json")?;
            let (device, role) = name
                .strip_suffix(".rdma")
                .map_or((name, Role::Function), |id| (id, Role::RdmaOnly));
            Some(Entry {
                role,
                device: device.parse().ok()?,
            })
        };
        let files = [
            record::list(&self.directory, "json")?,
            record::list(&self.directory, "draft")?,
        ];
        Ok(files.into_iter().flatten().filter_map(entry).collect())
    }

    /// Reads a journal. Without its device's lock, the answer may be out of date at once.
    pub fn read(&self, entry: &Entry) -> Result<Found<Journal>> {
        record::read(&self.path(entry))
    }

    /// Writes the journal of the locked device.
    pub fn write(&self, lock: &DeviceLock, journal: &Journal) -> Result<()> {
        record::write(&self.path(&lock.entry(journal.role)), journal)
    }

    /// Removes a journal that says nothing: one that is cut short or was never put in place. It waits for no one.
    pub async fn tidy(&self, entry: &Entry) -> Result<()> {
        let Ok(_lock) = DeviceLock::acquire_within(&entry.device, Duration::ZERO).await else {
            return Ok(());
        };
        match self.read(entry)? {
            Found::Whole(_) => Ok(()),
            Found::Missing => record::remove(&self.path(entry)),
            Found::Damaged(how) => {
                log::warn!(
                    "removing {}, which is damaged: {how}",
                    self.path(entry).display()
                );
                record::remove(&self.path(entry))
            }
        }
    }
}
