//! Faults that send a packet by the wrong link. A replaced pod's new MAC needs VFs, and is in the `vm` suite.

use serde_json::json;

use crate::fabric::{FAMILIES, Fabric, TOR_FIRST, pod_address};
use crate::probe::{Binding, End, between, exchange};

#[test]
fn an_unbound_socket_takes_the_rail_unless_told_otherwise_and_the_node_reaches_eth0() {
    for (keys, unbound) in [
        (json!({}), "net1/net1"),
        (json!({"unbound": "eth0"}), "eth0/eth0"),
    ] {
        let fabric = Fabric::build(TOR_FIRST);
        let (guest, peer) = (fabric.pod(0, 50), fabric.two_rail_pod(0, 60, &json!({})));
        guest.attach(&fabric.plug(&guest, "net1", (0, 0), 50, true), keys);
        for family in FAMILIES {
            let [node, own, to] = [2, 50, 60].map(|host| fabric.address(family, 0, 0, host));
            let links = |binding| {
                exchange(&guest.pod.netns, binding, &peer.pod.netns, to)
                    .client
                    .links()
            };
            assert_eq!(links(Binding::Address(own)), "net1/net1");
            assert_eq!(links(Binding::Nothing), unbound);
            let probe = exchange(
                fabric.node(0),
                Binding::Address(node),
                &guest.pod.netns,
                pod_address(family, 0, 50),
            );
            assert_eq!(probe.server.links(), "eth0/eth0");
        }
    }
}

#[test]
fn with_no_gateway_in_the_result_the_configs_is_used_and_nothing_leaves_by_eth0() {
    let fabric = Fabric::build(TOR_FIRST);
    let (guest, peer) = (fabric.pod(0, 50), fabric.two_rail_pod(0, 60, &json!({})));
    let port = fabric.plug(&guest, "net1", (0, 0), 50, false);
    let ends = FAMILIES.map(|family| {
        (
            fabric.address(family, 0, 0, 50),
            fabric.address(family, 0, 1, 60),
        )
    });
    assert_eq!(
        guest.way("10.40.5.60 from 10.40.4.50"),
        "eth0 via 169.254.1.1",
        "the fault"
    );

    guest.attach(&port, json!({}));
    for (own, to) in ends {
        assert!(
            End::open(&guest.pod.netns, Binding::Address(own), to).is_refused(to),
            "{to}"
        );
    }
    // Bound to the link, IPv4 asks for the peer on the rail itself.
    guest.assert_ways(&[
        ("10.40.5.60 oif net1", "net1"),
        ("fd40:5::60 oif net1", "unreachable"),
    ]);

    guest.attach(&port, json!({"gateways": ["10.40.4.1", "fd40:4::1"]}));
    for (own, to) in ends {
        for binding in [Binding::Address(own), Binding::Link("net1")] {
            assert_eq!(
                exchange(&guest.pod.netns, binding, &peer.pod.netns, to)
                    .client
                    .links(),
                "net1/net1"
            );
        }
    }
}

#[test]
fn a_rail_that_is_set_down_leaks_nothing_out_of_eth0() {
    let fabric = Fabric::build(TOR_FIRST);
    let guest = fabric.two_rail_pod(0, 50, &json!({}));
    guest.ip("link set net1 down");
    let (own, to) = ("10.40.4.50".parse().unwrap(), "10.40.6.60".parse().unwrap());
    assert!(End::open(&guest.pod.netns, Binding::Address(own), to).is_refused(to));
}

#[test]
fn one_rail_of_a_pod_reaches_another_in_frames_to_the_others_mac() {
    let fabric = Fabric::build(TOR_FIRST);
    let guest = fabric.pod(0, 50);
    for (name, rail, host) in [("net1", 0, 10), ("net2", 0, 11), ("net3", 1, 12)] {
        guest.attach(&fabric.plug(&guest, name, (0, rail), host, true), json!({}));
    }
    let netns = &guest.pod.netns;
    let mac = |link: &str| netns.sh(&format!("cat /sys/class/net/{link}/address"));
    for family in FAMILIES {
        let end = |name, rail, host| {
            let address = fabric.address(family, 0, rail, host);
            End::open(netns, Binding::Both(address, name), address)
        };
        let seen = between(&end("net1", 0, 10), &end("net2", 0, 11));
        assert_eq!(
            (seen.client.links(), seen.client.sent_to),
            ("net1/net1".into(), mac("net2"))
        );
        assert_eq!(
            (seen.server.links(), seen.server.sent_to),
            ("net2/net2".into(), mac("net1"))
        );

        let routed = between(&end("net1", 0, 10), &end("net3", 1, 12));
        assert_eq!(
            [routed.client.links(), routed.server.links()],
            ["net1/net1", "net3/net3"]
        );
    }
}
