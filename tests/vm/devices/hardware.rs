//! What an operator, or a new card, does to the VM's VFs.

use std::fs;

use netlink::{LinkChange, Mac, Netlink, VfSetting};
use support::host::{self, Vf};
use support::rig::host_link;
use support::sh;

pub fn set_admin_mac(vf: &Vf, mac: Mac) {
    let host = Netlink::open().unwrap();
    let pf = host.link_named(&vf.pf).unwrap().unwrap();
    host.change_vf(pf.index, vf.index.try_into().unwrap(), VfSetting::Mac(mac))
        .unwrap();
}

pub fn rename(vf: &Vf, name: &str) {
    Netlink::open()
        .unwrap()
        .change_link(host_link(vf).unwrap().index, LinkChange::Name(name))
        .unwrap();
}

fn write(vf: &Vf, file: &str, text: &str) {
    fs::write(format!("/sys/bus/pci/devices/{}/{file}", vf.address), text).unwrap();
}

/// Takes a VF from its driver. The admin MAC is pinned first, or the VF would come back with a random one.
pub fn unbind(vf: &Vf) {
    if let Some(link) = host_link(vf) {
        set_admin_mac(vf, link.mac().unwrap());
    }
    host::unbind(vf);
}

/// Binds a VF to its network driver. The kernel names its link.
pub fn bind_unnamed(vf: &Vf) {
    write(vf, "subsystem/drivers/igbvf/bind", &vf.address);
}

/// Makes a VF like a new ConnectX one: no admin MAC, and a zero node GUID. Assigning a GUID gives the state from before.
pub fn zero_guid(vf: &Vf) {
    let forget_guid = || fs::write("/sys/module/vfrdma/parameters/zero_guid", &vf.address).unwrap();
    unbind(vf);
    forget_guid();
    host::bind(vf);
    set_admin_mac(vf, Mac::default());
    forget_guid();
}

/// A VF's `uverbsN`, in whatever namespace its RDMA device is.
pub fn uverbs(vf: &Vf) -> Option<String> {
    let mut nodes = fs::read_dir(format!(
        "/sys/bus/pci/devices/{}/infiniband_verbs",
        vf.address
    ))
    .ok()?;
    nodes.next()?.unwrap().file_name().into_string().ok()
}

/// A VF on `uio_pci_generic`, for as long as this lives. `vfio-pci` needs an IOMMU, which the VM lacks.
pub struct OnUio<'a>(&'a Vf);

impl<'a> OnUio<'a> {
    pub fn bind(vf: &'a Vf) -> Self {
        sh("modprobe uio_pci_generic");
        unbind(vf);
        write(vf, "driver_override", "uio_pci_generic");
        write(vf, "subsystem/drivers/uio_pci_generic/bind", &vf.address);
        Self(vf)
    }
}

impl Drop for OnUio<'_> {
    fn drop(&mut self) {
        unbind(self.0);
        write(self.0, "driver_override", "\n");
        host::bind(self.0);
    }
}
