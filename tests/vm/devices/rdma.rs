//! Where the RDMA device goes, under each name and in each namespace mode.

use serde_json::json;
use support::host::{self, Vf};
use support::rig::{Rig, SharedRdma, address_in, bury};
use support::{Pod, sh};

/// Whether a pod's programs find a RoCE v2 GID for an IPv4 address, by what they would read themselves.
fn has_roce_v2_gid(pod: &Pod, device: &str, address: &str) -> bool {
    let [a, b, c, d] = address.parse::<std::net::Ipv4Addr>().unwrap().octets();
    let script = format!(
        "cd /sys/class/infiniband/{device}/ports/1/gids
         for slot in $(grep -l ffff:{a:02x}{b:02x}:{c:02x}{d:02x} *); do cat ../gid_attrs/types/$slot; done"
    );
    pod.netns.sh(&script).contains("RoCE v2")
}

#[test]
fn in_exclusive_mode_the_device_moves_unless_the_name_or_the_config_says_otherwise() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 0), Pod::create());
    let device = vf.rdma_device().unwrap();
    for (name, keys, moves) in [
        ("cni-sriov-rdma", json!({}), true),
        (
            "cni-sriov-rdma",
            json!({"rdma": {"isolation": "off"}}),
            false,
        ),
        ("sriov", json!({}), false),
        ("sriov", json!({"rdma": {"isolation": "required"}}), true),
        ("ib-sriov", json!({}), false),
        ("ib-sriov", json!({"rdmaIsolation": true}), true),
    ] {
        let call = rig.call_as(name, &vf, &pod, &keys);
        let result = call.add().ok();
        assert_eq!(
            pod.netns.enter(host::rdma_devices),
            Vec::from_iter(moves.then_some(&*device)),
            "{name} {keys}"
        );
        assert!(!moves || has_roce_v2_gid(&pod, &device, &address_in(&result)));
        assert_eq!(
            result["interfaces"][0].get("mac").is_none(),
            name == "ib-sriov"
        );
        call.del().ok();
    }
    rig.assert_clean("after DEL");
}

#[test]
fn in_shared_mode_the_device_stays_and_a_demand_for_isolation_is_refused() {
    let (_shared, rig, vf) = (SharedRdma::enter(), Rig::start(), Vf::new(0, 0));
    let (pod, device) = (Pod::create(), vf.rdma_device().unwrap());
    let call = rig.call(&vf, &pod, &json!({}));
    let reply = call.add();
    assert!(reply.log.contains("mode is shared"), "{}", reply.log);
    let result = reply.ok();
    assert!(vf.rdma_device().is_some() && has_roce_v2_gid(&pod, &device, &address_in(&result)));
    call.check(&result).ok();
    rig.call_as("rdma", &vf, &pod, &json!({"prevResult": result}))
        .add()
        .refused(7, &["netns_mode=0"]);
    call.del().ok();

    let demand = rig.call(&vf, &pod, &json!({"rdma": {"isolation": "required"}}));
    demand
        .add()
        .refused(7, &["rdma.isolation", "shared", "netns_mode=0"]);
    demand.run("STATUS").refused(50, &["netns_mode=0"]);
    assert!(sh("rdma system").contains("netns shared"));
    rig.assert_clean("after DEL");
}

#[test]
fn as_rdma_only_the_device_moves_and_it_comes_back_with_the_namespace_gone() {
    let (rig, vf) = (Rig::start(), Vf::new(1, 2));
    for (first, has_device_id, dies) in [
        ("sriov", true, false),
        ("sriov", false, true),
        ("cni-sriov-rdma", true, false),
    ] {
        let pod = Pod::create();
        let arguments =
            json!({"args": {"cni": {"rdmaDeviceName": "chosen"}}, "rdmaQoS": {"tc": 106}});
        let link = rig.call_as(first, &vf, &pod, &arguments);
        let result = link.add().ok();
        let rdma = rig
            .call_as("rdma", &vf, &pod, &arguments)
            .with("deviceID", json!(has_device_id.then_some(&vf.address)));
        rdma.add().refused(7, &["prevResult"]);

        assert_eq!(
            rdma.clone().with("prevResult", result.clone()).add().ok(),
            result
        );
        assert_eq!(pod.netns.enter(host::rdma_devices), ["chosen"]);
        assert!(has_roce_v2_gid(&pod, "chosen", &address_in(&result)));
        link.check(&result).ok();
        rdma.check(&result).ok();
        if dies {
            bury(&pod, &[&vf]);
        }
        rdma.del().ok();
        assert_eq!(
            (vf.rdma_device().is_some(), rig.leases().len()),
            (first == "sriov", 1)
        );
        link.del().ok();
        rig.assert_clean("after DEL");
    }
}

#[test]
fn a_vf_without_an_rdma_device_is_refused_unless_rdma_is_off() {
    let (rig, vf, pod, elsewhere) = (Rig::start(), Vf::new(0, 1), Pod::create(), Pod::create());
    let device = vf.rdma_device().unwrap();
    sh(&format!(
        "rdma dev set {device} netns {}",
        elsewhere.netns.name()
    ));
    rig.call(&vf, &pod, &json!({}))
        .add()
        .refused(7, &[&vf.address, "no RDMA device", "\"off\""]);
    for (name, keys) in [
        ("cni-sriov-rdma", json!({"rdma": {"isolation": "off"}})),
        ("sriov", json!({})),
    ] {
        let call = rig.call_as(name, &vf, &pod, &keys);
        call.add().ok();
        call.del().ok();
    }
    elsewhere.netns.destroy();
    support::wait_until("the device is back", || host::snapshot() == rig.before);
    rig.assert_clean("at the end");
}

#[test]
fn a_name_that_is_taken_or_is_a_path_is_refused() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 1), Pod::create());
    let taken = Vf::new(0, 2).rdma_device().unwrap();
    rig.call(&vf, &pod, &json!({"rdma": {"name": taken}}))
        .add()
        .refused(7, &[&taken, "{vf}"]);
    let path = json!({"args": {"cni": {"rdmaDeviceName": "../../x"}}});
    rig.call(&vf, &pod, &path)
        .add()
        .refused(7, &["args.cni.rdmaDeviceName", "../../x"]);
    rig.assert_clean("at the end");
}
