//! This node: records and locks under `dataDir`, and sandboxes as the kernel shows them.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use sandbox::record::{self, Found};
use sandbox::{Lock, Observer, Sandbox};
use serde::{Deserialize, Serialize};
use topology::DeviceId;

use super::{
    AttachmentRecord, DeviceRecord, DeviceState, Identity, NodeState, RecordState, SandboxState,
    Scope,
};
use crate::store::Location;

// A record's directory gives its state: a rename needs no free space, and every call can look for released
// records without reading the others.
const ATTACHED: &str = "attached";
const RELEASED: &str = "released";
const LOCKS: &str = "locks";
const DEVICES: &str = "devices";
/// Released records beyond this many are kept only if they name a Lease that is known to exist.
const MAX_PENDING: usize = 64;

#[derive(Serialize, Deserialize)]
struct RecordFile {
    store: Location,
    attachment: AttachmentRecord,
}

impl record::Record for RecordFile {
    const VERSION: u32 = 1;
    const IS_DURABLE: bool = false;
}

#[derive(Serialize, Deserialize)]
struct DeviceFile {
    store: Location,
    device: DeviceRecord,
}

// A power cut is a reboot, after which every Lease is written again before its address is used.
impl record::Record for DeviceFile {
    const VERSION: u32 = 1;
    const IS_DURABLE: bool = false;
}

/// An attachment's or a device's lock, whose file is removed on drop.
#[derive(Debug)]
pub struct Guard(Option<Lock>);

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.take().map(Lock::remove) {
            log::warn!("{error:#}");
        }
    }
}

/// The records of one `dataDir`, as far as they concern one store.
#[derive(Debug)]
pub struct LocalNode {
    identity: Identity,
    data_dir: PathBuf,
    directory: PathBuf,
    store: Location,
    lock_wait: Duration,
    sees_every_file: bool,
}

impl LocalNode {
    /// The records under `data_dir`. A lock is waited for at most `lock_wait`.
    pub fn new(identity: Identity, data_dir: &Path, store: Location, lock_wait: Duration) -> Self {
        Self {
            identity,
            data_dir: data_dir.to_owned(),
            directory: data_dir.join("ipam"),
            store,
            lock_wait,
            sees_every_file: true,
        }
    }

    /// For a process in a container, to which a kubeconfig that is out of sight must not look removed.
    pub fn in_container(self) -> Self {
        Self {
            sees_every_file: false,
            ..self
        }
    }

    fn serves_store(&self, store: &Location) -> bool {
        if self.sees_every_file {
            self.store.replaces(store)
        } else {
            self.store == *store
        }
    }

    fn is_elsewhere(&self, file: &RecordFile) -> bool {
        !self.serves_store(&file.store) && self.identity.owns(&file.attachment.pod_holder)
    }

    /// The store that new records name.
    pub fn store(&self) -> &Location {
        &self.store
    }

    /// Turns to the store that an attachment's record names, since the config may have been edited after its ADD.
    pub fn with_store_of_record(mut self, key: &str) -> Result<Self> {
        if let (Found::Whole(file), _) = self.read(key)?
            && self.is_elsewhere(&file)
        {
            self.store = file.store;
        }
        Ok(self)
    }

    /// Drops a released record with no known Lease once many are pending, since each retry in an outage adds a record.
    /// The node's sweep frees any Lease that does exist.
    pub fn limit_pending(&self, key: &str) -> Result<()> {
        if self.keys(Scope::Released)?.len() > MAX_PENDING
            && let Some(_guard) = self.try_lock(key)?
            && let RecordState::Released(record) = self.load(key)?
            && record
                .reservations
                .iter()
                .all(|reservation| reservation.revision.is_none())
        {
            self.forget(key)?;
        }
        Ok(())
    }

    fn path(&self, directory: &str, key: &str) -> PathBuf {
        self.directory
            .join(directory)
            .join(key)
            .with_extension(extension_in(directory))
    }

    fn device_path(&self, device: &DeviceId) -> PathBuf {
        self.directory.join(DEVICES).join(format!("{device}.json"))
    }

    fn read_device(&self, path: &Path) -> Result<DeviceState> {
        let Found::Whole(DeviceFile { store, mut device }) = record::read(path)? else {
            return Ok(DeviceState::Missing);
        };
        if !self.store.is_same_as(&store) {
            if !self.serves_store(&store) {
                return Ok(DeviceState::InOtherStore);
            }
            // The kubeconfig that was removed may have led to another namespace.
            device.confirmed_until = 0;
        }
        Ok(DeviceState::Recorded(Box::new(device)))
    }

    fn read(&self, key: &str) -> Result<(Found<RecordFile>, &'static str)> {
        match record::read(&self.path(ATTACHED, key))? {
            Found::Missing => Ok((record::read(&self.path(RELEASED, key))?, RELEASED)),
            found => Ok((found, ATTACHED)),
        }
    }

