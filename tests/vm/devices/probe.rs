//! The probe that every ADD makes, among holders that the store has lost and devices that answer for others.

use std::collections::BTreeSet;

use kube::api::{DeleteParams, ListParams};
use serde_json::{Value, json};
use support::host::Vf;
use support::rig::{Rig, link_in, scale};
use support::{Cluster, Invocation, Pod, in_parallel, wait_until};

fn address_of(pod: &Pod) -> String {
    let (netlink, link) = (
        netlink::Netlink::open_in(&pod.netns.open()).unwrap(),
        link_in(pod, "net1").unwrap(),
    );
    let own = netlink
        .addresses_of(link.index)
        .unwrap()
        .into_iter()
        .filter(|own| own.is_global);
    own.map(|own| own.address.to_string()).collect()
}

#[test]
fn four_pods_lose_their_leases_and_four_of_another_node_start_at_once_and_no_address_is_in_use_twice()
 {
    let (rig, cluster) = (Rig::start(), Cluster::create());
    // Each rail is a node with records of its own, so that only the wire can tell.
    let call = |rail: usize, index: usize, pod: &Pod| {
        let ipam = json!({
            "type": "ipam-whereabouts-rs", "range": "10.40.4.0/28", "dataDir": rig.data_dir().join(rail.to_string()),
            "kubernetes": {"kubeconfig": cluster.kubeconfig(), "namespace": cluster.namespace},
        });
        rig.call(&Vf::new(rail, index), pod, &json!({"ipam": ipam}))
            .env("NODENAME", format!("node-{rail}"))
    };
    let (old, mut declined) = ([(); 4].map(|()| Pod::create()), 0);
    in_parallel(4, 0..4, |index| call(1, index, &old[index]).add().ok());
    for round in 0..scale("RAILYARD_ROUNDS", 20) {
        cluster
            .block_on(
                cluster
                    .lease_api()
                    .delete_collection(&DeleteParams::default(), &ListParams::default()),
            )
            .unwrap();
        let new = [(); 4].map(|()| Pod::create());
        let results = in_parallel(4, 0..4, |index| call(0, index, &new[index]).add().ok());
        let on_wire = BTreeSet::from_iter(old.iter().chain(&new).map(address_of));
        assert_eq!(on_wire.len(), 8, "round {round}: {on_wire:?}");
        assert!(
            results
                .iter()
                .zip(&new)
                .all(|(result, pod)| result["ips"][0]["address"] == address_of(pod))
        );
        in_parallel(4, 0..4, |index| call(0, index, &new[index]).del().ok());
        let left = cluster.holders();
        assert!(left.iter().all(|holder| holder == "excluded"), "{left:?}");
        declined += left.len();
    }
    assert!(declined > 0, "no new pod was offered an address in use");
    in_parallel(4, 0..4, |index| call(1, index, &old[index]).del().ok());
    rig.assert_clean("after DEL");
}

/// A call with upstream's `static` IPAM, which can give no other address.
fn at(rig: &Rig, vf: &Vf, pod: &Pod, address: &str, probe: Value) -> Invocation {
    let ipam = json!({"type": "static", "addresses": [{"address": address}]});
    rig.call(
        vf,
        pod,
        &json!({"cniVersion": "1.0.0", "ipam": ipam, "probe": probe}),
    )
}

#[test]
fn a_fixed_address_that_another_pod_has_is_refused_unless_the_probe_is_off_and_a_pods_own_is_not() {
    let (rig, holder, pod) = (Rig::start(), Pod::create(), Pod::create());
    for address in ["10.40.4.50/24", "fd40:4::50/64"] {
        let held = at(&rig, &Vf::new(1, 0), &holder, address, Value::Null);
        let mac = held.add().ok()["interfaces"][0]["mac"]
            .as_str()
            .unwrap()
            .to_owned();
        wait_until("the address is no longer tentative", || {
            holder.netns.sh("ip address show net1 tentative").is_empty()
        });
        at(&rig, &Vf::new(0, 0), &pod, address, Value::Null)
            .add()
            .refused(11, &[&mac, "probe.address"]);
        for (pod, probe) in [(&pod, json!({"address": false})), (&holder, Value::Null)] {
            let call = at(&rig, &Vf::new(0, 0), pod, address, probe).ifname("net2");
            call.add().ok();
            call.del().ok();
        }
        held.del().ok();
    }
    rig.assert_clean("after DEL");
}

#[test]
fn neither_a_router_that_answers_for_every_address_nor_a_switch_that_answers_for_the_last_holder_stops_a_pod()
 {
    let (rig, vf, [other, holder, pod]) =
        (Rig::start(), Vf::new(0, 0), [(); 3].map(|()| Pod::create()));
    let (peer, held) = (
        at(&rig, &Vf::new(1, 0), &other, "10.40.4.1/24", Value::Null),
        at(&rig, &Vf::new(1, 1), &holder, "10.40.4.60/24", Value::Null),
    );
    let mac = peer.add().ok()["interfaces"][0]["mac"]
        .as_str()
        .unwrap()
        .to_owned();
    let only_the_strict_probe_refuses = |address: &str| {
        at(
            &rig,
            &vf,
            &pod,
            address,
            json!({"address": true, "timeoutMs": 9000}),
        )
        .add()
        .refused(11, &[&mac]);
        let call = at(&rig, &vf, &pod, address, Value::Null);
        call.add().ok();
        call.del().ok();
    };
    other.netns.sh("ip route add local 10.40.4.0/24 dev lo");
    only_the_strict_probe_refuses("10.40.4.50/24");
    let holders_mac = held.add().ok()["interfaces"][0]["mac"]
        .as_str()
        .unwrap()
        .to_owned();
    at(&rig, &vf, &pod, "10.40.4.60/24", Value::Null)
        .add()
        .refused(11, &[&holders_mac]);

    // Such a switch answers a broadcast with the last holder's MAC, and nothing answers a frame to that MAC.
    other.netns.sh(&format!(
        "ip route del local 10.40.4.0/24 dev lo; tc qdisc add dev net1 ingress
         tc filter add dev net1 ingress flower dst_mac {mac} action drop"
    ));
    only_the_strict_probe_refuses("10.40.4.1/24");
    [peer, held].iter().for_each(|call| _ = call.del().ok());
    rig.assert_clean("after DEL");
}
