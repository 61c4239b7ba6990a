//! Which driver has a device.

use std::fs;

use anyhow::{Context, Result};

use crate::sysfs::target_name;
use crate::{DeviceId, Sysfs};

impl Sysfs {
    /// The letters with which a kernel module taints the kernel; none if the module is not loaded.
    pub fn module_taint(&self, module: &str) -> Option<String> {
        let taint = std::fs::read_to_string(self.root.join("module").join(module).join("taint"));
        taint.ok()
    }

    /// The driver that a device is bound to.
    pub fn driver(&self, id: &DeviceId) -> Result<Option<String>> {
        target_name(&self.directory_of(id).join("driver"))
    }

    /// Takes a device from its driver, which removes its link and its RDMA device, wherever they are.
    pub fn unbind(&self, id: &DeviceId) -> Result<()> {
        fs::write(self.directory_of(id).join("driver/unbind"), id.to_string())
            .with_context(|| format!("cannot unbind {id}"))
    }

    /// Gives a device to a driver.
    pub fn bind(&self, id: &DeviceId, driver: &str) -> Result<()> {
        let path = self
            .directory_of(id)
            .join("subsystem/drivers")
            .join(driver)
            .join("bind");
        fs::write(path, id.to_string()).with_context(|| format!("cannot bind {id} to {driver}"))
    }
}
