//! Undoing the journals of VFs whose pods are dead. It comes before addresses, which go only once off their links.

use addresses::config::IN_SWEEP;
use anyhow::Result;
use cni_sriov_rdma::IpamExecutor;
use netlink::Netlink;
use sandbox::record::Found;
use sandbox::{Liveness, Observer};
use vf::{HostDevices, Journal, JournalKey, JournalStore};

use super::NodeSweep;
use crate::report::outcome::{Action, Outcome};

/// For an IPAM that is a script, and for a kubeconfig's credential helper.
const HOST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl NodeSweep<'_> {
    pub async fn devices(&mut self) {
        let journal_store = JournalStore::new(&self.node.data_dir);
        // An IPAM needs the host's libraries, sockets and kubeconfigs, none of which a container has.
        let ipams = IpamExecutor::for_stored_calls(
            &self.node.bin_dir,
            self.node.host_root(),
            &[("PATH", HOST_PATH), (IN_SWEEP, "1")],
        );
        match journal_store.entries() {
            Err(error) => self.note("VFs", Err(error)),
            Ok(entries) => {
                for entry in entries {
                    let outcome = self.device(&journal_store, &ipams, &entry).await;
                    self.note(&entry.device, outcome);
                }
            }
        }
        if !self.is_dry_run {
            self.note(
                "VFs' addresses",
                attach::retry_pending_releases(&journal_store, &ipams)
                    .await
                    .map(|()| None),
            );
        }
    }

    /// Judged without the device's lock, so that no live pod's call waits for a sweep, and again under it.
    async fn device(
        &self,
        journal_store: &JournalStore,
        ipams: &IpamExecutor,
        entry: &JournalKey,
    ) -> Result<Option<Outcome>> {
        let Found::Whole(journal) = journal_store.read(entry)? else {
            return if self.is_dry_run {
                Ok(None)
            } else {
                journal_store
                    .remove_if_incomplete(entry)
                    .await
                    .map(|()| None)
            };
        };
        let outcome = |action, note: &str| {
            Ok(Some(Outcome::new(
                &entry.device,
                holder(&journal),
                action,
                note,
            )))
        };
        let sandbox = &journal.sandbox;
        if sandbox.boot_id == sandbox::boot_id()?
            && sandbox.host_cookie != Netlink::open()?.cookie()?
        {
            return outcome(
                Action::Kept,
                "this process is not in the host's network namespace: use hostNetwork",
            );
        }
        let node = HostDevices::open()?;
        if !journal.is_released && journal.is_of_present_device(&node)? {
            match Observer::new()?.liveness(sandbox) {
                Liveness::Alive(_) => return Ok(None),
                Liveness::Unknown(reason) => return outcome(Action::Kept, &reason),
                Liveness::Gone => {}
            }
        }
        if !self.is_dry_run && !attach::reclaim(&node, journal_store, &journal, ipams).await? {
            return Ok(None);
        }
        outcome(
            Action::Restored,
            if journal.is_released {
                "its DEL was unfinished"
            } else {
                "its sandbox is gone"
            },
        )
    }
}

fn holder(Journal { owner, pod, .. }: &Journal) -> String {
    format!(
        "{}/{}",
        pod.as_ref()
            .map_or(owner.container_id.to_string(), ToString::to_string),
        owner.ifname
    )
}
