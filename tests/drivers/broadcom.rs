//! Broadcom's PF, which makes no VFs while it is down, and its older RDMA driver.

use serde_json::json;
use support::host::{self, Vf};
use support::rig::{Rig, SharedRdma};
use support::{Pod, sh, wait_until};

use crate::card;

#[test]
fn prepare_fails_and_names_a_pf_that_is_down_if_the_driver_makes_no_vfs() {
    card::insert("broadcom");
    sh("echo 0 >/sys/class/net/rail1/device/sriov_numvfs; ip link set rail1 down");
    card::prepare("--pf rail1 --vfs 2").exits(3, &["made 0 VFs, not 2", "ip link set rail1 up"]);
    sh("exec ip link set rail1 up");
    card::prepare("--pf rail1 --vfs 2").exits(0, &["changed"]);
}

fn refuses_and_gives_the_vf_back() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(1, 3), Pod::create());
    for keys in [json!({}), json!({"ipam": {}})] {
        let call = rig.call(&vf, &pod, &keys);
        call.add()
            .refused(2, &["ended when its link moved", "Linux 6.3"]);
        call.del().ok();
        wait_until("the RDMA device is back", || host::snapshot() == rig.before);
        rig.assert_clean("after the refusal");
    }
}

#[test]
fn an_rdma_device_that_ends_with_its_links_move_fails_the_add() {
    card::insert("broadcom rdma_ends_with_link=1");
    refuses_and_gives_the_vf_back();
    let _shared = SharedRdma::enter();
    refuses_and_gives_the_vf_back();
}
