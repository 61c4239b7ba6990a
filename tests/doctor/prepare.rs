//! `railyard prepare`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;

use serde_json::Value;
use support::host::{self, PfAddresses, SpareRail, Vf};
use support::operator::{Run, railyard};
use support::rig::SharedRdma;
use support::{Netns, sh};

use crate::node::doctor;
use crate::rig::{Guest, network_on_files};

fn prepare(arguments: &str) -> Run {
    Run::from_command(&mut railyard(&format!("prepare {arguments}")))
}

/// The subjects of the steps with this outcome.
fn subjects(steps: &Value, outcome: &str) -> Vec<String> {
    let steps = steps
        .as_array()
        .unwrap()
        .iter()
        .filter(|step| step["outcome"] == outcome);
    steps
        .map(|step| step["subject"].as_str().unwrap().to_owned())
        .collect()
}

fn vf_count() -> String {
    fs::read_to_string("/sys/class/net/rail1/device/sriov_numvfs")
        .unwrap()
        .trim()
        .to_owned()
}

#[test]
fn zero_and_shared_guids_are_found_and_reassigned_and_nothing_else_changes() {
    let (_spare, _pfs) = (SpareRail, PfAddresses::add());
    let [zero, duplicate, other_duplicate] = [0, 1, 2].map(|index| Vf::new(1, index));
    host::zero_guid(&zero);
    for vf in [&duplicate, &other_duplicate] {
        sh(&format!(
            "exec ip link set rail1 vf {} mac 02:40:00:00:00:07",
            vf.index
        ));
        host::unbind(vf);
        host::bind(vf);
    }
    doctor("")
        .only(&["fault rail1 guid"; 3])
        .has(
            "fault rail1 guid",
            &[&zero.address, "is zero", "railyard prepare --pf rail1"],
        )
        .has(
            "fault rail1 guid",
            &[&duplicate.address, "has the node GUID of"],
        );
    let before = host::snapshot();
    prepare("--dry-run").exits(0, &["changed (dry run)"]);
    assert_eq!(host::snapshot(), before);

    assert_eq!(
        subjects(&prepare("-o json").json(0), "changed"),
        [zero.address.as_str(), &duplicate.address]
    );
    let after = host::snapshot();
    let guids: BTreeSet<&str> = after
        .values()
        .map(|vf| vf["rdma"]["guid"].as_str().unwrap())
        .collect();
    assert!(
        guids.len() == 8 && !guids.contains("0000000000000000"),
        "{guids:?}"
    );
    for (address, vf) in &after {
        let kept = |vf: &Value| {
            ["/link/name", "/rdma/name", "/rdma/uverbs"].map(|path| vf.pointer(path).cloned())
        };
        assert_eq!(kept(vf), kept(&before[address]));
        assert!(
            [&zero.address, &duplicate.address].contains(&address) || *vf == before[address],
            "{address}"
        );
    }
    let macs: BTreeSet<String> = after
        .values()
        .map(|vf| vf["link"]["mac"].to_string())
        .collect();
    assert_eq!(macs.len(), 8, "{macs:?}");
    assert_eq!(subjects(&prepare("-o json").json(0), "unchanged").len(), 8);
    doctor("").only(&[]);
}

#[test]
fn the_number_of_vfs_changes_only_while_none_is_in_use() {
    let (_spare, _pfs) = (SpareRail, PfAddresses::add());
    let [in_pod, elsewhere, up, opened] = [0, 1, 2, 3].map(|index| Vf::new(1, index));
    let (mut guest, foreign) = (Guest::create(), Netns::new("foreign"));
    guest.attach(&network_on_files(), "net1", &in_pod);
    prepare("--pf rail1 --vfs 2").exits(3, &[&in_pod.address, &guest.pod.name]);
    drop(guest);

    [&elsewhere, &up, &opened]
        .into_iter()
        .for_each(host::zero_guid);
    let uverbs = host::snapshot()[&opened.address]["rdma"]["uverbs"]
        .as_str()
        .unwrap()
        .to_owned();
    let file = File::open(Path::new("/dev/infiniband").join(&uverbs)).unwrap();
    sh(&format!(
        "ip link set rail1v1 netns {}; ip link set rail1v2 up",
        foreign.name()
    ));
    let before = host::snapshot();
    prepare("--pf rail1 --vfs 2").exits(
        3,
        &[
            "another network namespace",
            "ip link set rail1v2 down",
            &uverbs,
        ],
    );
    assert_eq!((host::snapshot(), vf_count()), (before, "4".into()));

    drop(file);
    sh(&format!(
        "ip -n {} link set rail1v1 netns 1; ip link set rail1v2 down",
        foreign.name()
    ));
    let device = up.rdma_device().unwrap();
    sh(&format!("rdma dev set {device} netns {}", foreign.name()));
    prepare("--pf rail1 --vfs 2").exits(3, &[&up.address, "its RDMA device is not on the host"]);
    foreign.destroy();
    support::wait_until("the RDMA device is back", || up.rdma_device().is_some());
    prepare("--pf rail1 --vfs 8 --dry-run").exits(3, &["can have 7"]);
    prepare("--pf rail1 --vfs 2 --dry-run").exits(0, &["changed (dry run)"]);
    assert_eq!(vf_count(), "4");
    assert_eq!(
        subjects(&prepare("--pf rail1 --vfs 2 -o json").json(0), "changed"),
        ["rail1"]
    );
    assert_eq!(vf_count(), "2");
    assert_eq!(
        subjects(&prepare("--pf rail1 --vfs 2 -o json").json(0), "unchanged").len(),
        3
    );
    prepare("--vfs 2").exits(2, &["--pf"]);
}

#[test]
fn exclusive_mode_is_set_for_the_next_boot_or_now() {
    const FILE: &str = "/etc/modprobe.d/railyard-rdma.conf";
    let _mode = SharedRdma::enter();
    let is_exclusive = || sh("exec rdma system show").contains("exclusive");
    prepare("--exclusive now --dry-run").exits(0, &["exclusive now", "changed (dry run)"]);
    assert!(!is_exclusive() && !Path::new(FILE).exists());

    prepare("--exclusive next-boot").exits(0, &[FILE]);
    assert!(!is_exclusive());
    assert!(sh("exec modprobe --show-depends ib_core").ends_with("netns_mode=0"));
    let steps = prepare("--exclusive now -o json").json(0);
    fs::remove_file(FILE).unwrap();
    assert_eq!(
        [&steps[0]["outcome"], &steps[1]["outcome"]],
        ["unchanged", "changed"]
    );
    assert!(is_exclusive());
}
