//! The checks of a node, in the order in which they are printed.

use std::collections::BTreeSet;
use std::path::Path;

use addresses::store::Location;
use anyhow::Result;

use sandbox::record::Found;
use vf::{HostDevices, JournalStore};

use super::nics::{self, Selection};
use super::{Inputs, credential, gpu_direct, lossless, tors};
use crate::check::review::Review;
use crate::doctor::memlock;
use crate::host::guids::GuidHolder;
use crate::host::inventory::Nic;
use crate::host::module_option::MissedOption;
use crate::host::{attachments, inventory};
use crate::report::finding::{Finding, Topic};

/// The agent's container has no mount of this directory, but shares the host's processes.
const HOSTS_MODPROBE_DIR: &str = "/proc/1/root/etc/modprobe.d";

/// Checks the PFs with the given names, or else every NIC, against the `networks` that the node serves.
pub async fn check(inputs: &Inputs<'_>, networks: Review) -> Result<Vec<Finding>> {
    let node = &HostDevices::open()?;
    let inventory = inventory::observe(node)?;
    let selected = inventory.select(inputs.pfs)?;
    let journal_store = attachments::journal_store(inputs.node);
    let mode = node.rdma_mode()?;
    let mut findings = vec![nics::rdma_mode(
        mode,
        MissedOption::at_this_boot(Path::new(HOSTS_MODPROBE_DIR)),
    )];
    if mode.is_some() {
        findings.extend(nics::connection_manager(&node.sysfs));
    }
    findings.extend(memlock::check_runtimes());
    let mut kubeconfigs = BTreeSet::new();
    if networks.ipams.is_empty() {
        kubeconfigs.insert(inputs.node.plugin_kubeconfig());
    }
    for ipam in &networks.ipams {
        if let Location::Kubeconfig(path) = &ipam.settings.store {
            kubeconfigs.insert(path.clone());
        }
    }
    for kubeconfig in kubeconfigs {
        findings.extend(credential::check(&kubeconfig).await);
    }
    findings.extend(networks.findings);
    let selection = if inputs.pfs.is_empty() {
        Selection::All
    } else {
        Selection::Named
    };
    findings.extend(nics::check_nics(
        &selected,
        selection,
        &GuidHolder::all(node, &journal_store)?,
    ));
    for nic in &selected {
        findings.extend(nics::check_vf_settings(node, nic)?);
    }
    // Beside PFs with VFs, another RDMA NIC is likely the node's own, which needs other settings.
    let has_vfs = selected.iter().any(|nic| !nic.vfs.is_empty());
    let is_rail =
        |nic: &&Nic| !inputs.pfs.is_empty() || !nic.vfs.is_empty() || (!has_vfs && nic.pf.has_rdma);
    let rails = Vec::from_iter(selected.iter().filter(is_rail).map(|nic| nic.pf));
    findings.extend(lossless::check(&node.host.netlink, &rails));
    findings.extend(gpu_direct::check(&node.sysfs, &rails)?);
    if let Some((problem, remedy)) = nics::uverbs_gap(&node.sysfs)? {
        findings.push(Topic::new("node", "uverbs").warning(problem, remedy));
    }
    findings.extend(tors::check(&selected, &networks.ipams).await);
    findings.extend(leftovers(node, &journal_store).await?);
    Ok(findings)
}

/// The VFs that dead pods still hold.
async fn leftovers(node: &HostDevices, journal_store: &JournalStore) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for entry in journal_store.entries()? {
        if let Found::Whole(journal) = journal_store.read(&entry)?
            && journal.reason_to_keep(node).await?.is_none()
        {
            let message = format!(
                "it has not been given back by {}, which is gone",
                journal.holder()
            );
            findings
                .push(Topic::new(entry.device, "journal").warning(message, "run `railyard sweep`"));
        }
    }
    Ok(findings)
}
