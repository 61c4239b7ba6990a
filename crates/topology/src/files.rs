//! The files in /dev through which a program uses a device. Every namespace's view shows them all.

use std::fs;

use anyhow::Result;

use crate::sysfs::{entries, read_trimmed, target_name};
use crate::{DeviceId, Sysfs};

/// Each kind of RDMA file, and its class. `issmN` is left out, because that file lets a process pose as the subnet's manager.
const RDMA_KINDS: [(&str, &str); 2] = [("uverbs", "infiniband_verbs"), ("umad", "infiniband_mad")];

/// A function's vDPA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vdpa {
    /// The device's name on the vDPA bus.
    pub name: String,
    /// `vhost` or `virtio`.
    pub kind: String,
    /// The device file, for the `vhost` kind.
    pub file: Option<String>,
}

impl Sysfs {
    /// A function's `uverbsN` and `umadN`.
    pub fn rdma_files(&self, id: &DeviceId) -> Result<Vec<String>> {
        let mut files = Vec::new();
        for (kind, class) in RDMA_KINDS {
            for name in entries(&self.directory_of(id).join(class))? {
                if name.starts_with(kind) {
                    files.push(format!("/dev/infiniband/{name}"));
                }
            }
        }
        Ok(files)
    }

    /// The `uverbsN` and `umadN` of RDMA devices by name. Such a device need not belong to a PCI function.
    pub fn rdma_files_of_names(&self, devices: &[String]) -> Result<Vec<String>> {
        let mut files = Vec::new();
        for (kind, class) in RDMA_KINDS {
            let directory = self.root.join("class").join(class);
            for name in entries(&directory)? {
                let device =
                    || read_trimmed(&directory.join(&name).join("ibdev")).unwrap_or_default();
                if name.starts_with(kind) && devices.contains(&device()) {
                    files.push(format!("/dev/infiniband/{name}"));
                }
            }
        }
        Ok(files)
    }

    /// The file of RDMA's connection manager, if `rdma_ucm` is loaded.
    pub fn rdma_cm_file(&self) -> Option<String> {
        self.root
            .join("class/misc/rdma_cm")
            .exists()
            .then(|| "/dev/infiniband/rdma_cm".into())
    }

    /// The file of a function's VFIO group: on the host, and as DPDK looks for it.
    pub fn vfio_file(&self, id: &DeviceId) -> Result<Option<(String, String)>> {
        let Some(group) = target_name(&self.directory_of(id).join("iommu_group"))? else {
            return Ok(None);
        };
        let has_iommu = self
            .attribute(id, "iommu_group/name")
            .is_none_or(|name| name != "vfio-noiommu");
        let prefix = if has_iommu { "" } else { "noiommu-" };
        Ok(Some((
            format!("/dev/vfio/{prefix}{group}"),
            format!("/dev/vfio/{group}"),
        )))
    }

    /// The file of a function that a UIO driver has.
    pub fn uio_file(&self, id: &DeviceId) -> Result<Option<String>> {
        Ok(entries(&self.directory_of(id).join("uio"))?
            .first()
            .map(|name| format!("/dev/{name}")))
    }

    /// Every vDPA device that has a driver, paired with its function.
    pub fn vdpa_devices(&self) -> Result<Vec<(DeviceId, Vdpa)>> {
        let bus = self.root.join("bus/vdpa/devices");
        let describe = |name: String| {
            let directory = bus.join(&name);
            let function = fs::read_link(&directory)
                .ok()?
                .parent()?
                .file_name()?
                .to_str()?
                .parse()
                .ok()?;
            let kind = target_name(&directory.join("driver"))
                .ok()??
                .strip_suffix("_vdpa")?
                .to_owned();
            let file = entries(&directory)
                .ok()?
                .into_iter()
                .find(|child| child.starts_with("vhost-vdpa-"));
            Some((
                function,
                Vdpa {
                    name,
                    kind,
                    file: file.map(|file| format!("/dev/{file}")),
                },
            ))
        };
        Ok(entries(&bus)?.into_iter().filter_map(describe).collect())
    }
}
