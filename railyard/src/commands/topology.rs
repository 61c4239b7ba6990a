//! `railyard topology`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use topology::{DeviceId, PciAddress, Sysfs};
use vf::HostDevices;

use super::global::Global;
use crate::host::inventory::{self, Inventory, Pf};
use crate::report::ExitStatus;

/// On a node: show its GPUs and NICs under their NUMA nodes and PCIe switches, and which GPU each VF is for
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard topology
  railyard topology -o json")]
pub struct Command {}

/// A GPU or a NIC.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    kind: &'static str,
    name: String,
    address: PciAddress,
    numa_node: Option<u32>,
    /// The upstream ports of the switches above it, from the CPU down.
    switches: Vec<PciAddress>,
    functions: Vec<Part>,
}

#[derive(Serialize)]
struct Part {
    id: DeviceId,
    gpu: Option<usize>,
}

/// Lines, each with those below it.
#[derive(Default)]
struct Tree(BTreeMap<String, Tree>);

impl Command {
    pub fn run(self, global: &Global) -> Result<ExitStatus> {
        let node = HostDevices::open()?;
        let inventory = inventory::observe(&node)?;
        let gpus = node.sysfs.gpus()?.into_iter().enumerate();
        let gpus = gpus.map(|(number, address)| {
            Device::at(&node.sysfs, address, "gpu", format!("gpu{number}"))
        });
        let nics = inventory
            .pfs
            .values()
            .map(|pf| Device::nic(&node.sysfs, &inventory, pf));
        let devices: Vec<Device> = gpus.chain(nics).collect::<Result<_>>()?;
        global.output.print(&devices, |devices| {
            let mut tree = Tree::default();
            devices.iter().for_each(|device| device.hang_in(&mut tree));
            if devices.is_empty() {
                "This node has no GPU and no NIC on PCI.".into()
            } else {
                tree.lines().join("\n")
            }
        })?;
        Ok(ExitStatus::Fine)
    }
}

impl Device {
    fn at(sysfs: &Sysfs, address: PciAddress, kind: &'static str, name: String) -> Result<Self> {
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

    fn nic(sysfs: &Sysfs, inventory: &Inventory, pf: &Pf) -> Result<Self> {
        let parts = inventory
            .functions
            .values()
            .filter(|it| it.pf.address == pf.address && it.number.is_some());
        let functions = parts
            .map(|function| Part {
                id: function.id.clone(),
                gpu: function.gpu,
            })
            .collect();
        Ok(Self {
            functions,
            ..Self::at(sysfs, pf.address, "nic", pf.name())?
        })
    }

    fn hang_in(&self, tree: &mut Tree) {
        let numa = self.numa_node.map_or("NUMA node unknown".into(), |number| {
            format!("NUMA node {number}")
        });
        let switches = self
            .switches
            .iter()
            .map(|switch| format!("{switch} switch"));
        let own = format!("{} {}", self.address, self.name.escape_debug());
        let place = [numa]
            .into_iter()
            .chain(switches)
            .chain([own])
            .fold(tree, Tree::below);
        for Part { id, gpu } in &self.functions {
            let kind = if matches!(id, DeviceId::Pci(_)) {
                "VF"
            } else {
                "scalable function"
            };
            place.below(format!(
                "{id} {kind}{}",
                gpu.map(|gpu| format!(" for gpu{gpu}")).unwrap_or_default()
            ));
        }
    }
}

impl Tree {
    fn below(&mut self, line: String) -> &mut Self {
        self.0.entry(line).or_default()
    }

    fn lines(&self) -> Vec<String> {
        let indented = |tree: &Self| tree.lines().into_iter().map(|line| format!("  {line}"));
        self.0
            .iter()
            .flat_map(|(line, below)| [line.clone()].into_iter().chain(indented(below)))
            .collect()
    }
}
