//! Excluding each PF's own address. The IPAM skips its own node's; only a Lease keeps it from pods of the other nodes.

use std::collections::BTreeSet;

use addresses::lease::{Holder, Lease, Slot, Stored};
use addresses::plan::Pf;
use addresses::store::Deletion;
use anyhow::{Context, Result};
use kube::api::PostParams;
use netlink::{Link, Netlink};
use topology::Sysfs;

use super::NodeSweep;
use crate::ip::ledger::{Entry, Ledger, deadline};
use crate::ip::networks::Network;
use crate::ip::outcome::{Action, Outcome};
use crate::ip::pf::PfAddress;

/// The global addresses of this node's SR-IOV PFs, and of the bonds, bridges and VLANs on top of them.
pub fn addresses(node: &str) -> Result<Vec<PfAddress>> {
    let (host, sysfs) = (Netlink::open()?, Sysfs::default());
    let (links, addresses) = (host.links()?, host.addresses()?);
    let is_pf = |link: &&Link| {
        let device = link.device.as_ref().and_then(|device| device.parse().ok());
        device.is_some_and(|device| sysfs.most_vfs(device) > 0)
    };
    let of_pf = |link: &Link| {
        let own = Pf::of(link, &links, &addresses).addresses.into_iter();
        own.map(|address| PfAddress { node: node.into(), pf: link.name.clone(), address }).collect::<Vec<_>>()
    };
    let mut own: Vec<PfAddress> = links.iter().filter(is_pf).flat_map(of_pf).collect();
    // Both ports of a bond have its address.
    own.sort_by_key(|own| own.address.ip());
    own.dedup_by_key(|own| own.address.ip());
    Ok(own)
}

/// Whether the node has a PF's address to exclude, or an exclusion that may be due to be lifted.
pub fn has_work(known: &[Entry], own: &[PfAddress]) -> bool {
    !own.is_empty() || known.iter().any(|entry| entry.pf.is_some())
}

impl NodeSweep<'_> {
    /// Excludes each of `own` in the default address space, and in that of every network that could give it out.
    pub async fn pfs(&mut self, ledger: &Ledger, known: &[Entry], own: &[PfAddress], networks: &[Network]) {
        for address in own {
            let slot_in = |space: &str| Slot::new(space, address.address.ip());
            let giving = networks.iter().filter(|network| network.may_give(&slot_in(&network.addressing.space)));
            let spaces: BTreeSet<&str> = giving.map(|network| network.addressing.space.as_str()).chain([""]).collect();
            for space in spaces {
                if !known.iter().any(|entry| entry.pf.is_some() && entry.stored.lease.slot == slot_in(space)) {
                    let outcome = self.exclude(ledger, address, space).await;
                    self.note(address.address.ip(), outcome);
                }
            }
        }
        for entry @ Entry { stored: Stored { lease: Lease { slot, .. }, .. }, pf } in known {
            let why = match pf {
                Some(old) if is_renumbered(old, own) => "the PF has another address now",
                Some(_) if !slot.space.is_empty() && networks.iter().all(|it| it.addressing.space != slot.space) => {
                    "no network uses its address space"
                }
                _ => continue,
            };
            let outcome = self.unexclude(ledger, entry, why).await;
            self.note(slot.address, outcome);
        }
    }

    async fn exclude(&self, ledger: &Ledger, own: &PfAddress, space: &str) -> Result<Option<Outcome>> {
        let exclusion = own.exclusion(space);
        match ledger.session(&deadline()).get(&exclusion.slot).await?.map(|stored| stored.lease.holder) {
            Some(Holder::Tenant(tenant)) => {
                let note = format!("{tenant} on node {} has this address too: replace that pod", tenant.node);
                Ok(Some(Outcome { victim: tenant.pod, ..Outcome::of(&exclusion, Action::Conflict, note) }))
            }
            Some(_) => Ok(None),
            None => {
                if !self.is_dry_run {
                    let created = ledger.api().create(&PostParams::default(), &own.object(space)).await;
                    created.context("cannot exclude a PF's address")?;
                }
                Ok(Some(Outcome::of(&exclusion, Action::Excluded, "no pod of any node may get it")))
            }
        }
    }

    async fn unexclude(&self, ledger: &Ledger, Entry { stored, .. }: &Entry, why: &str) -> Result<Option<Outcome>> {
        let is_freed = self.is_dry_run
            || ledger.session(&deadline()).delete(&stored.lease.slot, &stored.revision).await? == Deletion::Done;
        Ok(is_freed.then(|| Outcome::of(&stored.lease, Action::Freed, why)))
    }
}

/// A PF that has no address of the family may only be down, and about to get the old one back.
fn is_renumbered(old: &PfAddress, own: &[PfAddress]) -> bool {
    own.iter().all(|own| own.address.ip() != old.address.ip())
        && own.iter().any(|own| own.pf == old.pf && own.address.is_ipv4() == old.address.is_ipv4())
}
