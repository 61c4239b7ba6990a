//! Each key, on a real VF.

use std::fs;

use serde_json::{Value, json};
use support::host::{self, Vf};
use support::rig::{Rig, address_in, files_under, link_in, merged};
use support::{Pod, sh};

use super::hardware::OnUio;
use super::{MAC, every_setting};

#[test]
fn every_setting_is_applied_carries_traffic_and_is_taken_back() {
    let (rig, vf, pod, peer) = (Rig::start(), Vf::new(0, 0), Pod::create(), Pod::create());
    let (call, peer_call) = (
        rig.call(&vf, &pod, &every_setting()),
        rig.call(&Vf::new(1, 0), &peer, &json!({"vlan": 240})),
    );
    let result = call.add().ok();

    let interface = json!({"name": "net1", "mac": MAC, "mtu": 1400, "sandbox": pod.netns.path(), "pciID": vf.address});
    assert_eq!(
        (&result["interfaces"], &result["ips"][0]["interface"]),
        (&json!([interface]), &json!(0))
    );
    let on_pf = vf.settings();
    let seen = [
        &on_pf["address"],
        &on_pf["vlan_list"],
        &on_pf["rate"]["max_tx"],
        &on_pf["spoofchk"],
        &on_pf["trust"],
    ];
    assert_eq!(
        json!(seen),
        json!([MAC, [{"vlan": 240, "qos": 3}], 100, false, true])
    );
    let link = link_in(&pod, "net1").unwrap();
    assert_eq!(
        (
            link.mac().unwrap().to_string().as_str(),
            link.mtu,
            link.has_carrier
        ),
        (MAC, 1400, true)
    );
    assert_eq!(pod.netns.enter(host::rdma_devices), ["rail_0"]);
    pod.netns.sh(&format!(
        "ping -c 1 -w 20 {}",
        address_in(&peer_call.add().ok())
    ));
    call.check(&result).ok();

    call.del().ok();
    peer_call.del().ok();
    rig.assert_clean("after DEL");
}

#[test]
fn what_the_operator_had_set_comes_back_even_if_the_pod_changed_more() {
    let (pristine, vf, pod) = (Rig::start(), Vf::new(0, 1), Pod::create());
    sh("ip -batch - <<END
        link set rail0 vf 1 vlan 7 qos 1 max_tx_rate 50 trust on
        link set rail0v1 mtu 1300 up
        link property add dev rail0v1 altname net1 altname lo0 altname a-name-of-more-than-fifteen-bytes\nEND");
    let rig = Rig::start();
    pod.netns.sh("ip link add rail0v1 type veth peer name lo0");
    let call = rig.call(
        &vf,
        &pod,
        &json!({"vlan": 0, "trust": "off", "max_tx_rate": 0}),
    );
    call.add().ok();
    assert_eq!(vf.settings()["vlan_list"], json!([{}]));
    pod.netns.sh(
        "ip link set net1 down mtu 1280 name other; ip link property add dev other altname extra",
    );
    pod.netns.sh(&format!(
        "rdma dev set {} name renamed",
        pod.netns.enter(host::rdma_devices)[0]
    ));
    call.del().ok();
    rig.assert_clean("after DEL");

    sh("ip -batch - <<END
        link set rail0 vf 1 vlan 0 max_tx_rate 0 trust off
        link set rail0v1 mtu 1500 down
        link property del dev rail0v1 altname net1 altname lo0 altname a-name-of-more-than-fifteen-bytes\nEND");
    pristine.assert_clean("at the end");
}

#[test]
fn a_setting_that_cannot_be_had_is_named_and_those_before_it_are_undone() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 0), Pod::create());
    let cases: [(Value, u32, &[&str]); 7] = [
        (
            json!({"min_tx_rate": 10}),
            2,
            &["min_tx_rate 10", "does not support"],
        ),
        (
            json!({"link_state": "enable"}),
            2,
            &["link_state enable", "remove the key"],
        ),
        (json!({"vlanProto": "802.1AD"}), 2, &["vlanProto 802.1ad"]),
        (json!({"mtu": 9000}), 7, &["mtu is 9000", "1500", "rail0"]),
        (json!({"mtu": 10}), 2, &["mtu 10"]),
        (
            json!({"guid": "02:40:00:ff:fe:00:00:01"}),
            2,
            &["02:40:00:ff:fe:00:00:01", "Ethernet"],
        ),
        (
            json!({"rdma": {"trafficClass": 106}}),
            2,
            &["rdma.trafficClass 106", "rdma.tos"],
        ),
    ];
    for (keys, code, parts) in cases {
        rig.call(&vf, &pod, &merged(every_setting(), &keys))
            .add()
            .refused(code, parts);
        rig.assert_clean(&format!("after {keys}"));
    }
}

#[test]
fn a_link_may_have_no_address_and_a_pod_chooses_its_mac_but_not_its_vf() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(1, 1), Pod::create());
    let other = Vf::new(0, 1).address;
    let keys = json!({
        "ipam": {}, "mac": "02:40:00:00:00:09", "runtimeConfig": {"mac": MAC, "deviceID": other},
        "args": {"cni": {"deviceID": other, "dataDir": "/run/elsewhere"}},
    });
    let call = rig.call(&vf, &pod, &keys);
    assert_eq!(call.add().ok().get("ips").unwrap_or(&json!([])), &json!([]));
    let link = link_in(&pod, "net1").unwrap();
    assert_eq!(
        (link.mac().unwrap().to_string(), link.device, link.is_up),
        (MAC.into(), Some(vf.address.clone()), true)
    );
    assert_eq!(rig.files(), [rig.journal(&vf)]);
    pod.netns
        .try_sh("ip link set net1 address 02:40:00:00:00:08")
        .expect_err("the admin MAC binds the pod");
    call.del().ok();
    rig.assert_clean("after DEL");
}

