//! DEL and GC. Both work from the journals, so no fault in a config can hold them up.

use std::path::Path;

use anyhow::Result;
use cni::{Call, Ipam};
use log::{info, warn};
use model::Failures;
use model::{Attachment, ErrorKind, UnknownKeys};
use netlink::Namespace;
use sandbox::Owner;
use sandbox::record::Found;
use topology::DeviceId;
use vf::{
    DeviceLocation, DeviceLock, Entry, HostDevices, Journal, JournalStore, NetnsHandle, Role,
    upstream,
};

use crate::config::{self, CompatMode, Settings};

struct Teardown<'a> {
    call: &'a Call,
    role: Role,
    journal_store: JournalStore,
    node: HostDevices,
}

pub async fn del(call: &Call, attachment: &Attachment, netns: Option<&Path>) -> Result<()> {
    let teardown = Teardown::start(call)?;
    let Teardown {
        journal_store,
        node,
        role,
        ..
    } = &teardown;
    let owner = Owner::new(&call.network, attachment);
    let ipam = Ipam::of(call)
        .unwrap_or_default()
        .filter(|_| *role == Role::Function);
    let device: Option<DeviceId> = call
        .config
        .section("deviceID", UnknownKeys::Ignore)
        .unwrap_or_default();

    // What is left keeps its journal or its cache file, and failing would only keep the pod from ending.
    let later =
        |error: anyhow::Error| warn!("a later call will finish the DEL of {owner}: {error:#}");
    let mut is_accounted_for = false;
    for entry in teardown.entries()? {
        // Another device's unreadable journal is not this pod's trouble.
        if device.as_ref() != Some(&entry.device) && journal_store.read(&entry).is_err() {
            continue;
        }
        if let Some(undone) = teardown
            .release(
                &entry,
                async |journal| journal.owner == owner,
                ipam.as_ref(),
            )
            .await?
        {
            undone.unwrap_or_else(later);
            is_accounted_for |= entry.role == Role::Function;
        }
    }
    // An address is freed only once its link has left the pod.
    let mut may_be_in_use = false;
    for inherited in upstream::attachments(*role)
        .iter()
        .filter(|inherited| inherited.is(&call.network, attachment))
    {
        may_be_in_use |= inherited
            .release(node, journal_store, netns)
            .await
            .map_err(later)
            .is_err();
    }
    if *role == Role::RdmaOnly {
        return Ok(());
    }
    if !is_accounted_for {
        if let (Some(device), Some(netns)) = (device, netns) {
            may_be_in_use |= teardown
                .recover_stray(&device, attachment, netns)
                .await
                .map_err(later)
                .is_err();
        }
        if !may_be_in_use {
            teardown.give_back(&owner, ipam.as_ref()).await?;
        }
    }
    if ipam.is_some() && !journal_store.is_owed_by(&owner)? {
        journal_store.pay_debts_in_passing(&call.network).await;
    }
    Ok(())
}

pub async fn gc(call: &Call, valid: Option<&[Attachment]>) -> Result<()> {
    let teardown = Teardown::start(call)?;
    let Teardown {
        journal_store,
        node,
        role,
        ..
    } = &teardown;
    let mut failures = Failures::default();
    let is_stale = async |journal: &Journal| {
        journal.owner.network == call.network
            && match valid {
                Some(valid) => !valid.contains(&journal.owner.attachment()),
                None => journal
                    .reason_to_keep(node)
                    .await
                    .is_ok_and(|reason| reason.is_none()),
            }
    };
    let mut is_all_back = true;
    for entry in teardown.entries()? {
        let undone = teardown
            .release(&entry, &is_stale, None)
            .await
            .and_then(|undone| undone.unwrap_or(Ok(())));
        is_all_back &= failures.note(undone).is_some();
    }
    for inherited in valid
        .map(|valid| upstream::stale_attachments(*role, &call.network, valid))
        .unwrap_or_default()
    {
        is_all_back &= failures
            .note(inherited.release(node, journal_store, None).await)
            .is_some();
    }
    if *role == Role::Function {
        failures.note(
            journal_store
                .pay_debts(|owner| owner.network == call.network)
                .await,
        );
        // The IPAM would free the address of a link that is still in a pod.
        if let Some(ipam) = failures
            .note(Ipam::of(call))
            .flatten()
            .filter(|_| is_all_back)
        {
            failures.note(ipam.gc().await);
        }
    }
    failures.finish()
}

