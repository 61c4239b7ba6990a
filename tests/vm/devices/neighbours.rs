//! What ADD waits for, tells its neighbours, and asks them.

use serde_json::{Value, json};
use support::host::Vf;
use support::rig::{Rig, host_link, link_in};
use support::{Invocation, Pod, sh, wait_until};

/// A call with upstream's `static` IPAM, for this host of 10.40.4.0/24 and fd40:4::/64.
fn at(rig: &Rig, vf: &Vf, pod: &Pod, (host, gateway): (u8, u8), probe: Value) -> Invocation {
    let addresses = [
        json!({"address": format!("10.40.4.{host}/24"), "gateway": format!("10.40.4.{gateway}")}),
        json!({"address": format!("fd40:4::{host}/64"), "gateway": format!("fd40:4::{gateway}")}),
    ];
    let ipam = json!({"type": "static", "addresses": addresses});
    rig.call(
        vf,
        pod,
        &json!({"cniVersion": "1.0.0", "ipam": ipam, "probe": probe}),
    )
}

#[test]
fn a_peer_learns_that_an_address_has_a_new_mac_without_asking() {
    let (rig, [peer, old, new]) = (Rig::start(), [(); 3].map(|()| Pod::create()));
    let peer_call = at(&rig, &Vf::new(1, 0), &peer, (60, 1), Value::Null);
    let old_call = at(&rig, &Vf::new(0, 0), &old, (50, 1), Value::Null);
    peer_call.add().ok();
    old_call.add().ok();
    // With these the peer would trust its cache for an hour.
    peer.netns.sh("for family in ipv4 ipv6; do echo 3600000 >/proc/sys/net/$family/neigh/net1/base_reachable_time_ms
                   echo 3600 >/proc/sys/net/$family/neigh/net1/delay_first_probe_time; done
                   ping -c 1 -w 20 10.40.4.50; ping -c 1 -w 20 fd40:4::50");
    old_call.del().ok();

    let new_call = at(&rig, &Vf::new(0, 1), &new, (50, 1), Value::Null);
    let mac = new_call.add().ok()["interfaces"][0]["mac"]
        .as_str()
        .unwrap()
        .to_owned();
    wait_until("the peer has the new MAC for both addresses", || {
        let cache = peer.netns.sh("ip neighbour show dev net1");
        ["10.40.4.50", "fd40:4::50"]
            .iter()
            .all(|address| cache.contains(&format!("{address} lladdr {mac}")))
    });
    peer.netns
        .sh("ping -c 1 -w 20 10.40.4.50; ping -c 1 -w 20 fd40:4::50");
    new_call.del().ok();
    peer_call.del().ok();
    rig.assert_clean("after DEL");
}

#[test]
fn the_probe_refuses_an_address_in_use_and_a_silent_gateway() {
    let (rig, vf, router, pod) = (Rig::start(), Vf::new(0, 0), Pod::create(), Pod::create());
    let router_call = at(&rig, &Vf::new(1, 0), &router, (1, 1), Value::Null);
    let mac = router_call.add().ok()["interfaces"][0]["mac"]
        .as_str()
        .unwrap()
        .to_owned();
    // A wait for an answer that comes ends with it, so it can be long.
    let with_long_timeout = |key: &str| json!({key: true, "timeoutMs": 9000});

    at(&rig, &vf, &pod, (1, 1), with_long_timeout("address"))
        .add()
        .refused(11, &["10.40.4.1", &mac, "exclude"]);
    at(&rig, &vf, &pod, (50, 9), json!({"gateway": true}))
        .add()
        .refused(11, &["gateway 10.40.4.9", "VLAN"]);
    assert!(host_link(&vf).is_some());
    for probe in [with_long_timeout("gateway"), json!({"address": true})] {
        let call = at(&rig, &vf, &pod, (50, 1), probe);
        call.add().ok();
        call.del().ok();
    }
    router_call.del().ok();
    rig.assert_clean("after DEL");
}

#[test]
fn without_carrier_add_gives_up_in_time_and_status_says_why() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(1, 3), Pod::create());
    let call = rig.call(&vf, &pod, &json!({"readyTimeoutMs": 200}));
    sh("ip link set rail1 down");
    let (added, status) = (call.add(), call.run("STATUS"));
    sh("ip link set rail1 up");
    wait_until("rail1 has carrier", || {
        sh("cat /sys/class/net/rail1/carrier") == "1"
    });
    added.refused(11, &["net1", "no carrier after 200 ms", "rail1"]);
    status.refused(51, &["rail1", "no carrier"]);
    rig.assert_clean("after the refusal");

    let call = rig.call(&vf, &pod, &json!({}));
    call.add().ok();
    assert!(link_in(&pod, "net1").unwrap().has_carrier);
    call.del().ok();
}

#[test]
fn an_address_that_gets_no_gid_fails_the_add() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 2), Pod::create());
    // The lab's table has 32 entries, and an address takes two.
    let addresses: Vec<Value> = (1..=17)
        .map(|host| json!({"address": format!("10.40.4.{host}/24")}))
        .collect();
    let keys = json!({"cniVersion": "1.0.0", "ipam": {"type": "static", "addresses": addresses}, "readyTimeoutMs": 3000});
    rig.call(&vf, &pod, &keys)
        .add()
        .refused(11, &["no RoCE v2 GID for 10.40.4.", "table is not full"]);
    rig.assert_clean("after the refusal");
}
