//! Finding the sandbox of an imported Lease, so that the node's sweep can free it as it frees any other.

use std::net::IpAddr;

use addresses::lease::{Holder, Lease, PodHolder, Stored};
use addresses::node::Identity;
use addresses::store::Deletion;
use anyhow::Result;
use netlink::{Namespace, Netlink};
use sandbox::{Observer, visible_namespaces};

use super::NodeSweep;
use crate::cluster::holders;
use crate::cluster::leases::{LeaseClient, deadline};
use crate::report::outcome::{Action, Outcome};

/// Whether it was imported, and names no sandbox yet.
pub fn is(lease: &Lease) -> bool {
    lease
        .pod_holder()
        .is_some_and(|pod_holder| pod_holder.sandbox.is_none())
}

impl NodeSweep<'_> {
    pub(super) async fn identify_imported(
        &mut self,
        lease_client: &LeaseClient,
        leases: &[Stored],
    ) -> Result<()> {
        let imported: Vec<&Stored> = leases.iter().filter(|stored| is(&stored.lease)).collect();
        if imported.is_empty() {
            return Ok(());
        }
        let (observer, host) = (Observer::new()?, Netlink::open()?.cookie()?);
        // Namespaces come and go meanwhile.
        let with_addresses =
            |(namespace, path)| Some((addresses_in(&namespace, host).ok()?, namespace, path));
        let has_one = |own: &[IpAddr]| {
            imported
                .iter()
                .any(|stored| own.contains(&stored.lease.address_key.address))
        };
        let sandboxes: Vec<_> = visible_namespaces()
            .filter_map(with_addresses)
            .filter(|(own, ..)| has_one(own))
            .collect();
        for Stored { lease, revision } in imported {
            let Some(pod_holder) = lease.pod_holder().cloned() else {
                continue;
            };
            let having: Vec<_> = sandboxes
                .iter()
                .filter(|(own, ..)| own.contains(&lease.address_key.address))
                .collect();
            let [(_, namespace, path)] = having[..] else {
                if having.is_empty() && has_ended(lease_client, &pod_holder).await? {
                    let is_freed = self.is_dry_run
                        || lease_client
                            .session(&deadline())
                            .delete(&lease.address_key, revision)
                            .await?
                            == Deletion::Done;
                    self.outcomes.extend(
                        is_freed.then(|| {
                            Outcome::from_lease(lease, Action::Freed, "its pod has ended")
                        }),
                    );
                } else {
                    let note = format!(
                        "imported, and {} sandboxes of this node have the address",
                        having.len()
                    );
                    self.outcomes
                        .push(Outcome::from_lease(lease, Action::Kept, note));
                }
                continue;
            };
            if !self.is_dry_run {
                let sandbox = Some(observer.identify(namespace, path)?);
                let pod_holder = Identity::for_this_machine(pod_holder.node)?.pod_holder(
                    pod_holder.owner,
                    pod_holder.pod,
                    sandbox,
                );
                let identified = Lease {
                    holder: Holder::Pod(Box::new(pod_holder)),
                    ..lease.clone()
                };
                if lease_client
                    .session(&deadline())
                    .replace(&identified, revision)
                    .await?
                    .is_none()
                {
                    continue;
                }
            }
            self.outcomes.push(Outcome::from_lease(
                lease,
                Action::Identified,
                format!("its sandbox is {}", path.display()),
            ));
        }
        Ok(())
    }
}

async fn has_ended(lease_client: &LeaseClient, pod_holder: &PodHolder) -> Result<bool> {
    let Some(pod) = holders::pod_of(pod_holder) else {
        return Ok(false);
    };
    Ok(holders::pod(&lease_client.client, pod)
        .await?
        .is_none_or(|pod| !pod.may_have_a_sandbox()))
}

/// None for the host's namespace, which is no pod's.
fn addresses_in(namespace: &Namespace, host_cookie: u64) -> Result<Vec<IpAddr>> {
    let inside = Netlink::open_in(namespace)?;
    let addresses = if inside.cookie()? == host_cookie {
        Vec::new()
    } else {
        inside.addresses()?
    };
    Ok(addresses.iter().map(|own| own.address.ip()).collect())
}
