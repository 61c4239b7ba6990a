//! `railyard topology`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use topology::{DeviceId, PciAddress, Sysfs};
use vf::HostDevices;

use super::global::Global;
use crate::host::inventory;
use crate::report::ExitStatus;

/// On a node: show its GPUs and NICs under their NUMA nodes and PCIe switches, and which GPU each VF is for
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard topology
  railyard topology -o json")]
pub struct Command {}

impl Command {
    pub fn run(self, global: &Global) -> Result<ExitStatus> {
        let node = HostDevices::open()?;
        let inventory = inventory::observe(&node)?;
        let mut devices = Vec::new();
        for (number, address) in node.sysfs.pci_devices()?.gpus.into_iter().enumerate() {
            devices.push(TreeDevice::new(
                &node.sysfs,
                address,
                "gpu",
                format!("gpu{number}"),
            )?);
        }
        for pf in inventory.pfs.values() {
            let mut nic = TreeDevice::new(&node.sysfs, pf.address, "nic", pf.name())?;
            for function in inventory.functions.values() {
                if function.pf.address == pf.address && function.number.is_some() {
                    nic.functions.push(FunctionGpu {
                        id: function.id.clone(),
                        gpu: function.gpu,
                    });
                }
            }
            devices.push(nic);
        }
        global.output.print(&devices, |devices| {
            let mut tree = Tree::default();
            for device in devices {
                device.add_to(&mut tree);
            }
            if devices.is_empty() {
                "This node has no GPU and no NIC on PCI.".into()
            } else {
                tree.lines().join("\n")
            }
        })?;
        Ok(ExitStatus::Fine)
    }
}

/// A GPU or a NIC.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TreeDevice {
    kind: &'static str,
    name: String,
    address: PciAddress,
    numa_node: Option<u32>,
    /// The upstream ports of the switches above the device, from the CPU down.
    switches: Vec<PciAddress>,
    functions: Vec<FunctionGpu>,
}

#[derive(Serialize)]
struct FunctionGpu {
    id: DeviceId,
    gpu: Option<usize>,
}

impl TreeDevice {
    fn new(sysfs: &Sysfs, address: PciAddress, kind: &'static str, name: String) -> Result<Self> {
        let switches = sysfs
            .bridges_above(address)?
            .into_iter()
            .skip(1)
            .step_by(2)
            .collect();
        Ok(Self {
            kind,
            name,
            address,
            numa_node: sysfs.numa_node(address),
            switches,
            functions: Vec::new(),
        })
    }

    fn add_to(&self, tree: &mut Tree) {
        let numa = self.numa_node.map_or("NUMA node unknown".into(), |number| {
            format!("NUMA node {number}")
        });
        let mut branch = tree.below(numa);
        for switch in &self.switches {
            branch = branch.below(format!("{switch} switch"));
        }
        branch = branch.below(format!("{} {}", self.address, self.name.escape_debug()));
        for FunctionGpu { id, gpu } in &self.functions {
            let kind = if matches!(id, DeviceId::Pci(_)) {
                "VF"
            } else {
                "scalable function"
            };
            branch.below(format!(
                "{id} {kind}{}",
                gpu.map(|gpu| format!(" for gpu{gpu}")).unwrap_or_default()
            ));
        }
    }
}

/// Lines of text, each with its subtree.
#[derive(Default)]
struct Tree(BTreeMap<String, Tree>);

impl Tree {
    fn below(&mut self, line: String) -> &mut Self {
        self.0.entry(line).or_default()
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (line, below) in &self.0 {
            lines.push(line.clone());
            lines.extend(below.lines().iter().map(|line| format!("  {line}")));
        }
        lines
    }
}
