//! The one undo of a journal, which serves a failed ADD, DEL, GC, a sweep, and the next ADD that finds a dead owner.

use anyhow::{Context, Error, Result};
use log::{info, warn};
use model::{ErrorKind, Failures, WithKind};
use sandbox::Owner;
use sandbox::record::{self, Found};
use vf::{DeviceLocation, DeviceLock, HostDevices, Journal, JournalKey, JournalStore, Role};

use crate::AddressSource;
use crate::pending::{ReleaseCall, ReleaseQueue};
use crate::source::alongside;

/// How far an undo got.
pub enum Undo {
    /// The device is back, and the journal is gone.
    Complete,
    /// The journal stays, marked so that any later call finishes the undo.
    Unfinished(Error),
}

impl Undo {
    pub fn into_result(self) -> Result<()> {
        match self {
            Self::Complete => Ok(()),
            Self::Unfinished(error) => Err(error),
        }
    }
}

/// Returns devices to the host, and their addresses to the source.
pub struct Releaser<'a, S> {
    pub node: &'a HostDevices,
    pub store: &'a JournalStore,
    pub source: &'a S,
}

impl<'a, S: AddressSource> Releaser<'a, S> {
    pub fn new(node: &'a HostDevices, store: &'a JournalStore, source: &'a S) -> Self {
        Self {
            node,
            store,
            source,
        }
    }

    pub fn queue(&self) -> ReleaseQueue<'_, S> {
        ReleaseQueue {
            store: self.store,
            source: self.source,
        }
    }

    /// Undoes a journal whose owner is dead, is done with the device, or is `retrying`. Any other owner is an error.
    pub async fn reclaim(
        &self,
        lock: &DeviceLock,
        role: Role,
        retrying: Option<&Owner>,
    ) -> Result<()> {
        let key = lock.key(role);
        let device = lock.device();
        let journal = match self.store.read(&key)? {
            Found::Whole(journal) => journal,
            Found::Missing => return Ok(()),
            Found::Damaged(how) => {
                warn!(
                    "{} is damaged ({how}), so the device is taken as it is",
                    self.store.path(&key).display()
                );
                return self.store.remove(lock, role);
            }
        };
        let owner = &journal.owner;
        let holder = match &journal.pod {
            Some(pod) => format!("pod {pod} ({owner})"),
            None => owner.to_string(),
        };
        if retrying != Some(owner)
            && let Some(reason) = journal.reason_to_keep(self.node).await?
        {
            return Err(ErrorKind::DeviceBusy.error(format_args!(
                "deviceID is \"{device}\", which {holder} holds, and {reason}: try again once that pod is deleted"
            )));
        }
        info!("{device}: undoing what {holder} left");
        self.release(lock, journal, ReleaseCall::Stored)
            .await?
            .into_result()
            .with_context(|| format!("{device} is not yet as it was before {holder}"))
            .with_kind(ErrorKind::DeviceBusy)
    }

    /// Locks a device and undoes its journal, if `is_stale` picks that journal.
    pub async fn release_if(
        &self,
        key: &JournalKey,
        is_stale: impl AsyncFn(&Journal) -> bool,
        call_kind: ReleaseCall,
    ) -> Result<Option<Undo>> {
        // Reading first spares the wait for the lock of another pod's device.
        match self.store.read(key)? {
            Found::Whole(journal) if is_stale(&journal).await => {}
            Found::Whole(_) => return Ok(None),
            Found::Missing | Found::Damaged(_) => {
                return self.store.remove_if_incomplete(key).await.map(|()| None);
            }
        }
        let lock = DeviceLock::acquire(&key.device).await?;
        match self.store.read(key)? {
            Found::Whole(journal) if is_stale(&journal).await => {
                info!("{}: taking it back from {}", key.device, journal.owner);
                self.release(&lock, journal, call_kind).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Returns the device and then the addresses. An error means that the journal could not be removed or marked.
    pub async fn release(
        &self,
        lock: &DeviceLock,
        mut journal: Journal,
        call_kind: ReleaseCall,
    ) -> Result<Undo> {
        if let Err(error) = self.undo(&mut journal, call_kind).await {
            journal.is_released = true;
            self.store.write(lock, &journal)?;
            return Ok(Undo::Unfinished(error));
        }
        self.store.remove(lock, journal.role)?;
        Ok(Undo::Complete)
    }

    async fn undo(&self, journal: &mut Journal, call_kind: ReleaseCall) -> Result<()> {
        let node = self.node;
        let plan = &journal.plan;
        let mut location = None;
        if journal.device_is_unchanged(node)? {
            let found = location.insert(DeviceLocation::from_liveness(journal.liveness().await?)?);
            vf::recall(node, plan, found).await?;
        }
        // The addresses are off the link now, so their release can overlap the rest of the undo.
        let restore = async {
            match &location {
                Some(location) => vf::restore(node, plan, location).await,
                None => Ok(()),
            }
        };
        let (released, restored) =
            alongside(self.queue().release(journal, call_kind), restore).await;
        let mut failures = Failures::default();
        if failures.note(released).is_some() {
            journal.ipam = None;
        }
        failures.note(restored);
        if location.is_some()
            && let Some(uverbs) = plan.uverbs()
            && let Some(uid) = journal.pod.as_ref().and_then(|pod| pod.uid.as_ref())
            && let Ok(files) = node.sysfs.rdma_files(&plan.device)
            && !files.iter().any(|file| file.ends_with(uverbs))
        {
            failures.note(vf::record_renumbering(&plan.device, uid, uverbs));
        }
        if let Some(path) = &journal.device_info {
            failures.note(record::remove(path));
        }
        failures.finish()
    }
}
