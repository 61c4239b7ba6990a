//! An interface's ToR and Leases.

use addresses::deadline::Deadline;
use addresses::lease::{AddressKey, Lease};
use addresses::plan::Pool;
use addresses::protocol::Session;
use addresses::store::Query;
use anyhow::Result;

use super::{PodInterface, REPLACE};
use crate::check::addressing::{IpamConfig, TIMEOUT};
use crate::report::finding::{Finding, listed};

/// Also returns the pools that the interface's PF has now.
pub async fn check(interface: &PodInterface<'_>) -> (Vec<Finding>, Vec<Pool>) {
    let ipam = interface.ipam();
    let mut findings = Vec::new();
    let mut pools = Vec::new();
    if let (Some(ipam), Some(device)) = (&ipam, interface.device()) {
        let host = ipam.host_for(&device).await;
        match host.and_then(|host| ipam.addressing.pools(&host)) {
            Ok(chosen) => pools = chosen,
            Err(error) => findings.push(
                interface
                    .topic("tor")
                    .warning(error, "correct it before the next pod starts"),
            ),
        }
        findings.extend(pools.iter().map(|pool| check_pool(interface, pool)));
    }
    match check_leases(interface, ipam.as_ref(), &pools).await {
        Ok(found) => findings.extend(found),
        Err(error) => findings.push(interface.topic("lease").fault(
            error,
            "run `railyard doctor` to check the node's credential",
        )),
    }
    (findings, pools)
}

fn check_pool(interface: &PodInterface, pool: &Pool) -> Finding {
    let topic = interface.topic("tor");
    let addresses = &interface.addresses;
    match addresses
        .iter()
        .find(|address| pool.subnet.contains(**address))
    {
        Some(address) => topic.ok(format!("{address} is in {pool}")),
        None => topic.fault(
            format!(
                "its PF has {pool}, and none of its addresses ({}) is in that",
                listed(addresses)
            ),
            format!("if the PF's address and cable are right, {REPLACE}"),
        ),
    }
}

async fn check_leases(
    interface: &PodInterface<'_>,
    ipam: Option<&IpamConfig>,
    pools: &[Pool],
) -> Result<Vec<Finding>> {
    const SWEEP: &str =
        "run `railyard sweep` on this node, which makes a vanished Lease again, or delete the pod";
    let topic = interface.topic("lease");
    let attachment = interface.attachment;
    // The node record says where the Leases were really taken, so the config is only the fallback.
    let (store, space, node) = if let Some((store, record)) = &attachment.record
        && let Some(first) = attachment.addresses.first()
    {
        (store, &first.space, &record.pod_holder.node)
    } else if let Some(ipam) = ipam {
        (
            &ipam.settings.store,
            &ipam.addressing.space,
            &ipam.settings.node_name,
        )
    } else {
        let message = format!(
            "its addresses ({}) are not from Railyard's IPAM",
            listed(&interface.addresses)
        );
        return Ok(vec![topic.note(message, "ask the IPAM that gave them")]);
    };
    let session = Session {
        store: &store.open(),
        retry_policy: &Deadline::after(TIMEOUT),
    };
    let device = attachment
        .record
        .as_ref()
        .and_then(|(_, record)| record.device.clone());
    let is_own = |lease: &Lease| match lease.device_holder() {
        Some(holder) => {
            holder.node == *node
                && device.clone().or(interface.device()).as_ref() == Some(&holder.device)
        }
        None => lease.is_held_by(&attachment.owner, node),
    };
    let mut findings = Vec::new();
    for &address in &interface.addresses {
        let key = AddressKey::new(space, address);
        let is_managed = attachment.addresses.contains(&key)
            || pools.iter().any(|pool| pool.usable.contains(address));
        findings.push(match session.get(&key).await?.map(|stored| stored.lease) {
            Some(lease) if is_own(&lease) => {
                topic.ok(format!("{} is held by {}", key.name(), lease.holder))
            }
            Some(lease) if lease.expires.is_none() => {
                let holder = &lease.holder;
                let message = format!("{address} is held by {holder}, so it may be in use twice");
                let remedy = match lease.pod_holder() {
                    Some(newer) => {
                        format!("delete the pod of {newer} at once, which got the address later")
                    }
                    None => "delete this pod at once".into(),
                };
                topic.fault(message, remedy)
            }
            _ if is_managed => topic.fault(
                format!("{address} has no Lease, so another pod may get it"),
                SWEEP,
            ),
            _ => topic.note(
                format!("{address} is in no range, and has no Lease"),
                "keep it unique by other means",
            ),
        });
    }
    for stored in session
        .list(&Query::Owner(attachment.owner.clone()))
        .await?
    {
        let address = stored.lease.address_key.address;
        if is_own(&stored.lease) && !interface.addresses.contains(&address) {
            findings.push(topic.fault(
                format!("it holds {address}, which is no longer on the link"),
                REPLACE,
            ));
        }
    }
    Ok(findings)
}
