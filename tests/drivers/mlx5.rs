//! mlx5 on Ethernet: its spoof check, and a PF that leaves a VF out of its list.

use std::fs;

use serde_json::{Value, json};
use support::host::{self, Vf};
use support::rig::{Rig, host_link, link_in};
use support::{Pod, sh};

use crate::card::{self, Attached};

const ADMIN_MAC: &str = "02:40:00:00:00:09";

fn macs_of(vf: &Vf, attached: &Attached) -> [Value; 2] {
    [
        vf.settings()["address"].clone(),
        json!(link_in(&attached.pod, "net1").unwrap().mac()),
    ]
}

#[test]
fn with_the_spoof_check_on_a_new_vfs_frames_leave() {
    card::insert("mlx5");
    let (rig, keys) = (
        Rig::start(),
        json!({"spoofchk": "on", "rdma": {"isolation": "off"}}),
    );
    let [one, other] = [0, 1].map(|rail| Attached::new(&rig, &Vf::new(rail, 0), &keys));
    one.ping(&other);
    one.detach();
    other.detach();
    rig.assert_clean("after DEL");
}

#[test]
fn a_link_that_is_rebound_for_its_guid_keeps_the_admin_mac() {
    card::insert("mlx5");
    sh(&format!(
        "exec ip link set rail0 vf 0 mac {ADMIN_MAC} spoofchk on"
    ));
    let (rig, vf) = (Rig::start(), Vf::new(0, 0));
    let (attached, peer) = (
        Attached::new(&rig, &vf, &json!({})),
        Attached::new(&rig, &Vf::new(1, 0), &json!({})),
    );
    assert_eq!(macs_of(&vf, &attached), [ADMIN_MAC; 2]);
    attached.ping(&peer);
    attached.detach();
    peer.detach();
    assert_eq!(
        [
            vf.settings()["address"].clone(),
            json!(host_link(&vf).unwrap().mac())
        ],
        [ADMIN_MAC; 2]
    );
}

#[test]
fn a_vf_whose_journal_was_lost_comes_back_with_one_mac_and_serves_the_next_pod() {
    card::insert("mlx5");
    let (rig, vf, without_rdma) = (
        Rig::start(),
        Vf::new(0, 0),
        json!({"rdma": {"isolation": "off"}}),
    );
    let lost = Attached::new(
        &rig,
        &vf,
        &json!({"spoofchk": "off", "rdma": {"isolation": "off"}}),
    );
    fs::remove_file(rig.journal(&vf)).unwrap();
    lost.call.del().ok();
    assert_eq!(vf.settings()["spoofchk"], true);
    assert_eq!(
        vf.settings()["address"],
        json!(host_link(&vf).unwrap().mac())
    );
    let [next, peer] = [&vf, &Vf::new(1, 0)].map(|vf| Attached::new(&rig, vf, &without_rdma));
    next.ping(&peer);
    next.detach();
    peer.detach();
}

#[test]
fn check_and_doctor_name_a_link_whose_mac_the_spoof_check_does_not_let_out() {
    let rig = card::prepared("mlx5");
    let attached = Attached::new(&rig, &Vf::new(0, 0), &json!({"spoofchk": "on"}));
    // As the `tuning` plugin would, which reports the new MAC.
    attached
        .pod
        .netns
        .sh(&format!("exec ip link set net1 address {ADMIN_MAC}"));
    let mut result = attached.result.clone();
    result["interfaces"][0]["mac"] = json!(ADMIN_MAC);
    attached
        .call
        .check(&result)
        .refused(100, &["spoofchk is on", ADMIN_MAC]);
    card::doctor_of(&rig, &attached.pod).has("fault net1 spoofchk", &[ADMIN_MAC]);
    attached.call.del().ok();
    rig.assert_clean("after DEL");

    sh(&format!(
        "ip link set rail0 vf 1 mac {ADMIN_MAC} spoofchk on; ip link set rail0v1 up"
    ));
    card::doctor().has(
        "warning rail0 spoofchk",
        &[&Vf::new(0, 1).address, ADMIN_MAC],
    );
}

