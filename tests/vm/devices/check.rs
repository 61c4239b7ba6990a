//! CHECK, against each kind of damage.

use std::fs;

use serde_json::json;
use support::host::Vf;
use support::rig::{Rig, merged};
use support::{Pod, sh};

use super::{MAC, every_setting};

#[test]
fn check_names_each_kind_of_damage_and_passes_once_it_is_repaired() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 0), Pod::create());
    let range =
        json!({"range_start": "10.40.4.50", "range_end": "10.40.4.50", "gateway": "10.40.4.1"});
    let ipam = rig.ipam(&merged(
        range,
        &json!({"routes": [{"dst": "10.40.5.0/24"}]}),
    ));
    let call = rig.call(&vf, &pod, &merged(every_setting(), &json!({"ipam": ipam})));
    let result = call.add().ok();
    let (ip, name) = (format!("ip -n {}", pod.netns.name()), pod.netns.name());
    let pf = |setting: &str| format!("ip link set rail0 vf 0 {setting}");
    let link = |setting: &str| format!("{ip} link set {setting}");
    let rdma = |words: &str| format!("ip netns exec {name} rdma dev set {words}");
    let route = format!("{ip} route replace 10.40.5.0/24 via 10.40.4.1");
    let address = format!("{ip} address add 10.40.4.50/24 dev net1; {route}");

    // Damage that resets the VF or removes its carrier comes last, so that no other case has to wait.
    let repairable = [
        (
            pf("max_tx_rate 10"),
            "max_tx_rate 10",
            pf("max_tx_rate 100"),
        ),
        (pf("spoofchk on"), "spoofchk on", pf("spoofchk off")),
        (pf("trust off"), "trust off", pf("trust on")),
        (
            pf("mac 02:40:00:00:00:09"),
            "mac 02:40:00:00:00:09",
            pf(&format!("mac {MAC}")),
        ),
        (pf("vlan 7"), "vlan 7", pf("vlan 240 qos 3")),
        (
            format!("{ip} route del 10.40.5.0/24"),
            "route to 10.40.5.0/24",
            format!("{route} table 100"),
        ),
        (
            rdma("rail_0 name other"),
            "rail_0 is not in the pod",
            rdma("other name rail_0"),
        ),
        (
            format!("{ip} address flush dev net1"),
            "lost 10.40.4.50/24",
            address,
        ),
    ];
    for (damage, words, repair) in repairable {
        sh(&damage);
        call.check(&result).refused(100, &[words]);
        sh(&repair);
    }
    support::wait_until("CHECK passes again", || call.check(&result).succeeded);

    let lease = rig.leases().remove(0);
    let saved = fs::read(&lease).unwrap();
    fs::remove_file(&lease).unwrap();
    call.check(&result).refused(100, &["ipam-whereabouts-rs"]);
    fs::write(&lease, saved).unwrap();
    let stranger = Pod::create();
    call.clone()
        .pod(&stranger)
        .check(&result)
        .refused(3, &["not attached"]);
    call.clone()
        .env("CNI_NETNS", stranger.netns.path())
        .check(&result)
        .refused(100, &["CNI_NETNS"]);

    for (damage, words) in [
        (
            link("net1 address 02:40:00:00:00:08"),
            "mac 02:40:00:00:00:08",
        ),
        (link("net1 mtu 1280"), "mtu 1280"),
        (link("net1 down"), "net1 is down"),
        (link("net1 name other"), "no link net1"),
        (
            format!("{ip} link add net1 type veth"),
            "is not the link of",
        ),
    ] {
        sh(&damage);
        call.check(&result).refused(100, &[words]);
    }
    call.del().ok();
    rig.assert_clean("after DEL");
}

#[test]
fn check_expects_what_a_later_plugin_has_reported() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 1), Pod::create());
    let call = rig.call(&vf, &pod, &json!({"mtu": 1400, "ipam": {}}));
    let mut result = call.add().ok();
    pod.netns.sh("ip link set net1 mtu 1300");
    result["interfaces"][0]["mtu"] = json!(1300);
    support::wait_until("CHECK passes, once carrier is back", || {
        call.check(&result).succeeded
    });
    call.del().ok();
    rig.assert_clean("after DEL");
}
