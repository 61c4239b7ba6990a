//! What a bug report needs to say of the NIC and the node.

use anyhow::Result;
use netlink::RdmaMode;
use serde::Serialize;
use topology::DeviceId;

use super::subject::Subject;
use crate::host::inventory::Pf;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Hardware {
    pub railyard: &'static str,
    pub kernel: String,
    pub pf: String,
    pub vf: DeviceId,
    /// The vendor and device IDs, in the form of `lspci -n`.
    pub pci_id: String,
    pub driver: Option<String>,
    /// Only a vendor's own driver has a version.
    pub driver_version: Option<String>,
    pub vf_driver: Option<String>,
    /// The version that the RDMA device reports.
    pub firmware: Option<String>,
    pub mode: &'static str,
    pub rdma_mode: Option<&'static str>,
}

impl Hardware {
    pub fn new(subject: &Subject, pf: &Pf) -> Result<Self> {
        let sysfs = &subject.node.sysfs;
        let id = pf.address.into();
        let vf = &subject.initial;
        let number = |file| {
            sysfs
                .attribute(&id, file)
                .unwrap_or_default()
                .replace("0x", "")
        };
        let firmware =
            |id: &DeviceId| sysfs.rdma_attribute(sysfs.rdma_names(id).ok()?.first()?, "fw_ver");
        Ok(Self {
            railyard: env!("CARGO_PKG_VERSION"),
            kernel: sandbox::kernel_release()?,
            pf: format!("{} ({})", pf.name(), pf.address),
            vf: vf.device.clone(),
            pci_id: format!("{}:{}", number("vendor"), number("device")),
            driver: sysfs.driver(&id)?,
            driver_version: sysfs.attribute(&id, "driver/module/version"),
            vf_driver: vf.original.driver.clone(),
            firmware: firmware(&id)
                .or_else(|| firmware(&vf.device))
                .filter(|version| !version.is_empty()),
            mode: match subject.representor() {
                _ if subject.is_infiniband() => "InfiniBand",
                Some(_) => "Ethernet, switchdev",
                None => "Ethernet",
            },
            rdma_mode: vf.rdma_mode.map(|mode| {
                if mode == RdmaMode::Exclusive {
                    "exclusive"
                } else {
                    "shared"
                }
            }),
        })
    }
}
