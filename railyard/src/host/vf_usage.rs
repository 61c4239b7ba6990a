//! Whether anything uses a VF. In doubt, the VF counts as used.

use anyhow::{Result, bail};
use netlink::Link;
use sandbox::record::Found;
use topology::DeviceId;
use vf::{HostDevices, JournalStore, is_userspace_driver};

use super::processes::Process;
use super::rails::{addresses_of, uverbs_file};

/// Whether the host has put an address or another link on a VF's link. A move or a rebind would remove them.
pub fn is_configured(node: &HostDevices, id: &DeviceId) -> Result<bool> {
    let Some(link) = node.host_link(id)? else {
        return Ok(false);
    };
    let netlink = &node.host.netlink;
    let has_address = !addresses_of(netlink, &link)?.is_empty();
    let is_upper = |other: &Link| other.lower == Some(link.index);
    Ok(has_address || netlink.links()?.iter().any(is_upper))
}

/// What a link that is up on the host says of its VF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkUp {
    /// Someone set the link up in order to use it.
    MeansInUse,
    /// The link is in use only if the host has put an address or another link on it.
    InUseIfConfigured,
    /// Nothing: a network manager sets every new link up.
    MeansNothing,
}

/// Fails unless the VF is idle. The VF is observed anew, so that the answer holds under a lock that the caller has taken.
pub fn ensure_idle(
    node: &HostDevices,
    journal_store: &JournalStore,
    id: &DeviceId,
    link_up: LinkUp,
) -> Result<()> {
    for entry in journal_store.entries()? {
        if entry.device == *id
            && let Found::Whole(journal) = journal_store.read(&entry)?
            && journal.device_is_unchanged(node)?
        {
            bail!(
                "{id} is in use by {}: delete that, or if it is gone run `railyard sweep`",
                journal.holder()
            );
        }
    }
    let Some(driver) = node.sysfs.driver(id)? else {
        return Ok(());
    };
    if is_userspace_driver(Some(&driver)) {
        bail!(
            "{id} is in use through {driver}: end its program, and bind it to its network driver"
        );
    }
    let Some(link) = node.host_link(id)? else {
        bail!("{id} is in use in another network namespace: drain the node")
    };
    let is_in_use = link.is_up
        && match link_up {
            LinkUp::MeansInUse => true,
            LinkUp::InUseIfConfigured => is_configured(node, id)?,
            LinkUp::MeansNothing => false,
        };
    if link.controller.is_some() || is_in_use {
        let name = &link.name;
        bail!(
            "{id} may be in use on the host: if it is not, run `ip link set {name} down nomaster`"
        );
    }
    let device = match node.sysfs.rdma_names(id)?.first() {
        Some(name) => node.host.rdma_named(name)?,
        None => None,
    };
    if device.is_none() && node.sysfs.has_rdma(id) {
        bail!(
            "{id} is in use: its RDMA device is not on the host, but in another network namespace"
        );
    }
    if let Some(device) = device
        && let Some(file) = uverbs_file(&node.host, &device)?
        && let Some(user) =
            Process::all().find(|process| process.open_files().any(|open| open == file))
    {
        bail!(
            "{id} is in use by {} (process {}), which has {} open: end that",
            user.name,
            user.id,
            file.display()
        );
    }
    Ok(())
}
