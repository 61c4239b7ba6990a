//! Every ADD compares the VF's `uverbsN` with what its container was given.

use std::fs;

use serde_json::json;
use support::Pod;
use support::host::{self, Vf};
use support::rig::Rig;

use super::hardware::{unbind, uverbs};

/// Records the file as the device plugin does.
pub fn record_allocation(rig: &Rig, vf: &Vf, uverbs: &str) -> std::path::PathBuf {
    let record = rig.data_dir().join(format!(
        "resources/given/railyard.cni/rail0/{}.json",
        vf.address
    ));
    fs::create_dir_all(record.parent().unwrap()).unwrap();
    fs::write(
        &record,
        json!({"version": 1, "files": [format!("/dev/infiniband/{uverbs}")], "cdi": false})
            .to_string(),
    )
    .unwrap();
    record
}

#[test]
fn another_number_or_an_unreadable_record_is_refused_at_every_retry_under_every_name() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 1), Pod::create());
    let record = record_allocation(&rig, &vf, "uverbs5");
    for name in ["cni-sriov-rdma", "cni-sriov-rdma", "sriov"] {
        rig.call_as(name, &vf, &pod, &json!({}))
            .add()
            .refused(11, &["given uverbs5", "now uverbs1"]);
    }
    support::disk::cut_short(&record);
    rig.call(&vf, &pod, &json!({}))
        .add()
        .refused(11, &["unreadable", record.to_str().unwrap()]);
    fs::remove_file(record).unwrap();
    rig.assert_clean("after the refusals");
}

#[test]
fn a_number_that_is_free_again_is_taken_back_by_the_move() {
    let (rig, vfs, pod) = (Rig::start(), Vf::all(), Pod::create());
    let record = record_allocation(&rig, &vfs[1], "uverbs0");
    unbind(&vfs[0]);
    let call = rig.call(&vfs[1], &pod, &json!({}));
    call.add().ok();
    assert_eq!(uverbs(&vfs[1]).unwrap(), "uverbs0");
    call.del().ok();

    fs::remove_file(record).unwrap();
    unbind(&vfs[1]);
    vfs[..2].iter().for_each(host::bind);
    rig.assert_clean("at the end");
}
