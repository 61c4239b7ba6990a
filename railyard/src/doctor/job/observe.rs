//! On a node: what its pods of a job are like.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use netlink::Link;
use sandbox::{Liveness, Observer};
use serde::{Deserialize, Serialize};
use topology::Counters;
use vf::{DeviceChange, DevicePlan, HostDevices, RdmaSetting, RoceMode, published_tos};

use crate::doctor::memlock;
use crate::doctor::pod::counters::error_counters;
use crate::host::attachments::{self, NodeAttachment};
use crate::host::node;
use crate::host::placement::Placements;
use crate::host::pod_namespace::PodNamespace;
use crate::host::rails::{addresses_of, function_of};
use crate::resources::tors;

/// The time between two readings of the error counters.
pub const SAMPLE_TIME: Duration = Duration::from_secs(3);

pub const UNLIMITED: u64 = u64::MAX;
/// What stands for the kind of GID on an RDMA device that a job cannot use.
pub const NO_GID: &str = "no RoCE v2 GID";

#[derive(Default, Serialize, Deserialize)]
pub struct ObservedPod {
    /// How many bytes its least limited process may lock. None if no process is in sight.
    pub memlock: Option<u64>,
    /// By name.
    pub interfaces: BTreeMap<String, ObservedInterface>,
}

#[derive(Serialize, Deserialize)]
pub struct ObservedInterface {
    /// The rail of its PF's ToR, or else its network.
    pub rail: String,
    pub pf: Option<String>,
    pub mtu: u32,
    pub gid: String,
    pub tos: Option<u8>,
    /// By how much each error counter has grown, if it has.
    pub errors: Counters,
}

/// One answer for each UID. A pod that Railyard has not attached has no interface.
pub fn observe(options: &node::Options, uids: &[String]) -> Result<Vec<ObservedPod>> {
    let (node, observer, all) = (
        HostDevices::open()?,
        Observer::new()?,
        attachments::all(options)?,
    );
    let mut sandboxes = BTreeMap::new();
    for (sandbox, attachments) in attachments::group_by_sandbox(all) {
        let uid = attachments
            .iter()
            .find_map(|attachment| attachment.pod.as_ref()?.uid.clone());
        if let Some(uid) = uid.filter(|uid| uids.contains(uid))
            && let Liveness::Alive(namespace) = observer.liveness(&sandbox)
        {
            sandboxes.insert(uid, (PodNamespace::enter(&node, namespace)?, attachments));
        }
    }
    let tors = tors::last_found(&options.data_dir);
    let look = || -> Result<Vec<ObservedPod>> {
        let observe_one = |uid| match sandboxes.get(uid) {
            Some((inside, attachments)) => observe_pod(&tors, &node, inside, attachments),
            None => Ok(ObservedPod::default()),
        };
        uids.iter().map(observe_one).collect()
    };
    let before = look()?;
    sleep(SAMPLE_TIME);
    let mut pods = look()?;
    for (pod, before) in pods.iter_mut().zip(before) {
        for (name, interface) in &mut pod.interfaces {
            interface.errors.retain(|counter, count| {
                let earlier = before
                    .interfaces
                    .get(name)
                    .and_then(|earlier| earlier.errors.get(counter));
                *count = earlier.map_or(0, |earlier| count.saturating_sub(*earlier));
                *count > 0
            });
        }
    }
    Ok(pods)
}

fn observe_pod(
    tors: &Placements,
    node: &HostDevices,
    inside: &PodNamespace,
    attachments: &[NodeAttachment],
) -> Result<ObservedPod> {
    let mut interfaces = BTreeMap::new();
    for attachment in attachments {
        let Some(link) = inside
            .netns
            .netlink
            .link_named(attachment.owner.ifname.as_str())?
        else {
            continue;
        };
        let plan = attachment.journal.as_ref().map(|journal| &journal.plan);
        let parent = plan.and_then(DevicePlan::parent);
        let device = match parent {
            Some(parent) => node
                .host
                .netlink
                .link_named(parent)?
                .as_ref()
                .and_then(function_of),
            None => plan
                .map(|plan| plan.device.clone())
                .or_else(|| function_of(&link)),
        };
        let rail = device
            .as_ref()
            .and_then(|device| tors.get(&node.sysfs.pf_of(device).ok()?)?.rail.clone());
        let tos = inside
            .rail_on(&link)
            .map(|rail| published_tos(&inside.netns, &rail.device.name));
        let interface = ObservedInterface {
            rail: rail.unwrap_or_else(|| attachment.owner.network.to_string()),
            pf: device
                .and_then(|device| node.sysfs.pf_link_name(&device).ok())
                .or(parent.map(str::to_owned)),
            mtu: link.mtu,
            gid: gid_type(inside, &link, plan)?,
            tos: tos.transpose()?.flatten(),
            errors: error_counters(inside, &link)?,
        };
        interfaces.insert(link.name, interface);
    }
    let limits = memlock::limits_in_pod(inside.netns.namespace.inode()?);
    Ok(ObservedPod {
        memlock: limits
            .into_iter()
            .map(|(_, limit)| limit.unwrap_or(UNLIMITED))
            .max(),
        interfaces,
    })
}

/// The kind of GID that a job gets for the interface, in words.
fn gid_type(inside: &PodNamespace, link: &Link, plan: Option<&DevicePlan>) -> Result<String> {
    let Some(rail) = inside.rail_on(link) else {
        return Ok("no RDMA device".into());
    };
    if !rail.is_roce() {
        return Ok("an InfiniBand GID".into());
    }
    let address = addresses_of(&inside.netns.netlink, link)?.first().copied();
    let index = address
        .map(|address| rail.gid_index(&inside.rdma_sysfs, address))
        .transpose()?
        .flatten();
    let (Some(address), Some(_)) = (address, index) else {
        return Ok(NO_GID.into());
    };
    let v1 = DeviceChange::RdmaSetting(RdmaSetting::RoceMode(RoceMode::V1));
    let version = if plan.is_some_and(|plan| plan.changes.contains(&v1)) {
        1
    } else {
        2
    };
    Ok(format!(
        "RoCE v{version} over IPv{}",
        if address.is_ipv4() { 4 } else { 6 }
    ))
}
