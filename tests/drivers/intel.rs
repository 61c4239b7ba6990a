//! Intel's VFs, which have no RDMA device and are reset after a setting.

use serde_json::json;
use support::Pod;
use support::host::Vf;
use support::rig::Rig;

use crate::card::{self, Attached};

#[test]
fn vfs_without_rdma_devices_are_made_with_a_note_and_their_number_can_change_again() {
    card::insert("intel");
    for count in [2, 4] {
        let steps = card::prepare(&format!("--pf rail1 --vfs {count} -o json")).json(0);
        assert_eq!(steps[0]["outcome"], "changed");
        assert_eq!(
            [&steps[count]["outcome"], &steps[count]["reason"]],
            ["unchanged", "it has no RDMA device"]
        );
    }
}

#[test]
fn every_step_of_add_and_of_its_undo_outlasts_the_reset() {
    card::insert("intel");
    let (rig, vf) = (Rig::start(), Vf::new(0, 0));
    let keys = json!({
        "vlan": 240, "trust": "on", "spoofchk": "off", "max_tx_rate": 100, "mac": "02:40:00:00:00:02", "mtu": 1400,
        "rdma": {"isolation": "off"},
    });
    for _ in 0..2 {
        Attached::new(&rig, &vf, &keys).detach();
    }
    rig.assert_clean("after DEL");
}

#[test]
fn a_pod_can_change_its_mac_as_a_bond_does_although_the_spoof_check_is_on() {
    card::insert("intel");
    let (rig, vf) = (Rig::start(), Vf::new(0, 0));
    let attached = Attached::new(&rig, &vf, &json!({"rdma": {"isolation": "off"}}));
    assert_eq!(vf.settings()["spoofchk"], true);
    attached
        .pod
        .netns
        .sh("exec ip link set net1 address 02:40:00:00:00:09");
    attached.call.del().ok();
    rig.assert_clean("after DEL");
}

#[test]
fn a_reset_that_does_not_end_is_try_later_and_the_next_call_finishes_the_undo() {
    card::insert("intel reset_ms=14000");
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 0), Pod::create());
    let call = rig.call(
        &vf,
        &pod,
        &json!({"vlan": 240, "rdma": {"isolation": "off"}}),
    );
    call.add().refused(11, &["for 5 s", "try again"]);
    card::set("reset_ms", "100");
    support::wait_until("a DEL has finished the undo", || {
        call.del().succeeded && rig.files().is_empty()
    });
    rig.assert_clean("after DEL");
}