    /// Moves a record between directories. A missing record is not an error.
    fn move_record(&self, key: &str, from: &str, to: &str) -> Result<()> {
        // Both directories are made at the first ADD, so that no DEL has to make one on a full disk.
        let mut missing = [from, to]
            .map(|directory| self.directory.join(directory))
            .into_iter()
            .filter(|path| !path.is_dir());
        let made = missing.try_for_each(fs::create_dir_all);
        match made.and_then(|()| fs::rename(self.path(from, key), self.path(to, key))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            moved => record::with_disk_hint(moved, "write in", &self.directory),
        }
    }
}

fn extension_in(directory: &str) -> &'static str {
    if directory == LOCKS { "lock" } else { "json" }
}

impl NodeState for LocalNode {
    type Guard = Guard;

    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    async fn lock(&self, key: &str) -> Result<Guard> {
        Ok(Guard(Some(
            Lock::acquire(&self.path(LOCKS, key), self.lock_wait).await?,
        )))
    }

    fn try_lock(&self, key: &str) -> Result<Option<Guard>> {
        Ok(Lock::try_acquire(&self.path(LOCKS, key))?.map(|lock| Guard(Some(lock))))
    }

    fn keys(&self, scope: Scope) -> Result<Vec<String>> {
        let directories: &[&str] = match scope {
            Scope::All => &[ATTACHED, RELEASED, LOCKS],
            Scope::Released => &[RELEASED],
        };
        let mut keys = BTreeSet::new();
        for directory in directories {
            let paths = record::list(&self.directory.join(directory), extension_in(directory))?;
            keys.extend(
                paths
                    .iter()
                    .filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned())),
            );
        }
        Ok(Vec::from_iter(keys))
    }

    fn attached(&self) -> Result<Vec<AttachmentRecord>> {
        let mut records = Vec::new();
        for path in record::list(&self.directory.join(ATTACHED), "json")? {
            if let Ok(Found::Whole(RecordFile { store, attachment })) = record::read(&path)
                && self.serves_store(&store)
                && self.identity.shares_boot_with(&attachment.pod_holder)
            {
                records.push(attachment);
            }
        }
        Ok(records)
    }

    fn load_any(&self, key: &str) -> Result<RecordState> {
        Ok(match self.read(key)? {
            (Found::Missing, _) => RecordState::Missing,
            (Found::Damaged(_), _) => RecordState::Damaged,
            (Found::Whole(file), _) if self.is_elsewhere(&file) => RecordState::InOtherStore,
            (Found::Whole(file), RELEASED) => RecordState::Released(file.attachment),
            (Found::Whole(file), _) => RecordState::Attached(file.attachment),
        })
    }

    fn save(&self, key: &str, record: &AttachmentRecord) -> Result<()> {
        self.move_record(key, RELEASED, ATTACHED)?;
        record::write(
            &self.path(ATTACHED, key),
            &RecordFile {
                store: self.store.clone(),
                attachment: record.clone(),
            },
        )
    }

    fn mark_released(&self, key: &str) -> Result<()> {
        self.move_record(key, ATTACHED, RELEASED)
    }

    fn forget(&self, key: &str) -> Result<()> {
        record::remove(&self.path(ATTACHED, key))?;
        record::remove(&self.path(RELEASED, key))
    }

    fn devices(&self) -> Result<Vec<DeviceRecord>> {
        let mut records = Vec::new();
        for path in record::list(&self.directory.join(DEVICES), "json")? {
            if let Ok(DeviceState::Recorded(record)) = self.read_device(&path) {
                records.push(*record);
            }
        }
        Ok(records)
    }

    fn load_device(&self, device: &DeviceId) -> Result<DeviceState> {
        self.read_device(&self.device_path(device))
    }

    fn save_device(&self, device: &DeviceRecord) -> Result<()> {
        let path = self.device_path(&device.holder.device);
        if device.reservations.is_empty() {
            return record::remove(&path);
        }
        let file = DeviceFile {
            store: self.store.clone(),
            device: device.clone(),
        };
        record::write(&path, &file)
    }

    fn uptime(&self) -> Result<Duration> {
        sandbox::uptime()
    }

    fn liveness(&self, sandboxes: &[&Sandbox]) -> Result<Vec<SandboxState>> {
        let observer = Observer::new()?;
        let liveness = |sandbox: &&Sandbox| match observer.liveness(sandbox) {
            sandbox::Liveness::Alive(_) => SandboxState::Alive,
            sandbox::Liveness::Gone => SandboxState::Gone,
            sandbox::Liveness::Unknown(reason) => SandboxState::Unknown(reason),
        };
        Ok(sandboxes.iter().map(liveness).collect())
    }
}
