//! The VM's node: two PFs, `rail0` and `rail1`, with four VFs each.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use netlink::{LinkChange, Netlink, Rdma};
use serde_json::{Value, json};

use crate::{lab, sh, sh_json, wait_until};

/// One of the VM's VFs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vf {
    /// The PF's link.
    pub pf: String,
    /// The VF's number on the PF.
    pub index: usize,
    /// The VF's PCI address: the `deviceID`.
    pub address: String,
    /// The name of the VF's link on the host at boot.
    pub name: String,
}

impl Vf {
    /// VF `index` (0 to 3) of rail 0 or 1.
    pub fn new(rail: usize, index: usize) -> Self {
        lab::require("LAB_VM", "the lab's VM");
        let device =
            fs::read_link(format!("/sys/class/net/rail{rail}/device/virtfn{index}")).unwrap();
        let address = device.file_name().unwrap().to_str().unwrap().to_owned();
        Self {
            pf: format!("rail{rail}"),
            index,
            address,
            name: format!("rail{rail}v{index}"),
        }
    }

    /// All eight.
    pub fn all() -> Vec<Self> {
        (0..8)
            .map(|number| Self::new(number / 4, number % 4))
            .collect()
    }

    /// The name of its RDMA device, if that is on the host.
    pub fn rdma_device(&self) -> Option<String> {
        let mut entries = fs::read_dir(
            Path::new("/sys/bus/pci/devices")
                .join(&self.address)
                .join("infiniband"),
        )
        .ok()?;
        entries.next()?.unwrap().file_name().into_string().ok()
    }

    /// What its PF holds for it: admin MAC, VLAN, rates, spoof check, trust and link state, as `ip` reports them.
    pub fn settings(&self) -> Value {
        sh_json(&format!("exec ip -j link show {}", self.pf))[0]["vfinfo_list"][self.index].clone()
    }
}

/// The names of the RDMA devices that the calling thread's namespace sees, sorted.
pub fn rdma_devices() -> Vec<String> {
    let mut names: Vec<String> = Rdma::open()
        .unwrap()
        .unwrap()
        .devices()
        .unwrap()
        .into_iter()
        .map(|device| device.name)
        .collect();
    names.sort();
    names
}

/// Everything of the host that an attachment may change and must give back, by PCI address. Links are read by `ip`.
pub fn snapshot() -> BTreeMap<String, Value> {
    let links = sh_json("exec ip -j -d link");
    let find = |key: &str, value: &str| {
        links
            .as_array()
            .unwrap()
            .iter()
            .find(|link| link[key] == value)
    };
    let rdma = Rdma::open().unwrap().unwrap();
    let devices = rdma.devices().unwrap();
    let describe = |vf: Vf| {
        let link = find("parentdev", &vf.address).map(|link| {
            let is_up = link["flags"].as_array().unwrap().contains(&json!("UP"));
            // An IPoIB address starts with a queue pair's number, which is new with each link.
            let address = link["address"].as_str().unwrap();
            let mac = if link["link_type"] == "infiniband" { &address[12..] } else { address };
            json!({"name": link["ifname"], "altnames": link["altnames"], "mac": mac, "mtu": link["mtu"], "up": is_up})
        });
        let name = vf.rdma_device();
        let device = devices.iter().find(|device| Some(&device.name) == name.as_ref()).map(|device| {
            json!({"name": device.name, "guid": format!("{:016x}", device.node_guid), "uverbs": rdma.uverbs_name(device.index).unwrap()})
        });
        let settings = &find("ifname", &vf.pf).unwrap()["vfinfo_list"][vf.index];
        (
            vf.address,
            json!({"link": link, "settings": settings, "rdma": device}),
        )
    };
    Vf::all().into_iter().map(describe).collect()
}

/// Gives the PFs 192.168.8.1/24 and 192.168.9.1/24 for as long as it lives.
#[derive(Debug)]
pub struct PfAddresses(());

impl PfAddresses {
    /// Adds them.
    pub fn add() -> Self {
        let host = Netlink::open().unwrap();
        for (pf, address) in [("rail0", "192.168.8.1/24"), ("rail1", "192.168.9.1/24")] {
            host.add_address(
                host.link_named(pf).unwrap().unwrap().index,
                address.parse().unwrap(),
            )
            .unwrap();
        }
        Self(())
    }
}

impl Drop for PfAddresses {
    fn drop(&mut self) {
        sh("ip -4 address flush dev rail0; ip -4 address flush dev rail1");
    }
}

/// Takes a VF from its driver.
pub fn unbind(vf: &Vf) {
    fs::write(
        format!("/sys/bus/pci/devices/{}/driver/unbind", vf.address),
        &vf.address,
    )
    .unwrap();
}

/// Gives it to the driver, under its usual name.
pub fn bind(vf: &Vf) {
    let drivers = fs::read_dir("/sys/bus/pci/drivers")
        .unwrap()
        .map(|driver| driver.unwrap().path());
    // The lab's module brings a driver of its own for each personality but igb.
    let mut own = drivers.filter(|path| {
        path.ends_with("igbvf") || path.join("module/parameters/personality").exists()
    });
    assert!(
        own.any(|driver| fs::write(driver.join("bind"), &vf.address).is_ok()),
        "no driver takes {vf:?}"
    );
    let host = Netlink::open().unwrap();
    let link = host
        .links()
        .unwrap()
        .into_iter()
        .find(|link| link.device.as_ref() == Some(&vf.address))
        .unwrap();
    host.change_link(link.index, LinkChange::Name(&vf.name))
        .unwrap();
}

/// Makes a VF's node GUID zero, as a new ConnectX VF's is.
pub fn zero_guid(vf: &Vf) {
    fs::write("/sys/module/vfrdma/parameters/zero_guid", &vf.address).unwrap();
    unbind(vf);
    bind(vf);
}

/// Makes `rail1` and its VFs as they were at boot, when it ends.
pub struct SpareRail;

impl Drop for SpareRail {
    fn drop(&mut self) {
        sh("cd /sys/class/net/rail1/device; echo 0 >sriov_numvfs; echo 0 >sriov_drivers_autoprobe; echo 4 >sriov_numvfs
            echo 1 >sriov_drivers_autoprobe; ip link set rail1 mtu 1500 up");
        // A VF that is bound earlier may never get carrier.
        wait_until("rail1 has carrier", || {
            fs::read("/sys/class/net/rail1/carrier").unwrap() == b"1\n"
        });
        (0..4).for_each(|index| bind(&Vf::new(1, index)));
    }
}
