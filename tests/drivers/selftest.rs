//! `railyard selftest`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use support::host::{self, Vf};
use support::operator::{Run, railyard};
use support::rig::{Rig, host_link};
use support::{sh, wait_until};

use crate::card::{self, Attached};

fn selftest(arguments: &str) -> Run {
    Run::from_command(&mut railyard(&format!("selftest --pf rail0 {arguments}")))
}

/// The behaviours with this outcome.
fn with<'a>(report: &'a Value, outcome: &str) -> Vec<&'a str> {
    let rows = report["behaviours"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["outcome"] == outcome);
    rows.map(|row| row["behaviour"].as_str().unwrap()).collect()
}

/// The VFs and both PFs. A GUID that stands for none cannot be made exactly zero again.
fn state() -> (BTreeMap<String, Value>, String) {
    let mut vfs = host::snapshot();
    for vf in vfs.values_mut() {
        let text = vf
            .to_string()
            .replace("000000fffe000000", "0000000000000000")
            .replace("ffffffffffffffff", "0000000000000000");
        *vf = serde_json::from_str(
            &text.replace("ff:ff:ff:ff:ff:ff:ff:ff", "00:00:00:00:00:00:00:00"),
        )
        .unwrap();
    }
    (
        vfs,
        sh("ip -br link show up; ip -br address show rail0; cat /sys/class/net/rail0/mtu"),
    )
}

/// Runs it on a new card, and asserts that nothing fails and nothing is left changed.
fn passes(set_up: impl FnOnce(), passed: &[&str], unsupported: &[&str]) -> Value {
    set_up();
    wait_until("the PF has its address", || {
        !sh("exec ip -6 address show").contains("tentative")
    });
    let before = state();
    let report = selftest("-o json").json(0);
    assert_eq!(with(&report, "unsupported"), unsupported, "{report:#}");
    let always = [
        "ADD, CHECK and DEL",
        "frames reach the PF",
        "return from a dead namespace",
        "mtu",
        "the VF is as it was",
    ];
    for behaviour in always.iter().chain(passed) {
        assert!(
            with(&report, "passed").contains(behaviour),
            "{behaviour}: {report:#}"
        );
    }
    assert_eq!(state(), before);
    report["card"].clone()
}

const CLASS: &str = "rdma.trafficClass";

#[test]
fn the_selftest_passes_on_mlx5_and_names_the_card() {
    let passed = [
        "mending a zero GUID",
        "a rebind",
        "spoofchk",
        "vlan",
        "link_state",
        "a GID for an address",
    ];
    let card = passes(
        || card::insert("mlx5"),
        &passed,
        &["vlanProto 802.1ad", CLASS],
    );
    assert_eq!(
        [&card["kernel"], &card["vf"], &card["mode"]],
        [&sh("exec uname -r"), &Vf::new(0, 3).address, "Ethernet"]
    );
    assert!(
        card["driver"].is_string() && card["firmware"].is_string(),
        "{card}"
    );
}

#[test]
fn the_selftest_passes_in_switchdev_mode() {
    let set_up = || {
        card::insert("switchdev");
        card::bridge();
    };
    let card = passes(
        set_up,
        &["link_state", "max_tx_rate"],
        &["spoofchk", "vlan", "vlanProto 802.1ad", "trust", CLASS],
    );
    assert_eq!(card["mode"], "Ethernet, switchdev");
}

#[test]
fn the_selftest_passes_on_the_host_of_a_dpu() {
    let refused = [
        "spoofchk",
        "vlan",
        "vlanProto 802.1ad",
        "max_tx_rate",
        "min_tx_rate",
        "trust",
        "link_state",
        CLASS,
    ];
    passes(|| card::insert("dpu"), &["mac"], &refused);
}

#[test]
fn the_selftest_passes_on_infiniband() {
    let card = passes(
        || card::insert("infiniband ipoib_follows=1"),
        &["guid", "link_state", "device files"],
        &[],
    );
    assert_eq!(card["mode"], "InfiniBand");
}

#[test]
fn the_selftest_passes_on_intel() {
    passes(
        || card::insert("intel reset_ms=100"),
        &["vlan", "trust", "mac"],
        &[],
    );
}

#[test]
fn the_selftest_passes_on_broadcom() {
    passes(
        || card::insert("broadcom"),
        &["vlanProto 802.1ad", "a GID for an address"],
        &[CLASS],
    );
}

#[test]
fn it_reports_a_driver_that_misbehaves() {
    let faults: [(&str, &[&str]); 3] = [
        ("ignores_vlan", &["vlan", "vlanProto 802.1ad"]),
        ("no_guid", &["mending a zero GUID"]),
        ("drops_frames", &["frames reach the PF", "mac", "spoofchk"]),
    ];
    for (fault, failed) in faults {
        card::insert(&format!("mlx5 fault={fault}"));
        let before = state();
        let report = selftest("-o json").json(3);
        assert_eq!(with(&report, "failed"), failed, "{report:#}");
        assert_eq!(state().0, before.0);
    }
    card::insert("broadcom rdma_ends_with_link=1");
    selftest("").exits(
        3,
        &["FAILED", "ended when its link moved", "Kernel", "Firmware"],
    );
}

#[test]
fn it_refuses_a_vf_in_use_and_takes_another() {
    card::prepared("mlx5");
    let (rig, vf) = (Rig::start(), Vf::new(0, 3));
    let attached = Attached::new(&rig, &vf, &json!({"dataDir": "/var/lib/cni/railyard"}));
    selftest("--vf 3").exits(1, &[&vf.address, "in use", &attached.pod.name]);
    selftest("--vf 4").exits(1, &["--vf is 4", "4 VFs"]);
    sh("ip link set rail0v0 up; ip link set rail0v1 up; ip address add 10.9.0.5/24 dev rail0v2");
    selftest("--vf 2").exits(1, &["has an address"]);
    selftest("").exits(1, &["no VF of rail0 can be tested"]);
    sh("exec ip link set rail0v1 down");
    let report = interrupted(&Vf::new(0, 1));
    assert_eq!(report["card"]["vf"], Vf::new(0, 1).address);
    attached.detach();
}

/// Presses Ctrl-C while the VF is in the scratch namespace.
fn interrupted(vf: &Vf) -> Value {
    let process = railyard("selftest --pf rail0 -o json")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let journal = format!("/var/lib/cni/railyard/vf/{}.json", vf.address);
    wait_until("the VF is in the scratch namespace", || {
        host_link(vf).is_none() && Path::new(&journal).exists()
    });
    kill(Pid::from_raw(process.id().cast_signed()), Signal::SIGINT).unwrap();
    let output = process.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn after_ctrl_c_the_vf_is_as_it_was() {
    card::insert("mlx5");
    sh("exec ip link set rail0 vf 3 mac 02:40:00:00:00:09");
    selftest("--vf 3").exits(1, &["waits for a rebind"]);
    let before = state();
    let report = interrupted(&Vf::new(0, 2));
    assert!(
        with(&report, "skipped").contains(&"rdma.name") && with(&report, "failed").is_empty(),
        "{report:#}"
    );
    assert_eq!(state().0, before.0);
}
