//! Trees laid out as the kernel does, for what the lab's NIC cannot show, such as scalable functions.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use crate::{DeviceId, Sysfs};

const PF: &str = "0000:3b:00.0";
const VF: &str = "0000:3b:00.3";
const SF: &str = "mlx5_core.sf.4";

fn id(text: &str) -> DeviceId {
    text.parse().unwrap()
}

fn switchdev_card() -> (TempDir, Sysfs) {
    let root = tempfile::tempdir().unwrap();
    let bridge = root.path().join("devices/pci0000:3a/0000:3a:00.0");
    let places = [
        ("pci", PF),
        ("pci", "0000:3b:00.2"),
        ("pci", VF),
        ("auxiliary", &format!("{PF}/{SF}")),
    ];
    for (bus, target) in places {
        let (directory, listing) = (
            bridge.join(target),
            root.path().join("bus").join(bus).join("devices"),
        );
        fs::create_dir_all(&directory).unwrap();
        fs::create_dir_all(&listing).unwrap();
        symlink(&directory, listing.join(directory.file_name().unwrap())).unwrap();
    }
    for (index, vf) in ["0000:3b:00.2", VF].into_iter().enumerate() {
        symlink(
            format!("../{vf}"),
            bridge.join(PF).join(format!("virtfn{index}")),
        )
        .unwrap();
        symlink(format!("../{PF}"), bridge.join(vf).join("physfn")).unwrap();
    }
    for (link, port) in [
        ("en3f0pf0sf4", "pf0sf4\n"),
        ("ens1f0_1", "pf0vf1\n"),
        ("ens1f0np0", "p0\n"),
    ] {
        let directory = bridge.join(PF).join("net").join(link);
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("phys_port_name"), port).unwrap();
    }
    let sysfs = Sysfs::at(root.path());
    (root, sysfs)
}

#[test]
fn every_kind_of_function_leads_to_the_pfs_own_link() {
    let (_root, sysfs) = switchdev_card();
    for device in [PF, VF, SF] {
        assert_eq!(sysfs.pf_link_name(&id(device)).unwrap(), "ens1f0np0");
    }
}

#[test]
fn a_vf_and_a_scalable_function_each_have_their_own_representor() {
    let (_root, sysfs) = switchdev_card();
    fs::write(sysfs.directory_of(&id(SF)).join("sfnum"), "4\n").unwrap();
    let representor = |device, index| sysfs.representor_name(&id(device), index).unwrap();
    assert_eq!(
        [
            representor(VF, Some(1)).unwrap(),
            representor(SF, None).unwrap()
        ],
        ["ens1f0_1", "en3f0pf0sf4"]
    );
    assert_eq!(representor("0000:3b:00.2", Some(0)), None);
}

#[test]
fn a_partitions_link_that_is_listed_under_the_pf_is_not_the_pfs_own() {
    let (_root, sysfs) = switchdev_card();
    let links = sysfs.directory_of(&id(PF)).join("net");
    fs::remove_dir_all(&links).unwrap();
    for (link, index) in [("ib0.8001", "5\n"), ("ibp59s0", "4\n")] {
        fs::create_dir_all(links.join(link)).unwrap();
        fs::write(links.join(link).join("ifindex"), index).unwrap();
        fs::write(links.join(link).join("iflink"), "4\n").unwrap();
    }
    assert_eq!(sysfs.pf_link_name(&id(VF)).unwrap(), "ibp59s0");
}

#[test]
fn a_vf_has_an_index_and_a_scalable_function_has_none() {
    let (_root, sysfs) = switchdev_card();
    let found = [VF, SF].map(|device| sysfs.function(&id(device)).unwrap());
    assert_eq!(
        found.map(|function| (function.pf.to_string(), function.index)),
        [(PF.into(), Some(1)), (PF.into(), None)]
    );
}

#[test]
fn what_is_no_function_is_refused_with_the_remedy() {
    let (_root, sysfs) = switchdev_card();
    for (device, remedy) in [
        (PF, "such as 0000:3b:00.2"),
        ("0000:99:00.0", "lspci"),
        ("ice.sf.1", "/sys/bus/auxiliary"),
    ] {
        assert!(
            sysfs
                .function(&id(device))
                .unwrap_err()
                .to_string()
                .contains(remedy),
            "{device}"
        );
    }
}
