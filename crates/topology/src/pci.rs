//! Where PCI devices are, and which of them are GPUs.

use std::fs;

use anyhow::{Context, Result};

use crate::sysfs::entries;
use crate::{DeviceId, PciAddress, Sysfs};

const ACCELERATOR_CLASS: &str = "0x12";
const DISPLAY_CLASS: &str = "0x03";
const VGA_CLASS: &str = "0x0300";
const NVIDIA_AND_AMD: [&str; 2] = ["0x10de", "0x1002"];
const INTEL_GRAPHICS: &str = "0000:00:02.0";

impl Sysfs {
    /// The PCI devices that `keep` accepts, given their class, by address.
    pub(crate) fn pci_devices(
        &self,
        keep: impl Fn(&DeviceId, &str) -> bool,
    ) -> Result<Vec<PciAddress>> {
        let all = entries(&self.root.join("bus/pci/devices"))?
            .into_iter()
            .filter_map(|name| name.parse().ok());
        let is_kept = |address: &PciAddress| {
            let id = (*address).into();
            self.attribute(&id, "class")
                .is_some_and(|class| keep(&id, &class))
        };
        Ok(all.filter(is_kept).collect())
    }

    pub(crate) fn is_vf(&self, id: &DeviceId) -> bool {
        self.directory_of(id).join("physfn").is_symlink()
    }

    /// The processing accelerators, and their VFs.
    pub fn accelerators(&self) -> Result<Vec<PciAddress>> {
        self.pci_devices(|_, class| class.starts_with(ACCELERATOR_CLASS))
    }

    /// The GPUs, by address, as `nvidia-smi` numbers them. A server's own VGA chip does not count.
    pub fn gpus(&self) -> Result<Vec<PciAddress>> {
        self.pci_devices(|id, class| {
            let is_from_gpu_maker = || {
                self.attribute(id, "vendor")
                    .is_some_and(|vendor| NVIDIA_AND_AMD.contains(&&*vendor))
            };
            let is_display = class.starts_with(DISPLAY_CLASS)
                && (!class.starts_with(VGA_CLASS) || is_from_gpu_maker());
            (is_display || class.starts_with(ACCELERATOR_CLASS))
                && !self.is_vf(id)
                && id.to_string() != INTEL_GRAPHICS
        })
    }

    /// A device's NUMA node, if the firmware says.
    pub fn numa_node(&self, address: PciAddress) -> Option<u32> {
        self.attribute(&address.into(), "numa_node")?.parse().ok()
    }

    /// The bridges from the CPU down to a device: a root port, then the upstream and a downstream port of each switch.
    pub fn bridges_above(&self, address: PciAddress) -> Result<Vec<PciAddress>> {
        let target = fs::read_link(self.directory_of(&address.into()));
        let target = target.with_context(|| format!("this node has no PCI device {address}"))?;
        let above = target
            .iter()
            .filter_map(|directory| directory.to_str()?.parse().ok());
        Ok(above.filter(|bridge| *bridge != address).collect())
    }
}
