//! Excluding the own address of each PF and each `master`.
//!
//! The IPAM skips its own node's; only a Lease keeps it from pods of the other nodes.

use std::collections::BTreeSet;

use addresses::lease::{AddressKey, Holder, Lease};
use addresses::plan::ObservedPf;
use addresses::store::Deletion;
use anyhow::{Result, ensure};

use netlink::{Link, Netlink};
use topology::Sysfs;

use super::NodeSweep;
use crate::cluster::leases::{LeaseClient, LeaseEntry, deadline};
use crate::cluster::nad::networks::{self, NadNetworks, Network};
use crate::report::outcome::{Action, Outcome};
use addresses::lease::PfAddress;

/// The global addresses of this node's SR-IOV PFs, and of the bonds, bridges and VLANs on top of them. Another link
/// counts if a network attaches to it and could give its address out, or once did.
fn addresses(node: &str, known: &[LeaseEntry], networks: &[&Network]) -> Result<Vec<PfAddress>> {
    let (host, sysfs) = (Netlink::open()?, Sysfs::default());
    let (links, addresses) = (host.links()?, host.addresses()?);
    let is_pf = |link: &Link| {
        let device = link.device.as_ref().and_then(|device| device.parse().ok());
        device.is_some_and(|device| sysfs.max_vfs(device) > 0)
    };
    let from_pf = |link: &Link| {
        let own = ObservedPf::from_link(link, &links, &addresses)
            .addresses
            .into_iter();
        own.map(|address| PfAddress {
            node: node.into(),
            pf: link.name.clone(),
            address,
        })
        .collect::<Vec<_>>()
    };
    let is_master = |link: &Link| {
        let names_it = |network: &&&Network| {
            link.names()
                .any(|name| network.master.as_deref() == Some(name))
        };
        let may_give = |network: &Network| {
            from_pf(link).iter().any(|own| {
                network.may_give(&AddressKey::new(
                    &network.addressing.space,
                    own.address.ip(),
                ))
            })
        };
        networks
            .iter()
            .filter(names_it)
            .any(|network| may_give(network))
            || known
                .iter()
                .filter_map(LeaseEntry::pf)
                .any(|old| old.pf == link.name)
    };
    let mut own: Vec<PfAddress> = links
        .iter()
        .filter(|link| is_pf(link) || is_master(link))
        .flat_map(from_pf)
        .collect();
    // Both ports of a bond have its address.
    own.sort_by_key(|own| own.address.ip());
    own.dedup_by_key(|own| own.address.ip());
    Ok(own)
}

impl NodeSweep<'_> {
    /// Excludes each own address in the default address space, and in that of every network that could give it out.
    pub async fn exclude_pf_addresses(
        &mut self,
        lease_client: &LeaseClient,
        known: &[LeaseEntry],
        nads: &[NadNetworks],
    ) -> Result<()> {
        let networks = networks::distinct(nads.iter().flat_map(|nad| &nad.networks));
        let is_unused = |space: &str| {
            !space.is_empty()
                && !nads.iter().any(NadNetworks::is_unread)
                && networks.iter().all(|it| it.addressing.space != space)
        };
        let own = &addresses(self.name, known, &networks)?;
        for address in own {
            let slot_in = |space: &str| AddressKey::new(space, address.address.ip());
            let giving = networks
                .iter()
                .filter(|network| network.may_give(&slot_in(&network.addressing.space)));
            let spaces: BTreeSet<&str> = giving
                .map(|network| network.addressing.space.as_str())
                .chain([""])
                .collect();
            for space in spaces {
                if !known.iter().any(|entry| {
                    entry.pf().is_some() && entry.stored.lease.address_key == slot_in(space)
                }) {
                    let outcome = self.exclude(lease_client, address, space).await;
                    self.note(address.address.ip(), outcome);
                }
            }
        }
        for entry in known {
            let address_key = &entry.stored.lease.address_key;
            let why = match entry.pf() {
                Some(old) if is_renumbered(old, own) => "the PF has another address now",
                Some(_) if is_unused(&address_key.space) => "no network uses its address space",
                _ => continue,
            };
            let outcome = self.unexclude(lease_client, entry, why).await;
            self.note(address_key.address, outcome);
        }
        Ok(())
    }

    async fn exclude(
        &self,
        lease_client: &LeaseClient,
        own: &PfAddress,
        space: &str,
    ) -> Result<Option<Outcome>> {
        let exclusion = Lease::for_pf(space, own);
        let mut found = lease_client.get(&exclusion.address_key).await?;
        // These exclusions would end: that of a declined address, and that of a deleted node which had it before.
        let ending = found.take_if(|it| {
            it.stored.lease.expires.is_some() || it.orphaned_since.and(it.pf()).is_some()
        });
        match found.map(|entry| entry.stored.lease.holder) {
            Some(Holder::Pod(pod_holder)) => {
                let note = format!(
                    "{pod_holder} on node {} has this address too: replace that pod",
                    pod_holder.node
                );
                Ok(Some(Outcome {
                    pod_to_notify: pod_holder.pod,
                    ..Outcome::from_lease(&exclusion, Action::Conflict, note)
                }))
            }
            Some(_) => Ok(None),
            None => {
                let deadline = deadline();
                let session = lease_client.session(&deadline);
                let is_written = match ending {
                    _ if self.is_dry_run => true,
                    Some(ending) => session
                        .replace(&exclusion, &ending.stored.revision)
                        .await?
                        .is_some(),
                    None => session.create(&exclusion).await?.is_some(),
                };
                let address = own.address.ip();
                ensure!(
                    is_written,
                    "the Lease of the PF's address {address} changed meanwhile: sweep again"
                );
                Ok(Some(Outcome::from_lease(
                    &exclusion,
                    Action::Excluded,
                    "no pod of any node may get it",
                )))
            }
        }
    }

    async fn unexclude(
        &self,
        lease_client: &LeaseClient,
        LeaseEntry { stored, .. }: &LeaseEntry,
        why: &str,
    ) -> Result<Option<Outcome>> {
        let is_freed = self.is_dry_run
            || lease_client
                .session(&deadline())
                .delete(&stored.lease.address_key, &stored.revision)
                .await?
                == Deletion::Done;
        Ok(is_freed.then(|| Outcome::from_lease(&stored.lease, Action::Freed, why)))
    }
}

/// A PF that has no address of the family may only be down, and about to get the old one back.
fn is_renumbered(old: &PfAddress, own: &[PfAddress]) -> bool {
    own.iter().all(|own| own.address.ip() != old.address.ip())
        && own
            .iter()
            .any(|own| own.pf == old.pf && own.address.is_ipv4() == old.address.is_ipv4())
}
