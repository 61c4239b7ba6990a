//! mlx5 in switchdev mode, where a VF's state and traffic are its representor's.

use serde_json::json;
use support::host::Vf;
use support::rig::{Rig, link_in};
use support::{Invocation, Pod, sh, try_sh, wait_until};

use crate::card::{self, Attached};

fn is_up(link: &str) -> bool {
    !sh(&format!("exec ip link show {link} up")).is_empty()
}

#[test]
fn a_representor_that_is_down_is_named_at_once_and_never_the_cable() {
    let (rig, vf, pod) = (card::prepared("switchdev"), Vf::new(0, 1), Pod::create());
    let reply = rig.call(&vf, &pod, &json!({"logLevel": "debug"})).add();
    assert!(
        !reply.log.contains("waited") && !reply.body.to_string().contains("cable"),
        "{reply:?}"
    );
    reply.refused(
        11,
        &[
            "switchdev",
            "rail0r1 is down and in no bridge",
            "ip link set rail0r1 up",
        ],
    );
    rig.assert_clean("after the refusal");
    card::doctor().has(
        "warning rail0 representor",
        &[&vf.address, "switchdev", "rail0r1 is down"],
    );

    // Under upstream's name a later plugin may bridge it.
    let as_upstream = rig.call_as("sriov", &vf, &pod, &json!({"logLevel": "debug"}));
    let reply = as_upstream.add();
    assert!(
        reply.succeeded
            && reply.log.contains("rail0r1 is down")
            && !reply.log.contains("for carrier"),
        "{reply:?}"
    );
    sh("exec ip link set rail0r1 up");
    as_upstream.del().ok();
    assert!(
        is_up("rail0r1"),
        "DEL has taken down a representor that is not its own"
    );

    let call = rig.call(&vf, &pod, &json!({}));
    let reply = call.add();
    assert!(
        reply.succeeded && reply.log.contains("rail0r1 is in no bridge"),
        "{reply:?}"
    );
    card::doctor_of(&rig, &pod).has("warning net1 representor", &["rail0r1 is in no bridge"]);
    call.del().ok();
    rig.assert_clean("after DEL");
}

#[test]
fn a_configured_link_state_is_the_representors_until_del() {
    let (rig, vf) = (card::prepared("switchdev"), Vf::new(0, 0));
    let enabled = Attached::new(&rig, &vf, &json!({"link_state": "auto"}));
    assert!(is_up("rail0r0"));
    enabled.detach();
    assert!(!is_up("rail0r0"));

    sh("exec ip link set rail0r0 up");
    let disabled = Attached::new(&rig, &vf, &json!({"link_state": "disable"}));
    assert!(!is_up("rail0r0") && !link_in(&disabled.pod, "net1").unwrap().has_carrier);
    sh("exec ip link set rail0r0 up");
    disabled
        .call
        .check(&disabled.result)
        .refused(100, &["link_state enable"]);
    sh("exec ip link set rail0r0 down");
    disabled.detach();
    assert!(is_up("rail0r0"));
    rig.assert_clean("after DEL");
}

#[test]
fn a_refused_setting_names_the_mode_and_the_representor() {
    let (rig, pod) = (card::prepared("switchdev"), Pod::create());
    card::bridge();
    for keys in [
        json!({"vlan": 240}),
        json!({"spoofchk": "on"}),
        json!({"trust": "on"}),
    ] {
        rig.call(&Vf::new(1, 2), &pod, &keys)
            .add()
            .refused(2, &["switchdev mode", "rail1r2"]);
    }
    card::doctor().only(&[]);
    rig.assert_clean("after the refusals");
}

#[test]
fn under_vf_lag_the_vfs_of_a_port_without_carrier_stay_healthy() {
    for (personality, has_vf_lag) in [("switchdev", true), ("mlx5", false)] {
        let rig = card::prepared(personality);
        card::bond();
        card::set("unplugged", "1");
        wait_until("the bond has the other port", || {
            sh("exec cat /sys/class/net/bond0/bonding/active_slave") == "rail1"
        });
        let (pod, keys) = (
            Pod::create(),
            json!({"link_state": "auto", "readyTimeoutMs": if has_vf_lag { 15000 } else { 1000 }}),
        );
        let call = rig.call(&Vf::new(0, 0), &pod, &keys);
        assert_eq!(
            [
                call.add().succeeded,
                call.run("STATUS").succeeded,
                card::problems().is_empty()
            ],
            [has_vf_lag; 3]
        );
        call.del().ok();
        card::doctor().has(
            if has_vf_lag {
                "warning rail0 carrier"
            } else {
                "fault rail0 carrier"
            },
            &[],
        );
        card::set("unplugged", "3");
        wait_until("no VF is healthy", || card::problems().len() == 2);
    }
}

/// Open vSwitch's daemons, for as long as this lives.
struct OpenVswitch;

impl OpenVswitch {
    fn start() -> Self {
        sh(
            "modprobe openvswitch; mkdir -p /run/openvswitch; cd /run/openvswitch
            ovsdb-tool create $PWD/conf.db /usr/share/openvswitch/vswitch.ovsschema
            ovsdb-server $PWD/conf.db --remote=punix:$PWD/db.sock --pidfile --detach >/dev/null 2>&1
            ovs-vsctl --no-wait init; ovs-vswitchd --pidfile --detach >/dev/null 2>&1",
        );
        Self
    }
}

impl Drop for OpenVswitch {
    fn drop(&mut self) {
        _ = try_sh("ovs-appctl -t ovs-vswitchd exit --cleanup; ovs-appctl -t ovsdb-server exit");
    }
}

#[test]
fn the_tor_is_found_by_the_address_of_the_pfs_open_vswitch_bridge() {
    card::prepared("switchdev");
    let _ovs = OpenVswitch::start();
    // A bridge takes a port's MAC only if that is a vendor's, as a real card's is.
    sh("for rail in 0 1; do ip link set rail${rail}r0 up; ip link set rail$rail address 00:00:5e:00:53:0$rail
        ovs-vsctl add-br ovs$rail -- add-port ovs$rail rail$rail -- add-port ovs$rail rail${rail}r0
        ip address add 192.168.$((8 + rail)).1/24 dev ovs$rail; ip link set ovs$rail up; done");
    let rig = Rig::start();
    let tors =
        json!([{"name": "a", "range": "192.168.8.0/24"}, {"name": "b", "range": "192.168.9.0/24"}]);
    let keys = json!({"ipam": rig.ipam(&json!({"range": null, "tors": tors}))});
    for rail in 0..2 {
        let pod = Pod::create();
        let call: Invocation = rig.call(&Vf::new(rail, 0), &pod, &keys);
        let subnet = format!("192.168.{}.", 8 + rail);
        assert!(support::rig::address_in(&call.add().ok()).starts_with(&subnet));
        pod.netns.sh(&format!("exec ping -c 1 -w 20 {subnet}1"));
        call.del().ok();
    }
}