#[test]
fn another_ipams_addresses_and_routes_are_applied_and_follow_an_earlier_result() {
    let (rig, vf, pod, store) = (
        Rig::start(),
        Vf::new(0, 2),
        Pod::create(),
        tempfile::tempdir().unwrap(),
    );
    pod.netns
        .sh("echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6");
    let ipam = json!({
        "type": "host-local", "dataDir": store.path(),
        "ranges": [[{"subnet": "10.40.4.0/24"}], [{"subnet": "fd40:4::/64"}]],
        "routes": [{"dst": "10.40.5.0/24"}, {"dst": "10.40.6.0/24", "gw": "10.40.4.9"}, {"dst": "fd40:5::/64"}],
    });
    let earlier = json!({"interfaces": [{"name": "lo", "sandbox": pod.netns.path()}]});
    let call = rig.call(
        &vf,
        &pod,
        &json!({"cniVersion": "1.0.0", "ipam": ipam, "prevResult": earlier}),
    );
    let result = call.add().ok();

    assert_eq!(
        (
            &result["interfaces"][0]["name"],
            &result["ips"][1]["interface"]
        ),
        (&json!("lo"), &json!(1))
    );
    let seen = pod.netns.sh("ip -br address; ip route; ip -6 route; grep -r . /proc/sys/net/ipv?/conf/net1/*_notify /proc/sys/net/ipv6/conf/net1/accept_ra");
    for part in [
        "10.40.4.2/24 fd40:4::2/64",
        "10.40.5.0/24 via 10.40.4.1",
        "10.40.6.0/24 via 10.40.4.9",
        "fd40:5::/64 via fd40:4::1",
        "accept_ra:0",
        "arp_notify:1",
        "ndisc_notify:1",
    ] {
        assert!(seen.contains(part), "{part} is not in {seen}");
    }
    call.check(&result).ok();
    call.del().ok();
    rig.assert_clean("after DEL");
    assert!(
        !files_under(store.path())
            .iter()
            .any(|file| file.ends_with("10.40.4.2"))
    );
}

#[test]
fn a_vf_that_a_program_drives_gets_its_settings_and_a_reported_address() {
    let (pristine, vf, pod) = (Rig::start(), Vf::new(1, 3), Pod::create());
    let on_uio = OnUio::bind(&vf);
    let rig = Rig::start();
    for name in ["cni-sriov-rdma", "sriov"] {
        let call = rig.call_as(name, &vf, &pod, &json!({"vlan": 240, "mac": MAC}));
        let result = call.add().ok();
        assert_eq!(
            (&result["interfaces"][0]["mac"], &vf.settings()["address"]),
            (&json!(MAC), &json!(MAC))
        );
        assert_eq!(
            (
                vf.settings()["vlan_list"][0]["vlan"].as_u64(),
                rig.leases().len()
            ),
            (Some(240), 1)
        );
        assert!(address_in(&result).starts_with("10.40.4.") && link_in(&pod, "net1").is_none());
        call.check(&result).ok();
        call.del().ok();
        rig.assert_clean("after DEL");
    }
    rig.call(&vf, &pod, &json!({"rdma": {"isolation": "required"}}))
        .add()
        .refused(7, &["no RDMA device", "uio_pci_generic"]);

    let passed_through = rig.call_as("ib-sriov", &vf, &pod, &json!({}));
    passed_through.add().ok();
    assert_eq!(
        rig.files(),
        [rig.journal(&vf)],
        "as ib-sriov, a device without a link gets no address"
    );
    passed_through.del().ok();
    passed_through
        .with("vfioPciMode", json!(true))
        .add()
        .refused(7, &["vfioPciMode", "uio_pci_generic"]);
    drop(on_uio);
    pristine.assert_clean("at the end");
}

#[test]
fn multus_is_told_of_the_device_and_the_log_goes_where_the_config_says() {
    let (rig, vf, pod, directory) = (
        Rig::start(),
        Vf::new(0, 3),
        Pod::create(),
        tempfile::tempdir().unwrap(),
    );
    let (info, log) = (
        directory.path().join("devinfo/cni/default-rail_net1"),
        directory.path().join("vf.log"),
    );
    let keys =
        json!({"runtimeConfig": {"CNIDeviceInfoFile": info}, "logLevel": "debug", "logFile": log});
    let (call, rdma_device) = (rig.call(&vf, &pod, &keys), vf.rdma_device());
    let pf = sh("basename $(readlink /sys/class/net/rail0/device)");
    let pci = json!({"pci-address": vf.address, "pf-pci-address": pf, "rdma-device": rdma_device});

    for from_device_plugin in [json!({}), json!({"vhost-net": "/dev/vhost-net"})] {
        if from_device_plugin != json!({}) {
            fs::write(
                &info,
                json!({"type": "pci", "version": "1.1.0", "pci": from_device_plugin}).to_string(),
            )
            .unwrap();
        }
        call.add().ok();
        let written: Value = serde_json::from_slice(&fs::read(&info).unwrap()).unwrap();
        assert_eq!(
            written,
            json!({"type": "pci", "version": "1.1.0", "pci": merged(from_device_plugin, &pci)})
        );
        call.del().ok();
        assert!(!info.exists());
    }
    assert!(
        fs::read_to_string(&log)
            .unwrap()
            .contains("move the link into the pod as net1")
    );
    rig.assert_clean("after DEL");
}
