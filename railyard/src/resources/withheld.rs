//! The PFs whose ports fail the probes. The file lets commands, and an agent that has just started, agree with the agent.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use sandbox::record::{self, Record};
use serde::{Deserialize, Serialize};
use topology::{DeviceId, PciAddress};

use crate::host::hca::Hcas;
use crate::host::health::UnhealthyReason;
use crate::host::inventory::Inventory;

/// What the probes have shown of each PF whose devices are withheld.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Withheld {
    pub pfs: BTreeMap<PciAddress, String>,
}

impl Record for Withheld {
    const VERSION: u32 = 1;
    const IS_DURABLE: bool = false;
}

fn file(data_dir: &Path) -> PathBuf {
    data_dir.join("resources/withheld.json")
}

impl Withheld {
    /// Nothing if the file cannot be read.
    pub fn read(data_dir: &Path) -> Self {
        record::read_if_whole(&file(data_dir)).unwrap_or_default()
    }

    /// On a full disk nothing is withheld, since a PF that has healed could not be taken out of the file.
    pub fn keep(&self, data_dir: &Path) -> Result<()> {
        match self {
            _ if *self == Self::read(data_dir) => Ok(()),
            _ if self.pfs.is_empty() => record::remove(&file(data_dir)),
            _ => record::write(&file(data_dir), self)
                .inspect_err(|_| _ = record::remove(&file(data_dir))),
        }
    }

    /// Makes the PFs' functions unhealthy, and their HCAs' ports count as down.
    pub fn flag(&self, inventory: &mut Inventory, hcas: &mut Hcas) {
        for function in inventory.functions.values_mut() {
            let failure = self.pfs.get(&function.pf.address).cloned();
            function
                .unhealthy_reasons
                .extend(failure.map(UnhealthyReason::FailsProbes));
        }
        for hca in &mut hcas.all {
            hca.is_active &=
                !matches!(&hca.function, Some(DeviceId::Pci(pf)) if self.pfs.contains_key(pf));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_is_what_is_written() {
        let text = include_str!("fixtures/withheld-1.json");
        let withheld: Withheld = serde_json::from_str(text).unwrap();
        assert!(withheld.pfs[&"0000:3b:00.0".parse().unwrap()].starts_with("gpu-17 rail1"));
        assert_eq!(record::encode(&withheld).unwrap(), text.trim().as_bytes());
    }
}
