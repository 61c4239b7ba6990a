//! Undoing the journals of VFs whose pods are dead. It comes before addresses, which go only once off their links.

use addresses::config::IN_SWEEP;
use anyhow::Result;
use cni::Environment;
use netlink::Netlink;
use sandbox::record::Found;
use sandbox::{Liveness, Observer};
use vf::{DeviceLock, Entry, HostDevices, Journal, JournalStore};

use super::NodeSweep;
use crate::report::outcome::{Action, Outcome};

/// For an IPAM that is a script, and for a kubeconfig's credential helper.
const HOST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl NodeSweep<'_> {
    pub async fn devices(&mut self) {
        let variables = [
            ("CNI_PATH", self.node.bin_dir.as_os_str()),
            ("PATH", HOST_PATH.as_ref()),
            (IN_SWEEP, "1".as_ref()),
        ];
        let variables = variables
            .map(|(name, value)| (name.into(), value.into()))
            .into();
        let journal_store = JournalStore::new(
            &self.node.data_dir,
            &Environment {
                invoked_as: "railyard".into(),
                variables,
            },
        );
        // An IPAM needs the host's libraries, sockets and kubeconfigs, none of which a container has.
        let journal_store = journal_store.running_ipams_under(self.node.host_root());
        match journal_store.entries() {
            Err(error) => self.note("VFs", Err(error)),
            Ok(entries) => {
                for entry in entries {
                    let outcome = self.device(&journal_store, &entry).await;
                    self.note(&entry.device, outcome);
                }
            }
        }
        if !self.is_dry_run {
            self.note(
                "VFs' addresses",
                journal_store.pay_debts(|_| true).await.map(|()| None),
            );
        }
    }

    /// Judged without the device's lock, so that no live pod's call waits for a sweep, and again under it.
    async fn device(&self, journal_store: &JournalStore, entry: &Entry) -> Result<Option<Outcome>> {
        let Found::Whole(journal) = journal_store.read(entry)? else {
            return if self.is_dry_run {
                Ok(None)
            } else {
                journal_store.tidy(entry).await.map(|()| None)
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
        if !self.is_dry_run {
            let lock = DeviceLock::acquire(&entry.device).await?;
            // Its DEL, or the next pod's ADD, may have come first.
            if !matches!(journal_store.read(entry)?, Found::Whole(now) if now == journal) {
                return Ok(None);
            }
            journal_store
                .reclaim(&node, &lock, entry.role, None)
                .await?;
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
