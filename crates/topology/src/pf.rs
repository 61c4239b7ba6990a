//! The node's physical functions, and how many VFs they have.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::sysfs::entries;
use crate::{PciAddress, Sysfs, SysfsFunction};

impl Sysfs {
    /// The scalable functions of a PF.
    pub fn scalable_functions(&self, pf: PciAddress) -> Result<Vec<SysfsFunction>> {
        // The agent does this every 2 seconds, and most entries are attributes, which have no dot.
        let children = entries(&self.directory_of(&pf.into()))?
            .into_iter()
            .filter(|name| name.contains('.'))
            .filter_map(|name| name.parse().ok());
        let scalable = children.filter(|id| self.attribute(id, "sfnum").is_some());
        Ok(scalable
            .map(|id| SysfsFunction {
                id,
                pf,
                index: None,
            })
            .collect())
    }

    /// How many VFs a PF can have: 0 if it has no SR-IOV, or its firmware has switched that off.
    pub fn max_vfs(&self, pf: PciAddress) -> u32 {
        self.attribute(&pf.into(), "sriov_totalvfs")
            .and_then(|text| text.parse().ok())
            .unwrap_or(0)
    }

    /// Removes all of a PF's VFs, wherever they are, and makes this many. The kernel knows no other way to a new number.
    pub fn recreate_vfs(&self, pf: PciAddress, count: u32) -> Result<()> {
        let path = self.directory_of(&pf.into()).join("sriov_numvfs");
        let write = |count: u32| {
            fs::write(&path, count.to_string())
                .with_context(|| format!("cannot write {count} to {}", path.display()))
        };
        write(0)?;
        write(count)?;
        // If a driver makes fewer VFs, the kernel only logs that.
        let made = self.virtual_functions(pf)?.len();
        ensure!(
            made == usize::try_from(count)?,
            "its driver made {made} VFs, not {count}"
        );
        Ok(())
    }
}
