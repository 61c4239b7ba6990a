//! Whether anything uses a VF. In doubt, something does.

use std::path::Path;

use anyhow::{Result, bail};
use sandbox::record::Found;
use vf::{HostDevices, JournalStore};

use super::nics::Vf;
use super::processes::Process;

/// Whether the host has put an address or another link on a VF's link. A move or a rebind would take those away.
pub fn is_configured(node: &HostDevices, vf: &Vf) -> Result<bool> {
    let Some(link) = &vf.link else {
        return Ok(false);
    };
    let has_address = node
        .host
        .netlink
        .addresses_of(link.index)?
        .iter()
        .any(|address| address.is_global);
    Ok(has_address
        || node
            .host
            .netlink
            .links()?
            .iter()
            .any(|upper| upper.lower == Some(link.index)))
}

/// A VF that `is_new` may be up without being used: a network manager sets every new link up.
pub fn ensure_idle(
    node: &HostDevices,
    journal_store: &JournalStore,
    vf: &Vf,
    is_new: bool,
) -> Result<()> {
    let id = &vf.function.id;
    for entry in journal_store
        .entries()?
        .iter()
        .filter(|entry| entry.device == *id)
    {
        if let Found::Whole(journal) = journal_store.read(entry)?
            && journal.is_of_present_device(node)?
        {
            bail!(
                "{id} is in use by {}: delete that, or if it is gone run `railyard sweep`",
                journal.holder()
            );
        }
    }
    let Some(driver) = &vf.driver else {
        return Ok(());
    };
    if vf.is_userspace() {
        bail!(
            "{id} is in use through {driver}: end its program, and bind it to its network driver"
        );
    }
    let Some(link) = &vf.link else {
        bail!("{id} is in use in another network namespace: drain the node")
    };
    if link.controller.is_some() || (link.is_up && !is_new) {
        let name = &link.name;
        bail!(
            "{id} may be in use on the host: if it is not, run `ip link set {name} down nomaster`"
        );
    }
    if vf.rdma.is_none() && node.sysfs.has_rdma(id) {
        bail!(
            "{id} is in use: its RDMA device is not on the host, but in another network namespace"
        );
    }
    let (Some(device), Some(rdma)) = (&vf.rdma, &node.host.rdma) else {
        return Ok(());
    };
    let Some(file) = rdma
        .uverbs_name(device.index)?
        .map(|name| Path::new("/dev/infiniband").join(name))
    else {
        return Ok(());
    };
    match Process::all().find(|process| process.open_files().any(|open| open == file)) {
        Some(Process {
            id: process, name, ..
        }) => {
            bail!(
                "{id} is in use by {name} (process {process}), which has {} open: end that",
                file.display()
            )
        }
        None => Ok(()),
    }
}
