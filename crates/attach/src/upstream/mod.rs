//! Attachments that sriov-cni, ib-sriov-cni and rdma-cni made, so that a node can switch to Railyard with pods running.
//!
//! The attachments' addresses are not touched here: the runtime's DEL and GC reach the IPAM whoever made the
//! attachment.

pub mod cache;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use log::{info, warn};
use model::{Attachment, ErrorKind, NetworkName};
use netlink::Namespace;
use sandbox::{Owner, record};
use topology::DeviceId;
use vf::{
    DeviceChange, DeviceLocation, DeviceLock, DevicePlan, HostDevices, JournalStore, NetnsHandle,
    Role,
};

use cache::{Cached, Writer};

const ROOT: &str = "/var/lib/cni";

/// An attachment of one of upstream's plugins, as its cache file describes it.
pub(crate) struct UpstreamAttachment {
    writer: Writer,
    path: PathBuf,
    written: SystemTime,
    network: Option<String>,
    pub plan: DevicePlan,
}

impl UpstreamAttachment {
    fn read(writer: Writer, path: &Path) -> Result<Self> {
        let Cached { network, plan } = cache::decode(writer, &fs::read(path)?)?;
        Ok(Self {
            writer,
            path: path.to_owned(),
            written: path.metadata()?.modified()?,
            network,
            plan,
        })
    }

    fn is_on(&self, network: &NetworkName) -> bool {
        self.network.as_deref() == Some(network.as_str())
    }

    /// Whether the file describes this owner's attachment.
    pub fn belongs_to(&self, owner: &Owner) -> bool {
        let name = format!("{}-{}", owner.container_id, owner.ifname);
        match self.writer {
            Writer::Rdma => self.path.ends_with(format!("{}-{name}", owner.network)),
            _ => self.is_on(&owner.network) && self.path.ends_with(name),
        }
    }

    /// Whether this attachment is `other`, or rdma-cni's part of `other`. rdma-cni's file names cannot be split beyond
    /// doubt.
    fn is_part_of(&self, other: &Self) -> bool {
        let name = other.path.file_name().unwrap_or_default().to_string_lossy();
        let network = other.network.as_deref().unwrap_or_default();
        self.path == other.path
            || (self.writer == Writer::Rdma && self.path.ends_with(format!("{network}-{name}")))
    }

    /// Undoes the attachment for an owner that is done with it, and whose namespace may be at `netns`.
    pub async fn release(
        &self,
        node: &HostDevices,
        journal_store: &JournalStore,
        netns: Option<&Path>,
    ) -> Result<()> {
        let device = &self.plan.device;
        let lock = DeviceLock::acquire(device).await?;
        if !self.path.exists() {
            return Ok(());
        }
        let role = self.writer.role();
        let is_newer = |other: &Self| {
            other.writer == self.writer
                && other.plan.device == *device
                && other.written > self.written
        };
        if journal_store.path(&lock.key(role)).exists() || attachments(role).iter().any(is_newer) {
            warn!("{device} has a new owner, and is left alone");
            return record::remove(&self.path);
        }
        let mut namespace = netns.map_or(Ok(None), Namespace::at)?;
        if namespace.is_none() {
            namespace = allocated_namespace(device)?;
        }
        self.undo(node, namespace).await
    }

    async fn undo(&self, node: &HostDevices, namespace: Option<Namespace>) -> Result<()> {
        let device = &self.plan.device;
        let path = self.path.display();
        info!("{device}: undoing the attachment in {path}");
        // Upstream leaks its files, and a file from an earlier boot would write old values over the operator's.
        let is_outdated =
            namespace.is_none() && self.written.elapsed().unwrap_or_default() > sandbox::uptime()?;
        if !is_outdated && node.sysfs.instance(device).is_some() {
            let location = match namespace {
                Some(namespace) => DeviceLocation::Pod(NetnsHandle::enter(&namespace)?),
                None => DeviceLocation::OutOfReach(
                    "its namespace is not at its path, but may still exist".into(),
                ),
            };
            let undone = vf::undo(node, &self.plan_for(node)?, &location).await;
            undone.with_context(|| format!("cannot undo the attachment of {device} in {path}"))?;
        }
        if self.writer == Writer::Sriov {
            record::remove(&allocation_file(device))?;
        }
        record::remove(&self.path)
    }

    /// The files name no driver, so the present driver counts as the original. A userspace driver has no link to
    /// restore.
    fn plan_for(&self, node: &HostDevices) -> Result<DevicePlan> {
        let mut plan = self.plan.clone();
        plan.original.driver = node.sysfs.driver(&plan.device)?;
        if plan.original.driver.is_none() || plan.original.is_userspace() {
            plan.original.link = None;
            plan.original.rdma = None;
            plan.changes
                .retain(|change| *change != DeviceChange::Rebind);
        }
        Ok(plan)
    }
}

/// The file in which sriov-cni keeps the path of the namespace that has a device.
fn allocation_file(device: &DeviceId) -> PathBuf {
    Path::new(ROOT).join(format!("sriov/pci/{device}"))
}

fn allocated_namespace(device: &DeviceId) -> Result<Option<Namespace>> {
    fs::read_to_string(allocation_file(device))
        .map_or(Ok(None), |path| Namespace::at(Path::new(path.trim())))
}

/// The attachments that a plugin in `role` answers for, in the order of their undo: of one kind, the newest first.
pub(crate) fn attachments(role: Role) -> Vec<UpstreamAttachment> {
    let writers = [
        (Writer::Rdma, "rdma"),
        (Writer::Sriov, "sriov"),
        (Writer::IbSriov, "ib-sriov"),
    ];
    let mut found = Vec::new();
    for (writer, directory) in writers {
        if writer.role() > role {
            continue;
        }
        let paths = fs::read_dir(Path::new(ROOT).join(directory))
            .into_iter()
            .flatten()
            .flatten()
            .map(|file| file.path());
        for path in paths.filter(|path| path.is_file()) {
            // Upstream writes in place, so a file can be empty for a moment, or for good.
            match UpstreamAttachment::read(writer, &path) {
                Ok(inherited) => found.push(inherited),
                Err(error) => log::debug!("skipping {}: {error:#}", path.display()),
            }
        }
    }
    found.sort_by_key(|inherited| (inherited.writer, Reverse(inherited.written)));
    found
}

/// The [`attachments`] that are on `network` and not among `valid`.
pub(crate) fn stale_attachments(
    role: Role,
    network: &NetworkName,
    valid: &[Attachment],
) -> Vec<UpstreamAttachment> {
    let mut stale = attachments(Role::Function);
    stale.retain(|inherited| {
        let is_valid = |attachment| inherited.belongs_to(&Owner::new(network, attachment));
        inherited.is_on(network) && !valid.iter().any(is_valid)
    });
    let mut parts = attachments(role);
    parts.retain(|part| stale.iter().any(|whole| part.is_part_of(whole)));
    parts
}

/// Undoes what upstream's dead attachments left on a device. A live attachment makes the device busy.
pub(crate) async fn reclaim(node: &HostDevices, lock: &DeviceLock, role: Role) -> Result<()> {
    let device = lock.device();
    if role == Role::Function && allocated_namespace(device)?.is_some() {
        return Err(ErrorKind::DeviceBusy.error(format_args!(
            "deviceID is \"{device}\", which sriov-cni gave to the namespace named in {}: try again once that pod is \
             deleted",
            allocation_file(device).display()
        )));
    }
    for inherited in attachments(role) {
        if inherited.plan.device == *device {
            inherited.undo(node, None).await?;
        }
    }
    Ok(())
}
