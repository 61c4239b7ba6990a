//! Changing VFs that no pod has. Each has a journal meanwhile, so that any later call finishes the work of a killed one.

use anyhow::{Context, Result, ensure};
use netlink::{Guid, PeerId};
use sandbox::record::Found;
use sandbox::{Owner, Sandbox};
use topology::DeviceId;

use super::{DeviceLock, Entry, Journal, JournalStore};
use crate::{Change, GuidRepair, HostDevices, Observed, Original, Plan, Request, Role};
use model::Failures;

/// Stands for the container, the interface and the network in the journals.
const NAME: &str = "rebind";

/// What a rebind may do to a VF's `uverbsN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UverbsNumber {
    /// A container may have been given it, so a rebind that would change it is refused.
    Keep,
    /// No container has been given it.
    MayChange,
}

impl HostDevices {
    /// What a VF on the host is like.
    pub async fn observe_idle(&self, device: &DeviceId, number: UverbsNumber) -> Result<Observed> {
        let mut request = Request::default();
        request.rdma.may_renumber = number == UverbsNumber::MayChange;
        // The link stays where it is, so the host stands in for the pod.
        self.observe(
            (device, self.identify(device, &request)?),
            &request,
            &self.host,
            &NAME.parse()?,
        )
        .await
    }
}

impl JournalStore {
    /// Rebinds the locked VFs, which take the lowest free `uverbsN` in this order, and leaves all else as it was.
    pub async fn rebind(&self, node: &HostDevices, locks: &[DeviceLock]) -> Result<()> {
        let mut journals = Vec::new();
        for lock in locks {
            let Observed {
                device,
                index,
                original,
                ..
            } = node
                .observe_idle(lock.device(), UverbsNumber::MayChange)
                .await?;
            journals.push(self.begin(
                node,
                lock,
                Plan {
                    device,
                    index,
                    original,
                    changes: vec![Change::Rebind],
                },
            )?);
        }
        let mut failures = Failures::default();
        failures.note(
            node.rebind_in_order(&Vec::from_iter(
                journals.iter().map(|journal| &journal.plan),
            ))
            .await,
        );
        for (lock, journal) in locks.iter().zip(journals) {
            failures.note(self.release(node, lock, journal, None).await.flatten());
        }
        failures.finish()
    }

    /// Gives the locked VF a node GUID of its own.
    pub async fn repair_guid(
        &self,
        node: &HostDevices,
        lock: &DeviceLock,
        repair: GuidRepair<'_>,
        number: UverbsNumber,
    ) -> Result<()> {
        let observed = node.observe_idle(lock.device(), number).await?;
        let plan = repair.plan(&observed);
        // The undo of an InfiniBand repair rebinds whatever that does to the number.
        drop(node.lock_keeping_uverbs(&plan).await?);
        let journal = self.begin(node, lock, plan)?;
        let mut failures = Failures::default();
        if journal.plan.mending_mac().is_some() {
            failures.note(
                node.apply(&journal.plan, &node.host, &journal.owner.ifname)
                    .await,
            );
        }
        failures.note(self.release(node, lock, journal, None).await.flatten());
        failures.finish()?;
        let guid_of = |observed: Observed| {
            observed
                .original
                .rdma
                .map(|rdma| rdma.guid)
                .filter(|it| !Guid::is_blank(*it))
        };
        let (before, after) = (
            guid_of(observed),
            guid_of(node.observe_idle(lock.device(), number).await?),
        );
        ensure!(
            after.is_some() && after != before,
            "its driver did not take the GUID: set one with the vendor's tools"
        );
        Ok(())
    }

    /// Gives the locked VF the settings, names and MACs that it had earlier.
    pub async fn restore(
        &self,
        node: &HostDevices,
        lock: &DeviceLock,
        original: Original,
    ) -> Result<()> {
        let device = lock.device().clone();
        let plan = Plan {
            index: node.sysfs.function(&device)?.index,
            device,
            original,
            changes: Vec::new(),
        };
        self.release(node, lock, self.begin(node, lock, plan)?, None)
            .await
            .flatten()
    }

    /// Whether one of these changes to a VF was interrupted, or is under way.
    pub fn has_unfinished_change(&self, device: &DeviceId) -> Result<bool> {
        let found = self.read(&Entry {
            role: Role::Function,
            device: device.clone(),
        })?;
        Ok(matches!(found, Found::Whole(journal) if journal.owner == owner()?))
    }

    /// Finishes a change to a VF that was interrupted, if there is one.
    pub async fn finish_change(&self, node: &HostDevices, device: &DeviceId) -> Result<()> {
        let lock = DeviceLock::acquire(device).await?;
        if !self.has_unfinished_change(device)? {
            return Ok(());
        }
        self.reclaim(node, &lock, Role::Function, None)
            .await
            .context("cannot finish an interrupted rebind")
    }

    fn begin(&self, node: &HostDevices, lock: &DeviceLock, plan: Plan) -> Result<Journal> {
        // No namespace has this cookie or this ID, so the sandbox is proven gone.
        let (boot_id, host_cookie) = (sandbox::boot_id()?, node.host.netlink.cookie()?);
        let sandbox = Sandbox {
            boot_id,
            path: "/".into(),
            cookie: 0,
            host_cookie,
            peer_id: PeerId(i32::MAX),
        };
        let journal = Journal {
            owner: owner()?,
            pod: None,
            sandbox,
            role: Role::Function,
            instance: node.sysfs.instance(&plan.device),
            plan,
            ipam: None,
            device_info: None,
            is_released: true,
        };
        self.write(lock, &journal).map(|()| journal)
    }
}

fn owner() -> Result<Owner> {
    Ok(Owner {
        container_id: NAME.parse()?,
        ifname: NAME.parse()?,
        network: NAME.parse()?,
    })
}
