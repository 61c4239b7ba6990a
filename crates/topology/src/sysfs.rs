//! Reading the PCI tree.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::PciAddress;

/// A mounted sysfs.
#[derive(Clone, Debug)]
pub struct Sysfs {
    root: PathBuf,
}

/// A VF and its place on its PF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtualFunction {
    /// The VF itself.
    pub address: PciAddress,
    /// Its PF.
    pub pf: PciAddress,
    /// The number by which the PF's settings name it.
    pub index: u32,
}

impl Default for Sysfs {
    fn default() -> Self {
        Self::at("/sys")
    }
}

impl Sysfs {
    /// The tree under `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// A PCI function's folder.
    pub fn folder_of(&self, address: PciAddress) -> PathBuf {
        self.root.join("bus/pci/devices").join(address.to_string())
    }

    /// The VF at `address`. The error is a remedy, to follow the key and value that named the address.
    pub fn virtual_function(&self, address: PciAddress) -> Result<VirtualFunction> {
        let folder = self.folder_of(address);
        ensure!(folder.exists(), "this node has no such PCI device; name one of its VFs, which `lspci -D` lists");
        let Some(pf) = target_name(&folder.join("physfn"))? else {
            let example = target_name(&folder.join("virtfn0"))?;
            let example = example.map_or(" (set sriov_numvfs to make some)".into(), |vf| format!(", such as {vf}"));
            bail!("that is a physical function; name a VF{example}");
        };
        let pf = pf.parse()?;
        for entry in entries(&self.folder_of(pf))? {
            if let Some(index) = entry.strip_prefix("virtfn")
                && target_name(&self.folder_of(pf).join(&entry))? == Some(address.to_string())
            {
                return Ok(VirtualFunction { address, pf, index: index.parse()? });
            }
        }
        bail!("its PF {pf} no longer lists it; try again once the VFs are recreated")
    }

    /// The names of a function's links that are on the host, sorted.
    pub fn link_names(&self, address: PciAddress) -> Result<Vec<String>> {
        entries(&self.folder_of(address).join("net"))
    }
}

/// The sorted names in a folder; none if it is missing.
pub(crate) fn entries(folder: &Path) -> Result<Vec<String>> {
    let listing = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        listing => listing.and_then(Iterator::collect::<Result<Vec<_>, _>>),
    };
    let listing = listing.with_context(|| format!("cannot list {}", folder.display()))?;
    let mut names: Vec<String> = listing.iter().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    Ok(names)
}

/// The last component of a symbolic link's target; none if the link is missing.
pub(crate) fn target_name(link: &Path) -> Result<Option<String>> {
    match fs::read_link(link) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        target => {
            let target = target.with_context(|| format!("cannot read {}", link.display()))?;
            Ok(target.file_name().map(|name| name.to_string_lossy().into_owned()))
        }
    }
}
