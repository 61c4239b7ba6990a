//! The error counters of an interface's link and RDMA port.

use anyhow::Result;
use netlink::Link;
use topology::Counters;

use super::PodInterface;
use crate::host::pod_namespace::PodNamespace;
use crate::report::finding::{Finding, listed};

/// Parts of the names that drivers give to what should not happen. Not `link_downed`, which attaching counts too.
const RDMA_TROUBLE: [&str; 7] = [
    "_err",
    "discard",
    "dropped",
    "out_of_",
    "duplicate",
    "retrans",
    "timeout",
];
/// Not `rx_dropped`, which also counts each frame of a protocol that the pod does not speak, such as LLDP.
const LINK_TROUBLE: [&str; 3] = ["rx_errors", "tx_errors", UNSENT];
/// The kernel also counts here what it sends while a link comes up or goes down, so only growth is a sign of trouble.
const UNSENT: &str = "tx_dropped";

pub fn error_counters(inside: &PodNamespace, link: &Link) -> Result<Counters> {
    let mut counters = inside.sysfs.link_counters(&link.name)?;
    counters.retain(|name, _| LINK_TROUBLE.contains(&name.as_str()));
    if let Some(rail) = inside.rail_on(link) {
        let is_trouble = |name: &str| RDMA_TROUBLE.iter().any(|part| name.contains(part));
        counters.extend(inside.rdma_sysfs.rdma_counters_named(
            &rail.device.name,
            rail.port.number,
            is_trouble,
        )?);
    }
    Ok(counters)
}

pub(super) fn check(interface: &PodInterface) -> Result<Finding> {
    let mut counters = error_counters(interface.inside, &interface.link)?;
    counters.remove(UNSENT);
    let topic = interface.topic("counters");
    let read = counters.len();
    counters.retain(|_, count| *count > 0);
    if counters.is_empty() {
        return Ok(topic.ok(format!("its {read} error counters are zero")));
    }
    let counts = listed(
        counters
            .iter()
            .map(|(name, count)| format!("{name} is {count}")),
    );
    let remedy = "run this again, since earlier pods count too; if they grow, check the cable, \
                  and the MTU, PFC and ECN settings along the path";
    Ok(topic.warning(counts, remedy))
}
