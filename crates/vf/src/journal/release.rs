//! The one undo, which serves a failed ADD, DEL, GC, a sweep, and the next ADD that finds a dead owner.

use std::time::Duration;

use anyhow::{Context, Result};
use cni::Ipam;
use log::{info, warn};
use model::{ErrorKind, WithKind};
use sandbox::record::{self, Found};
use sandbox::{Liveness, Observer, Owner};

use super::{DeviceLock, Journal, JournalStore};
use crate::{DeviceLocation, HostDevices, Role, promise, wait};
use model::Failures;

/// The sockets of a pod's last processes keep its namespace for a moment, out of anyone's sight.
const DYING_TIMEOUT: Duration = Duration::from_secs(2);

impl Journal {
    /// Whether the device is still the one that was changed. A reboot, or making the VFs anew, undoes everything.
    pub fn is_of_present_device(&self, node: &HostDevices) -> Result<bool> {
        Ok(self.sandbox.boot_id == sandbox::boot_id()?
            && node.sysfs.instance(&self.plan.device) == self.instance)
    }

    /// Why the device may not be taken from its owner; none if the owner has let go or is proven dead.
    pub async fn reason_to_keep(&self, node: &HostDevices) -> Result<Option<String>> {
        if self.is_released || !self.is_of_present_device(node)? {
            return Ok(None);
        }
        Ok(match self.liveness().await? {
            Liveness::Gone => None,
            Liveness::Alive(_) => Some("its namespace still exists".into()),
            Liveness::Unknown(reason) => Some(reason),
        })
    }

    async fn liveness(&self) -> Result<Liveness> {
        let observer = Observer::new()?;
        let look = || {
            Ok(Some(observer.liveness(&self.sandbox))
                .filter(|seen| !matches!(seen, Liveness::Unknown(_))))
        };
        Ok(wait::until(DYING_TIMEOUT, look)
            .await?
            .unwrap_or_else(|| observer.liveness(&self.sandbox)))
    }
}

impl JournalStore {
    /// Undoes a journal whose owner is dead, has let go, or is `claimant`. Any other owner means "try later".
    pub async fn reclaim(
        &self,
        node: &HostDevices,
        lock: &DeviceLock,
        role: Role,
        claimant: Option<&Owner>,
    ) -> Result<()> {
        let entry = lock.entry(role);
        let journal = match self.read(&entry)? {
            Found::Whole(journal) => journal,
            Found::Missing => return Ok(()),
            Found::Damaged(how) => {
                warn!(
                    "{} is damaged ({how}), so the device is taken as it is",
                    self.path(&entry).display()
                );
                return record::remove(&self.path(&entry));
            }
        };
        let Journal { owner, pod, .. } = &journal;
        let holder = pod
            .as_ref()
            .map_or_else(|| owner.to_string(), |pod| format!("pod {pod} ({owner})"));
        if claimant != Some(owner)
            && let Some(reason) = journal.reason_to_keep(node).await?
        {
            return Err(ErrorKind::TryLater.error(format_args!(
                "deviceID is \"{}\", which {holder} holds, and {reason}: try again once that pod is deleted",
                entry.device
            )));
        }
        info!("{}: undoing what {holder} left", entry.device);
        let released = self.release(node, lock, journal, None).await?;
        released
            .with_context(|| format!("{} is not yet as it was before {holder}", entry.device))
            .with_kind(ErrorKind::TryLater)
    }

    /// Gives back the device and then the addresses, through `ipam` or else the journal's own.
    ///
    /// The inner error is what could not be undone yet: the journal stays, marked so that any later call finishes it.
    /// The outer one is a failure to keep that note.
    pub async fn release(
        &self,
        node: &HostDevices,
        lock: &DeviceLock,
        mut journal: Journal,
        ipam: Option<&Ipam>,
    ) -> Result<Result<()>> {
        let undone = self.undo(node, &mut journal, ipam).await;
        if undone.is_ok() {
            record::remove(&self.path(&lock.entry(journal.role)))?;
        } else {
            self.write(
                lock,
                &Journal {
                    is_released: true,
                    ..journal
                },
            )?;
        }
        Ok(undone)
    }

    async fn undo(
        &self,
        node: &HostDevices,
        journal: &mut Journal,
        ipam: Option<&Ipam>,
    ) -> Result<()> {
        let mut place = None;
        if journal.is_of_present_device(node)? {
            let found = place.insert(DeviceLocation::from_liveness(journal.liveness().await?)?);
            node.recall(&journal.plan, found).await?;
        }
        let restore = async {
            let Some(place) = &place else { return Ok(()) };
            node.restore(&journal.plan, place).await
        };
        let (given_back, restored) = wait::alongside(self.give_back(journal, ipam), restore).await;
        let mut failures = Failures::default();
        if failures.note(given_back).is_some() {
            journal.ipam = None;
        }
        failures.note(restored);
        if let (Some(promised), Some(uid)) = (
            journal.plan.uverbs(),
            journal.pod.as_ref().and_then(|it| it.uid.as_ref()),
        ) && node
            .sysfs
            .rdma_files(&journal.plan.device)
            .is_ok_and(|now| !now.iter().any(|it| it.ends_with(promised)))
            && place.is_some()
        {
            failures.note(promise::note_renumbered(
                &journal.plan.device,
                uid,
                promised,
            ));
        }
        failures.note(
            journal
                .device_info
                .as_deref()
                .map_or(Ok(()), record::remove),
        );
        failures.finish()
    }
}
