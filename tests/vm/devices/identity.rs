//! A device's node GUID and its `uverbs` file.

use std::collections::HashSet;
use std::fs;

use netlink::Rdma;
use serde_json::json;
use support::host::{self, Vf};
use support::kill::{self, Ending};
use support::rig::{Rig, link_in};
use support::{Pod, in_parallel};

use super::MAC;
use super::hardware::{unbind, uverbs, zero_guid};

const MOVE_OR_RENAME: &str = "netlink 5122";

fn guid_in(pod: &Pod) -> u64 {
    pod.netns
        .enter(|| Rdma::open().unwrap().unwrap().devices().unwrap()[0].node_guid)
}

#[test]
fn zero_guids_are_replaced_at_once_stay_replaced_and_keep_their_device_files() {
    let (rig, vfs) = (Rig::start(), &Vf::all()[2..6]);
    vfs.iter().for_each(zero_guid);
    assert_eq!(
        host::snapshot()[&vfs[0].address]["rdma"]["guid"],
        "0000000000000000"
    );

    let guids = in_parallel(4, vfs, |vf| {
        let (pod, allocated) = (Pod::create(), uverbs(vf));
        // The GUID must come from the VF's own MAC, which stays, and not from the pod's.
        let mac = format!("{}{}", &MAC[..MAC.len() - 1], vf.index);
        let call = rig.call(vf, &pod, &json!({"mac": mac, "ipam": {}}));
        call.add().ok();
        assert_eq!(
            (
                uverbs(vf),
                link_in(&pod, "net1").unwrap().mac().unwrap().to_string()
            ),
            (allocated, mac)
        );
        let guid = guid_in(&pod);
        call.del().ok();
        guid
    });
    assert!(
        !guids.contains(&0) && HashSet::<&u64>::from_iter(&guids).len() == 4,
        "{guids:x?}"
    );
    rig.assert_clean("once repaired");
    host::unbind(&vfs[0]);
    host::bind(&vfs[0]);
    rig.assert_clean("after the next rebind");
}

#[test]
fn the_guid_that_a_zero_admin_mac_leaves_is_replaced_too_also_as_sriov() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 0), Pod::create());
    unbind(&vf);
    super::hardware::set_admin_mac(&vf, netlink::Mac::default());
    host::bind(&vf);
    assert_eq!(
        host::snapshot()[&vf.address]["rdma"]["guid"],
        "000000fffe000000"
    );

    let without = rig.call_as("sriov", &vf, &pod, &json!({"rdma": {"isolation": "off"}}));
    let result = without.add().ok();
    let chained = rig.call_as("rdma", &vf, &pod, &json!({"prevResult": result}));
    let reply = chained.add();
    assert!(
        reply
            .log
            .contains("is zero, so connections through rdma_cm fail"),
        "{reply:?}"
    );
    chained.check(&reply.ok()).ok();
    assert!(netlink::Guid(guid_in(&pod)).is_blank());
    without.del().ok();

    let link = rig.call_as("sriov", &vf, &pod, &json!({}));
    let result = link.add().ok();
    rig.call_as("rdma", &vf, &pod, &json!({"prevResult": result}))
        .add()
        .ok();
    assert!(!netlink::Guid(guid_in(&pod)).is_blank());
    link.del().ok();

    unbind(&vf);
    super::hardware::set_admin_mac(
        &vf,
        rig.before[&vf.address]["link"]["mac"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap(),
    );
    host::bind(&vf);
    rig.assert_clean("at the end");
}

#[test]
fn a_move_or_rebind_that_would_change_the_device_file_is_refused_and_changes_nothing() {
    let (pristine, vfs, pod) = (Rig::start(), Vf::all(), Pod::create());
    let (lowest, good, zero) = (&vfs[0], &vfs[1], &vfs[2]);
    zero_guid(zero);
    unbind(lowest);
    let rig = Rig::start();
    rig.call(good, &pod, &json!({"vlan": 240}))
        .add()
        .refused(11, &["uverbs1", "uverbs0", "device plugin"]);
    rig.call(zero, &pod, &json!({"vlan": 240}))
        .add()
        .refused(11, &["node GUID", "uverbs2", "uverbs0"]);
    rig.assert_clean("after the refusals");

    let indifferent = rig.call(good, &pod, &json!({"rdma": {"checkUverbs": false}}));
    indifferent.add().ok();
    assert_eq!(uverbs(good).unwrap(), "uverbs0");
    indifferent.del().ok();

    unbind(good);
    host::bind(lowest);
    host::bind(good);
    let assigning = rig.call(zero, &pod, &json!({}));
    assigning.add().ok();
    assigning.del().ok();
    pristine.assert_clean("at the end");
}

#[test]
fn a_device_file_that_changes_during_the_move_fails_the_add() {
    let (rig, vfs, pod, log) = (
        Rig::start(),
        Vf::all(),
        Pod::create(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    let call = rig.call(&vfs[1], &pod, &json!({"ipam": {}, "logFile": log.path()}));
    let mut is_first = true;
    let ending = kill::trace(&call, "ADD", |step| {
        if step == MOVE_OR_RENAME && std::mem::take(&mut is_first) {
            unbind(&vfs[0]);
        }
        false
    });
    assert_eq!(ending, Ending::Finished { succeeded: false });
    let log = fs::read_to_string(log.path()).unwrap();
    assert!(
        log.contains("uverbs1, which the container is given, has become uverbs0"),
        "{log}"
    );
    // The kubelet's retry, with no note of any device plugin's.
    call.del().ok();
    call.add().refused(11, &["given uverbs1", "now uverbs0"]);

    unbind(&vfs[1]);
    vfs[..2].iter().for_each(host::bind);
    rig.assert_clean("at the end");
}

#[test]
fn a_device_without_a_device_file_is_still_attached() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(1, 3), Pod::create());
    let rebind = |no_uverbs: &str| {
        fs::write("/sys/module/vfrdma/parameters/no_uverbs", no_uverbs).unwrap();
        unbind(&vf);
        host::bind(&vf);
    };
    rebind("1");
    let call = rig.call(&vf, &pod, &json!({}));
    call.add().ok();
    assert_eq!(
        (uverbs(&vf), pod.netns.enter(host::rdma_devices).len()),
        (None, 1)
    );
    call.del().ok();
    rebind("0");
    rig.assert_clean("at the end");
}
