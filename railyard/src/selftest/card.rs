//! What a bug report needs to say of the NIC and the node.

use anyhow::Result;
use netlink::RdmaMode;
use serde::Serialize;
use topology::DeviceId;

use super::subject::Subject;
use crate::host::nics::Pf;
use crate::report::output::table;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    railyard: &'static str,
    kernel: String,
    pf: String,
    vf: DeviceId,
    /// The vendor's and the device's, as `lspci -n` prints them.
    pci_id: String,
    driver: Option<String>,
    /// Only a vendor's own driver has a version.
    driver_version: Option<String>,
    vf_driver: Option<String>,
    /// The version that the RDMA device reports.
    firmware: Option<String>,
    mode: &'static str,
    rdma_mode: Option<&'static str>,
}

impl Card {
    pub fn new(subject: &Subject, pf: &Pf) -> Result<Self> {
        let (sysfs, id, vf) = (&subject.node.sysfs, pf.address.into(), &subject.first);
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
            mode: match (subject.is_infiniband(), subject.representor()) {
                (true, _) => "InfiniBand",
                (false, Some(_)) => "Ethernet, switchdev",
                (false, None) => "Ethernet",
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

    pub fn as_text(&self) -> String {
        let known = |value: Option<&str>| value.unwrap_or("unknown").to_owned();
        let version = self
            .driver_version
            .as_ref()
            .map(|version| format!(" {version}"))
            .unwrap_or_default();
        let rows = [
            ("Kernel", self.kernel.clone()),
            ("PF", format!("{}, {}, {}", self.pf, self.pci_id, self.mode)),
            ("Driver", known(self.driver.as_deref()) + &version),
            ("Firmware", known(self.firmware.as_deref())),
            (
                "VF",
                format!("{}, on {}", self.vf, known(self.vf_driver.as_deref())),
            ),
            ("RDMA mode", known(self.rdma_mode)),
        ];
        table(
            ["Railyard", self.railyard],
            rows.map(|(name, value)| [name.to_owned(), value]),
        )
    }
}
