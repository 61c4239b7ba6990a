//! Finding the sandbox of an imported Lease, so that the node's sweep can free it as it frees any other.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use addresses::lease::{Holder, Lease, Stored, Tenant};
use anyhow::Result;
use netlink::{Namespace, Netlink};
use sandbox::Observer;

use super::NodeSweep;
use crate::ip::ledger::{Ledger, deadline};
use crate::ip::outcome::{Action, Outcome};

/// Where containerd and CRI-O mount their sandboxes' namespaces.
const NAMESPACES: &str = "/run/netns";

/// Whether it was imported, and names no sandbox yet.
pub fn is(lease: &Lease) -> bool {
    lease.tenant().is_some_and(|tenant| tenant.sandbox.is_none())
}

impl NodeSweep<'_> {
    pub(super) async fn identify_imported(&mut self, ledger: &Ledger, leases: &[Stored]) -> Result<()> {
        if !leases.iter().any(|stored| is(&stored.lease)) {
            return Ok(());
        }
        let paths = fs::read_dir(NAMESPACES).into_iter().flatten().flatten().map(|entry| entry.path());
        // Namespaces come and go meanwhile.
        let sandboxes: Vec<_> = paths.filter_map(|path| Some((addresses_in(&path).ok()??, path))).collect();
        for Stored { lease, revision } in leases.iter().filter(|stored| is(&stored.lease)) {
            let Some(tenant) = lease.tenant() else { continue };
            let having: Vec<_> = sandboxes.iter().filter(|((_, own), _)| own.contains(&lease.slot.address)).collect();
            let [((namespace, _), path)] = having[..] else {
                let note = format!("imported, and {} sandboxes under {NAMESPACES} have the address", having.len());
                self.outcomes.push(Outcome::of(lease, Action::Kept, note));
                continue;
            };
            if !self.is_dry_run {
                let sandbox = Some(Observer::new()?.identify(namespace, path)?);
                let tenant = Tenant { sandbox, machine_id: sandbox::machine_id(), ..tenant.clone() };
                let identified = Lease { holder: Holder::Tenant(Box::new(tenant)), ..lease.clone() };
                if ledger.session(&deadline()).replace(&identified, revision).await?.is_none() {
                    continue;
                }
            }
            self.outcomes.push(Outcome::of(lease, Action::Identified, format!("its sandbox is {}", path.display())));
        }
        Ok(())
    }
}

fn addresses_in(path: &Path) -> Result<Option<(Namespace, Vec<IpAddr>)>> {
    let Some(namespace) = Namespace::at(path)? else { return Ok(None) };
    let addresses = Netlink::open_in(&namespace)?.addresses()?.iter().map(|own| own.address.ip()).collect();
    Ok(Some((namespace, addresses)))
}
