//! The node's physical functions, and how many VFs they have.

use std::fs;

use anyhow::{Context, Result};

use crate::sysfs::{entries, target_name};
use crate::{PciAddress, Sysfs};

const NETWORK_CLASS: &str = "0x02";

impl Sysfs {
    /// The PCI network controllers that are not VFs, whether or not they can have any.
    pub fn physical_functions(&self) -> Result<Vec<PciAddress>> {
        let devices = self.root.join("bus/pci/devices");
        let mut pfs = Vec::new();
        for name in entries(&devices)? {
            let folder = devices.join(&name);
            let is_nic = fs::read_to_string(folder.join("class")).is_ok_and(|class| class.starts_with(NETWORK_CLASS));
            if is_nic && target_name(&folder.join("physfn"))?.is_none() {
                pfs.push(name.parse()?);
            }
        }
        Ok(pfs)
    }

    /// How many VFs a PF can have: 0 if it has no SR-IOV, or its firmware has switched that off.
    pub fn most_vfs(&self, pf: PciAddress) -> u32 {
        let text = fs::read_to_string(self.folder_of(&pf.into()).join("sriov_totalvfs"));
        text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
    }

    /// Removes all of a PF's VFs, wherever they are, and makes this many. The kernel knows no other way to a new number.
    pub fn recreate_vfs(&self, pf: PciAddress, count: u32) -> Result<()> {
        let path = self.folder_of(&pf.into()).join("sriov_numvfs");
        let write = |count: u32| {
            fs::write(&path, count.to_string()).with_context(|| format!("cannot write {count} to {}", path.display()))
        };
        write(0).and_then(|()| write(count))
    }
}
