//! A disk that is full or read-only, and files that are cut short, are named and cost no VF and no address.

use std::path::Path;

use serde_json::{Value, json};
use support::Pod;
use support::disk::{Disk, DiskFault, cut_short};
use support::host::{self, Vf};
use support::rig::{Rig, files_under, link_in};

use super::hardware::rename;

fn only_address(rig: &Rig, data_dir: &Path) -> Value {
    let ipam = rig.ipam(&json!({"range": "10.40.4.50-10.40.4.50/24", "dataDir": data_dir}));
    json!({"vlan": 240, "trust": "on", "ipam": ipam})
}

#[test]
fn a_faulty_disk_stops_add_before_any_change_and_del_still_gives_the_vf_back() {
    let (rig, vf) = (Rig::start(), Vf::new(0, 2));
    let disk = Disk::at(rig.data_dir());
    let call = |pod: &Pod| rig.call(&vf, pod, &only_address(&rig, rig.data_dir()));
    let named = [rig.data_dir().to_str().unwrap(), "full or read-only"];
    for fault in [DiskFault::ReadOnly, DiskFault::OutOfInodes, DiskFault::Full] {
        // Each pod needs the VF and the one address that the pod before had, whose DEL may have failed.
        let pod = Pod::create();
        call(&pod).add().ok();
        disk.suffer(fault);
        rig.call(&Vf::new(0, 3), &Pod::create(), &json!({"vlan": 240}))
            .add()
            .refused(5, &named);
        call(&pod).run("STATUS").refused(50, &named);
        let del = call(&pod).del();
        if fault == DiskFault::Full {
            _ = del.ok()
        } else {
            del.refused(5, &named)
        }
        pod.crash();
        assert_eq!(host::snapshot(), rig.before, "{fault:?}");
        disk.repair();
    }
    rig.assert_clean("at the end");
}

#[test]
fn with_only_the_ipams_disk_faulty_add_is_undone_and_even_a_pending_release_that_is_cut_short_is_finished()
 {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 2), Pod::create());
    let directory = tempfile::tempdir_in("/run").unwrap();
    let (disk, call) = (
        Disk::at(directory.path()),
        rig.call(&vf, &pod, &only_address(&rig, directory.path())),
    );
    let is_held = || directory.path().join("leases/10.40.4.50.json").exists();
    disk.suffer(DiskFault::Full);
    call.add()
        .refused(5, &["ipam-whereabouts-rs", "full or read-only"]);
    rig.assert_clean("after the failed ADD");
    disk.repair();

    call.add().ok();
    disk.suffer(DiskFault::ReadOnly);
    call.del().ok();
    disk.repair();
    let [pending] = &files_under(&rig.data_dir().join("vf/owed"))[..] else {
        panic!("{:?}", rig.files())
    };
    assert!(is_held());
    cut_short(pending);
    let gc = call.with_none_valid().run("GC");
    assert!(
        gc.log.contains(pending.to_str().unwrap()) && gc.log.contains("damaged"),
        "{}",
        gc.log
    );
    gc.ok();
    assert!(!is_held());
    call.del().ok();
    rig.assert_clean("at the end");
}

#[test]
fn a_journal_that_is_cut_short_does_not_cost_a_live_pod_its_vf_or_its_address() {
    let (rig, vf, pod, competitor) = (Rig::start(), Vf::new(0, 1), Pod::create(), Pod::create());
    let call = rig.call(&vf, &pod, &only_address(&rig, rig.data_dir()));
    let result = call.add().ok();
    cut_short(&rig.journal(&vf));
    call.check(&result).refused(3, &["journal is lost"]);
    let competing = rig.call(&vf, &competitor, &json!({"vlan": 100}));
    competing
        .add()
        .refused(11, &[&vf.address, "another namespace"]);
    competing.del().ok();
    assert_eq!(
        json!([vf.settings()["vlan_list"][0]["vlan"], rig.leases().len()]),
        json!([240, 1])
    );
    assert_eq!(
        link_in(&pod, "net1").unwrap().device,
        Some(vf.address.clone())
    );
    call.del().ok();
    rename(&vf, &vf.name);
    rig.assert_clean("after DEL");
}
