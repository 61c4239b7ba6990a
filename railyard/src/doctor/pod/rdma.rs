//! A pod's RDMA devices and their GIDs.

use anyhow::Result;
use netlink::Guid;

use super::{PodInterface, REPLACE};
use crate::host::pod_namespace::PodNamespace;
use crate::host::rails::addresses_of;
use crate::report::finding::{Finding, Topic, listed};

pub fn check(interface: &PodInterface) -> Result<Vec<Finding>> {
    let Some(rail) = interface.rail() else {
        return Ok(vec![without_rdma(interface)?]);
    };
    let topic = interface.topic("rdma");
    let port = rail.port.number;
    let name = &rail.device.name;
    let guid = Guid(rail.device.node_guid);
    let mut findings = vec![if guid.is_blank() {
        let remedy = "delete the pod, and run `railyard prepare` on the node";
        topic.fault(
            format!("the node GUID of {name} is zero, so connections fail"),
            remedy,
        )
    } else if !rail.port.is_active {
        let remedy = "see that the link has carrier, and on InfiniBand that a subnet manager runs";
        topic.fault(format!("port {port} of {name} is not active"), remedy)
    } else {
        topic.ok(format!("{name} port {port}, node GUID {guid}"))
    }];
    if !rail.is_roce() {
        return Ok(findings);
    }
    let topic = interface.topic("gid");
    let remedy = "see that the link is up, that RoCE is enabled on the NIC, \
                  and that its GID table is not full";
    for &address in &interface.addresses {
        findings.push(
            match rail.gid_index(&interface.inside.rdma_sysfs, address)? {
                Some(index) => topic.ok(format!("RoCE v2 for {address} is at index {index}")),
                None => topic.fault(format!("{name} has no RoCE v2 GID for {address}"), remedy),
            },
        );
    }
    Ok(findings)
}

fn without_rdma(interface: &PodInterface) -> Result<Finding> {
    let topic = interface.topic("rdma");
    let plan = interface.plan();
    let on_host = interface.device().map_or(Ok(Vec::new()), |device| {
        interface.node.sysfs.rdma_names(&device)
    })?;
    Ok(
        match (plan.and_then(vf::DevicePlan::rdma_name), on_host.first()) {
            (Some(name), _) if plan.is_some_and(vf::DevicePlan::moves_rdma) => {
                topic.fault(format!("its RDMA device {name} has left the pod"), REPLACE)
            }
            (_, Some(name)) => topic.warning(
                format!("its RDMA device {name} is on the host, where the pod cannot see it"),
                "for RDMA, attach it with cni-sriov-rdma, or chain rdma after sriov",
            ),
            (Some(name), None) => topic.fault(format!("its RDMA device {name} is gone"), REPLACE),
            (None, None) => topic.note(
                "it has no RDMA device",
                "for RDMA, attach a VF that has one with cni-sriov-rdma",
            ),
        },
    )
}

/// NCCL takes one GID index for all rails.
pub fn check_gid_indexes(inside: &PodNamespace) -> Result<Option<Finding>> {
    let mut indexes = Vec::new();
    for rail in &inside.rails {
        if rail.is_roce()
            && let Some(&address) = addresses_of(&inside.netns.netlink, &rail.link)?.first()
            && let Some(index) = rail.gid_index(&inside.rdma_sysfs, address)?
        {
            indexes.push((&rail.link.name, index));
        }
    }
    if indexes.iter().all(|(_, index)| *index == indexes[0].1) {
        return Ok(None);
    }
    let indexes = listed(
        indexes
            .iter()
            .map(|(name, index)| format!("{name} has {index}")),
    );
    Ok(Some(Topic::new("pod", "gid").warning(
        format!("the GID indexes differ: {indexes}"),
        "do not set one NCCL_IB_GID_INDEX by hand: run `railyard env` in the pod",
    )))
}
