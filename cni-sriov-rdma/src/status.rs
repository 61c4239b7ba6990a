//! STATUS: whatever would make every ADD of this config fail on this node.

use anyhow::{Context, Result, ensure};
use cni::{Call, Ipam};
use model::{ErrorKind, WithKind};
use netlink::{Rdma, RdmaMode};
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};
use vf::{HostDevices, Isolation, JournalStore, Role};

use crate::config::{self, Settings};

pub async fn status(call: &Call) -> Result<()> {
    config::start_log(call);
    let (settings, node) = (Settings::of(call)?, HostDevices::open()?);
    can_attach(&node, &settings).with_kind(ErrorKind::Unavailable)?;
    can_write(&config::journal_store(call)).with_kind(ErrorKind::Unavailable)?;
    if settings.request.role == Role::RdmaOnly {
        return Ok(());
    }
    if let Some(Ok(Some(outage))) = settings
        .device
        .as_ref()
        .map(|device| node.outage_of_pf(device))
    {
        return Err(
            ErrorKind::Degraded.error(format_args!("the VFs have no carrier, since {outage}"))
        );
    }
    match Ipam::of(call)? {
        Some(ipam) => ipam.status().await,
        None => Ok(()),
    }
}

fn can_attach(node: &HostDevices, settings: &Settings) -> Result<()> {
    match &settings.device {
        Some(device) => _ = node.identify(device, &settings.request)?,
        None => ensure!(
            node.sysfs.has_functions()?,
            "this node has no VF: write a number to a PF's sriov_numvfs"
        ),
    }
    let isolation = settings.request.rdma.isolation;
    let mode = node.host.rdma.as_ref().map(Rdma::mode).transpose()?;
    ensure!(
        mode.is_some() || matches!(isolation, Isolation::Off | Isolation::Stays),
        "the kernel has no RDMA core: load ib_core, or set \"rdma\": {{\"isolation\": \"off\"}}"
    );
    ensure!(
        mode == Some(RdmaMode::Exclusive) || isolation != Isolation::Required,
        "rdma.isolation is \"required\", and the node's RDMA namespace mode is shared: put `options ib_core \
         netns_mode=0` in /etc/modprobe.d and reboot"
    );
    Ok(())
}

fn can_write(journal_store: &JournalStore) -> Result<()> {
    let directory = journal_store
        .directory()
        .ancestors()
        .find(|directory| directory.exists())
        .context("dataDir leads nowhere")?;
    let disk = statvfs(directory)?;
    // A file system with no limit on its inodes reports none at all.
    let has_room = disk.blocks_free() > 0 && (disk.files_free() > 0 || disk.files() == 0);
    let is_usable = directory.is_dir() && access(directory, AccessFlags::W_OK).is_ok() && has_room;
    ensure!(
        is_usable,
        "no journal can be written in {}: its disk is full or read-only",
        journal_store.directory().display()
    );
    Ok(())
}
