//! Finding the sandbox of an imported Lease, so that the node's sweep can free it as it frees any other.

use std::net::IpAddr;

use addresses::lease::{Holder, Lease, PodHolder, Stored};
use addresses::node::Identity;
use anyhow::Result;
use netlink::{Namespace, Netlink};
use sandbox::{Observer, visible_namespaces};

use super::{NodeSweep, SweepMode};
use crate::cluster::holders;
use crate::cluster::leases::{LeaseClient, deadline};
use crate::report::outcome::Action;

/// Whether the Lease was imported, and names no sandbox yet.
pub fn is_unidentified(lease: &Lease) -> bool {
    lease
        .pod_holder()
        .is_some_and(|pod_holder| pod_holder.sandbox.is_none())
}

pub async fn identify_imported(
    sweep: &mut NodeSweep<'_>,
    lease_client: &LeaseClient,
    leases: &[Stored],
) -> Result<()> {
    let imported: Vec<&Stored> = leases
        .iter()
        .filter(|stored| is_unidentified(&stored.lease))
        .collect();
    if imported.is_empty() {
        return Ok(());
    }
    let observer = Observer::new()?;
    let host_cookie = Netlink::open()?.cookie()?;
    let mut sandboxes = Vec::new();
    for (namespace, path) in visible_namespaces() {
        // A namespace that cannot be read has ended since it was listed.
        let own = addresses_in(&namespace, host_cookie).unwrap_or_default();
        if imported
            .iter()
            .any(|stored| own.contains(&stored.lease.address_key.address))
        {
            sandboxes.push((own, namespace, path));
        }
    }
    for stored in imported {
        let lease = &stored.lease;
        let Some(pod_holder) = lease.pod_holder().cloned() else {
            continue;
        };
        let having: Vec<_> = sandboxes
            .iter()
            .filter(|(own, ..)| own.contains(&lease.address_key.address))
            .collect();
        let [(_, namespace, path)] = having[..] else {
            if having.is_empty() && has_ended(lease_client, &pod_holder).await? {
                let freed = sweep.mode.free(lease_client, stored, "its pod has ended");
                sweep.outcomes.extend(freed.await?);
            } else {
                let note = format!(
                    "imported, and {} sandboxes of this node have the address",
                    having.len()
                );
                sweep.note_lease(lease, Action::Kept, &note);
            }
            continue;
        };
        if sweep.mode == SweepMode::Apply {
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
            let replaced = lease_client
                .session(&deadline())
                .replace(&identified, &stored.revision)
                .await?;
            if replaced.is_none() {
                continue;
            }
        }
        let note = format!("its sandbox is {}", path.display());
        sweep.note_lease(lease, Action::Identified, &note);
    }
    Ok(())
}

async fn has_ended(lease_client: &LeaseClient, pod_holder: &PodHolder) -> Result<bool> {
    let Some(pod) = holders::pod_of(pod_holder) else {
        return Ok(false);
    };
    Ok(holders::pod(&lease_client.client, pod)
        .await?
        .is_none_or(|pod| !pod.may_have_a_sandbox()))
}

/// Empty for the host's namespace, which is no pod's.
fn addresses_in(namespace: &Namespace, host_cookie: u64) -> Result<Vec<IpAddr>> {
    let inside = Netlink::open_in(namespace)?;
    if inside.cookie()? == host_cookie {
        return Ok(Vec::new());
    }
    Ok(inside
        .addresses()?
        .iter()
        .map(|own| own.address.ip())
        .collect())
}
