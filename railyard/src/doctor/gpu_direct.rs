//! What a NIC needs to reach a GPU's memory directly: a short path, and a driver that lends the memory.

use std::collections::BTreeSet;

use anyhow::Result;
use topology::{PciAddress, Sysfs};

use super::siblings::{Comparison, Sibling};
use crate::host::inventory::Pf;
use crate::report::finding::{Finding, Status, Topic, listed};

const NVIDIA: &str = "0x10de";
const TURN_ACS_OFF: &str = "turn ACS off on those PCIe switch ports, in the BIOS or with `setpci`, \
    unless virtual machines need it";

/// Nothing on a node without GPUs.
pub fn check(sysfs: &Sysfs, rails: &[&Pf]) -> Result<Vec<Finding>> {
    let gpus = sysfs.pci_devices()?.gpus;
    let (mut findings, mut siblings) = (Vec::new(), Vec::new());
    for pf in rails {
        let ports = switch_ports_to_gpus(sysfs, pf.address, &gpus)?;
        if ports.is_empty() {
            continue;
        }
        let redirecting = Vec::from_iter(
            ports
                .iter()
                .filter(|port| sysfs.redirects_peer_traffic(**port)),
        );
        if !redirecting.is_empty() {
            let message = format!(
                "ACS at {} sends its GPUs' traffic through the CPU, which slows or stops it",
                listed(&redirecting)
            );
            findings.push(Topic::new(pf.name(), "acs").warning(message, TURN_ACS_OFF));
        }
        siblings.push(Sibling {
            subject: pf.name(),
            description: pf.name(),
            value: format!(
                "{} path to the GPUs",
                if redirecting.is_empty() {
                    "a direct"
                } else {
                    "a redirected"
                }
            ),
            is_wrong: !redirecting.is_empty(),
        });
    }
    let comparison = Comparison {
        whole: "node",
        kind: "rails",
        check: "acs",
        status: Status::Warning,
        remedy: TURN_ACS_OFF,
    };
    findings.extend(comparison.of(&siblings));
    findings.extend(peer_memory(sysfs, &gpus));
    Ok(findings)
}

/// The bridges between a NIC and the GPUs that share a PCIe switch with it, below the last one that both are under.
fn switch_ports_to_gpus(
    sysfs: &Sysfs,
    nic: PciAddress,
    gpus: &[PciAddress],
) -> Result<BTreeSet<PciAddress>> {
    let above_nic = BTreeSet::from_iter(sysfs.bridges_above(nic)?);
    let mut ports = BTreeSet::new();
    for &gpu in gpus {
        let above_gpu = BTreeSet::from_iter(sysfs.bridges_above(gpu)?);
        if !above_gpu.is_disjoint(&above_nic) {
            ports.extend(above_gpu.symmetric_difference(&above_nic));
        }
    }
    Ok(ports)
}

/// Other makers' drivers lend memory through DMA-BUF, and need no module for it.
fn peer_memory(sysfs: &Sysfs, gpus: &[PciAddress]) -> Option<Finding> {
    gpus.iter()
        .find(|&&gpu| sysfs.attribute(&gpu.into(), "vendor").as_deref() == Some(NVIDIA))?;
    let topic = Topic::new("node", "peer-memory");
    let module = ["nvidia_peermem", "nv_peer_mem"]
        .into_iter()
        .find(|module| sysfs.module_taint(module).is_some());
    Some(match (module, sysfs.module_taint("nvidia")) {
        (Some(module), _) => topic.ok(format!("{module} is loaded")),
        (None, None) => topic.note("NVIDIA's driver is not loaded", "run this again once it is"),
        // Only the proprietary module taints the kernel with P.
        (None, Some(taint)) if !taint.contains('P') => {
            topic.ok("NVIDIA's open driver lends GPU memory through DMA-BUF")
        }
        (None, Some(_)) => topic.warning(
            "no module lends GPU memory to the NICs, so RDMA copies it through the host's",
            "run `modprobe nvidia_peermem`, or use NVIDIA's open driver",
        ),
    })
}
