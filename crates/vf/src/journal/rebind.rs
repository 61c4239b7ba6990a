//! Rebinding idle VFs. Each has a journal meanwhile, so that any later call finishes the work of one that is killed.

use anyhow::Result;
use netlink::PeerId;
use sandbox::{Owner, Sandbox};

use super::{DeviceLock, Journal, Ledger};
use crate::{Change, Failures, Node, Plan, Request, Role};

/// Stands for the container, the interface and the network in the journals.
const NAME: &str = "rebind";

impl Ledger {
    /// Rebinds the locked VFs, which take the lowest free `uverbsN` in this order, and leaves all else as it was.
    pub async fn rebind(&self, node: &Node, locks: &[DeviceLock]) -> Result<()> {
        let mut journals = Vec::new();
        for lock in locks {
            let journal = journal_of_idle(node, lock).await?;
            self.write(lock, &journal)?;
            journals.push(journal);
        }
        let mut failures = Failures::default();
        failures.note(node.rebind_in_order(&Vec::from_iter(journals.iter().map(|journal| &journal.plan))).await);
        for (lock, journal) in locks.iter().zip(journals) {
            failures.note(self.release(node, lock, journal, None).await.flatten());
        }
        failures.finish()
    }
}

async fn journal_of_idle(node: &Node, lock: &DeviceLock) -> Result<Journal> {
    let (device, mut request) = (lock.device().clone(), Request::default());
    request.rdma.may_renumber = true;
    let owner = Owner { container_id: NAME.parse()?, ifname: NAME.parse()?, network: NAME.parse()? };
    let index = node.identify(&device, &request)?;
    let original = node.observe((&device, index), &request, &node.host, &owner.ifname).await?.original;
    // No namespace has this cookie or this ID, so the sandbox is proven gone.
    let (boot_id, host_cookie) = (sandbox::boot_id()?, node.host.netlink.cookie()?);
    let sandbox = Sandbox { boot_id, path: "/".into(), cookie: 0, host_cookie, peer_id: PeerId(i32::MAX) };
    Ok(Journal {
        owner,
        pod: None,
        sandbox,
        role: Role::Function,
        instance: node.sysfs.instance(&device),
        plan: Plan { device, index, original, changes: vec![Change::Rebind] },
        ipam: None,
        device_info: None,
        is_released: true,
    })
}
