//! The error counters of an interface's link and RDMA port.

use anyhow::Result;

use super::PodInterface;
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
const LINK_TROUBLE: [&str; 3] = ["rx_errors", "tx_errors", "tx_dropped"];

pub fn check(interface: &PodInterface) -> Result<Finding> {
    let mut counters = interface.inside.sysfs.link_counters(&interface.link.name)?;
    counters.retain(|name, _| LINK_TROUBLE.contains(&name.as_str()));
    if let Some(rail) = interface.rail() {
        let mut port_counters = interface
            .inside
            .rdma_sysfs
            .rdma_counters(&rail.device.name, rail.port.number)?;
        port_counters.retain(|name, _| RDMA_TROUBLE.iter().any(|part| name.contains(part)));
        counters.extend(port_counters);
    }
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