impl<'a> Teardown<'a> {
    fn start(call: &'a Call) -> Result<Self> {
        config::start_log(call);
        Ok(Self {
            call,
            role: CompatMode::of(call).role(),
            journal_store: config::journal_store(call),
            node: HostDevices::open()?,
        })
    }

    fn entries(&self) -> Result<Vec<Entry>> {
        Ok(self
            .journal_store
            .entries()?
            .into_iter()
            .filter(|entry| entry.role <= self.role)
            .collect())
    }

    /// Undoes a journal if its owner is one of those that have let go, and returns how that went.
    async fn release(
        &self,
        entry: &Entry,
        has_let_go: impl AsyncFn(&Journal) -> bool,
        ipam: Option<&Ipam>,
    ) -> Result<Option<Result<()>>> {
        // Reading first spares the wait for the lock of a device that is someone else's.
        match self.journal_store.read(entry)? {
            Found::Whole(journal) if has_let_go(&journal).await => {}
            Found::Whole(_) => return Ok(None),
            Found::Missing | Found::Damaged(_) => {
                return self.journal_store.tidy(entry).await.map(|()| None);
            }
        }
        let lock = DeviceLock::acquire(&entry.device).await?;
        match self.journal_store.read(entry)? {
            Found::Whole(journal) if has_let_go(&journal).await => {
                info!("{}: taking it back from {}", entry.device, journal.owner);
                self.journal_store
                    .release(&self.node, &lock, journal, ipam)
                    .await
                    .map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Takes the device out of the pod although its journal is lost, so that the address is off it before it is freed.
    async fn recover_stray(
        &self,
        device: &DeviceId,
        attachment: &Attachment,
        netns: &Path,
    ) -> Result<()> {
        let Some(namespace) = Namespace::at(netns)? else {
            return Ok(());
        };
        let pod = NetnsHandle::enter(namespace)?;
        let settings = Settings::of(self.call)
            .map(|settings| settings.request.settings)
            .unwrap_or_default();
        let Some(plan) = self
            .node
            .plan_of_stray(device, &settings, &pod, &attachment.ifname)?
        else {
            return Ok(());
        };
        let lock = DeviceLock::acquire(device).await?;
        let is_inherited = upstream::attachments(Role::Function)
            .iter()
            .any(|one| one.device() == device);
        if is_inherited
            || self
                .journal_store
                .path(&lock.entry(Role::Function))
                .exists()
        {
            return Ok(());
        }
        warn!("{device} has no journal, so it comes back without its first name and MAC");
        self.node.undo(&plan, &DeviceLocation::Pod(pod)).await
    }

    /// Frees the addresses of an owner who has no journal.
    async fn give_back(&self, owner: &Owner, ipam: Option<&Ipam>) -> Result<()> {
        if self.journal_store.is_owed_by(owner)? {
            let paid = self.journal_store.pay_debts(|debtor| debtor == owner).await;
            paid.unwrap_or_else(|error| warn!("a later call will try again: {error:#}"));
            return Ok(());
        }
        let Some(ipam) = ipam else { return Ok(()) };
        let never_worked = [
            ErrorKind::IncompatibleVersion,
            ErrorKind::UnsupportedField,
            ErrorKind::Undecodable,
            ErrorKind::InvalidConfig,
        ];
        match self
            .journal_store
            .give_back_unrecorded(self.call, owner, ipam)
            .await
        {
            Err(error) if never_worked.contains(&ErrorKind::from_error(&error)) => {
                warn!("this config can have given {owner} no address: {error:#}");
                Ok(())
            }
            outcome => outcome,
        }
    }
}