#[test]
fn a_vf_that_its_pf_does_not_list_gets_no_setting_and_loses_none() {
    let (rig, vf, pod) = (card::prepared("mlx5"), Vf::new(0, 0), Pod::create());
    let call = rig.call(&vf, &pod, &json!({"vlan": 240, "trust": "on"}));
    card::set("no_vf_config", "1");
    call.add().refused(11, &[&vf.address, "does not list it"]);
    Attached::new(&rig, &vf, &json!({})).detach();
    card::set("no_vf_config", "0");
    rig.assert_clean("after the refusal");

    let result = call.add().ok();
    card::set("no_vf_config", "1");
    call.check(&result).refused(11, &["does not list it"]);
    call.del().ok();
    card::set("no_vf_config", "0");
    Attached::new(&rig, &vf, &json!({})).detach();
    rig.assert_clean("after the next pod");
}

#[test]
fn a_guid_is_not_assigned_while_the_admin_mac_cannot_be_read() {
    card::insert("mlx5");
    sh(&format!("exec ip link set rail0 vf 0 mac {ADMIN_MAC}"));
    let (rig, pod) = (Rig::start(), Pod::create());
    card::set("no_vf_config", "1");
    rig.call(&Vf::new(0, 0), &pod, &json!({}))
        .add()
        .refused(11, &["does not list it"]);
    card::set("no_vf_config", "0");
    rig.assert_clean("after the refusal");
}

#[test]
fn add_does_not_take_the_drivers_word_for_a_setting() {
    let (rig, pod) = (card::prepared("mlx5"), Pod::create());
    card::set("fault", "ignores_vlan");
    rig.call(&Vf::new(0, 0), &pod, &json!({"vlan": 240}))
        .add()
        .refused(11, &["not vlan 240"]);
    assert_eq!(pod.netns.enter(host::rdma_devices), [""; 0]);
    rig.assert_clean("after the refusal");
}

#[test]
fn the_wait_for_carrier_names_its_cause() {
    card::prepared("mlx5");
    sh("exec ip link set rail0 vf 0 state disable");
    let (rig, pod) = (Rig::start(), Pod::create());
    let add = |vf: &Vf| rig.call(vf, &pod, &json!({"readyTimeoutMs": 300})).add();
    add(&Vf::new(0, 0)).refused(
        11,
        &["link state on the PF rail0 is disable", "vf 0 state auto"],
    );
    card::set("unplugged", "1");
    add(&Vf::new(0, 1)).refused(11, &["rail0 has no carrier", "cable"]);
    card::doctor().has("fault rail0 carrier", &["cable"]);
    rig.assert_clean("after the refusals");
}

#[test]
fn on_the_host_of_a_dpu_a_refused_setting_names_the_dpu() {
    let (rig, vf, pod) = (card::prepared("dpu"), Vf::new(0, 0), Pod::create());
    let settings = [
        json!({"vlan": 240}),
        json!({"max_tx_rate": 100}),
        json!({"spoofchk": "on"}),
        json!({"trust": "on"}),
        json!({"link_state": "enable"}),
    ];
    for keys in settings {
        let key = keys.as_object().unwrap().keys().next().unwrap();
        rig.call(&vf, &pod, &keys)
            .add()
            .refused(2, &[key, "make the setting on the DPU"]);
    }
    rig.assert_clean("after the refusals");

    // Without its journal the VF would get the spoof check, which this host cannot set.
    let lost = Attached::new(&rig, &vf, &json!({"spoofchk": "off"}));
    fs::remove_file(rig.journal(&vf)).unwrap();
    lost.call.del().ok();
    assert!(
        host_link(&vf).is_some() && rig.files().is_empty(),
        "{:?}",
        rig.files()
    );
}
