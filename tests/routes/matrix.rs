//! Every way of sending, to every kind of destination, with packets.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};
use support::Netns;

use crate::fabric::{FAMILIES, Fabric, Family, NODE_FIRST, pod_address};
use crate::guest::{Guest, ip, set};
use crate::probe::{Binding, exchange};

/// Connects as the kubelet's probe does, and returns the source address that the node chose.
fn kubelet_probe(node: &Netns, guest: &Guest, to: IpAddr) -> Result<String, ErrorKind> {
    let listener = guest
        .pod
        .netns
        .enter(|| TcpListener::bind((to, 0)))
        .unwrap();
    let address = listener.local_addr().unwrap();
    let stream = node.enter(|| TcpStream::connect_timeout(&address, Duration::from_secs(20)));
    stream
        .map(|stream| stream.local_addr().unwrap().ip().to_string())
        .map_err(|error| error.kind())
}

#[test]
fn a_rail_in_the_nodes_subnet_cuts_the_pod_off_until_the_plugin_runs() {
    for keys in [json!({}), json!({"unbound": "eth0"})] {
        let fabric = Fabric::build(NODE_FIRST);
        let (node, guest) = (fabric.node(0), fabric.pod(0, 33));
        let [ipv4, ipv6] = FAMILIES.map(|family| pod_address(family, 0, 33));
        let from_node = |family, to| {
            let source = Binding::Address(fabric.address(family, 0, 0, NODE_FIRST.node));
            exchange(node, source, &guest.pod.netns, to).server.links()
        };
        assert_eq!(
            from_node(Family::Ipv4, ipv4),
            "eth0/eth0",
            "before there is a rail"
        );

        let port = fabric.plug(&guest, "net1", (0, 0), 33, true);
        ip(node, "neighbour flush nud all to 10.244.0.0/16");
        // The pod ignores the node's ARP request, because its way back to 192.168.8.1 is another link.
        assert_eq!(guest.way("192.168.8.1 from 10.244.0.33"), "net1");
        assert_eq!(
            kubelet_probe(node, &guest, ipv4),
            Err(ErrorKind::HostUnreachable)
        );
        assert!(ip(node, "neighbour show 10.244.0.33").contains("FAILED"));
        // IPv6 has no reverse-path filter: there the answer takes the rail, past the node's policy for the pod.
        assert_eq!(from_node(Family::Ipv6, ipv6), "net1/eth0");

        guest.attach(&port, keys);
        assert_eq!(kubelet_probe(node, &guest, ipv4), Ok("192.168.8.1".into()));
        assert_eq!(
            [from_node(Family::Ipv4, ipv4), from_node(Family::Ipv6, ipv6)],
            ["eth0/eth0"; 2]
        );
    }
}

/// `unbound` has the link for each destination, as seen from rail 0 and from rail 1.
fn assert_matrix(keys: &Value, unbound: [[&str; 4]; 2]) {
    let fabric = Fabric::build(NODE_FIRST);
    let [guest, near, far] =
        [(0, 33), (0, 34), (1, 35)].map(|(rack, host)| fabric.two_rail_pod(rack, host, keys));
    for (family, rail) in FAMILIES
        .into_iter()
        .flat_map(|family| [(family, 0), (family, 1)])
    {
        let (own, other) = (format!("net{}", rail + 1), format!("net{}", 2 - rail));
        let destinations = [
            (
                "same subnet",
                &near,
                fabric.address(family, 0, rail, 34),
                own.as_str(),
            ),
            (
                "same rail in the other rack",
                &far,
                fabric.address(family, 1, rail, 35),
                &own,
            ),
            (
                "other rail",
                &near,
                fabric.address(family, 0, 1 - rail, 34),
                &other,
            ),
            ("pod network", &far, pod_address(family, 1, 35), "eth0"),
        ];
        let address_of = |link: &str| match link {
            "eth0" => pod_address(family, 0, 33),
            _ => fabric.address(family, 0, u8::from(link == "net2"), 33),
        };
        for ((kind, peer, to, peers_link), unbound) in
            destinations.into_iter().zip(unbound[usize::from(rail)])
        {
            let senders = [
                (Binding::Address(address_of(&own)), own.as_str()),
                (Binding::Link(&own), &own),
                (Binding::Both(address_of(&own), &own), &own),
                (Binding::Address(address_of("eth0")), "eth0"),
                (Binding::Nothing, unbound),
            ];
            for (binding, link) in senders {
                let seen = exchange(&guest.pod.netns, binding, &peer.pod.netns, to);
                let expected = (
                    format!("{link}/{link}"),
                    format!("{peers_link}/{peers_link}"),
                    address_of(link),
                );
                let cell = format!("bound to {binding:?}, to {to} ({kind})");
                assert_eq!(
                    (seen.client.links(), seen.server.links(), seen.source),
                    expected,
                    "{cell}"
                );
            }
        }
    }
}

#[test]
fn every_sender_and_its_reply_take_the_right_link() {
    assert_matrix(
        &json!({}),
        [
            ["net1", "net1", "net2", "eth0"],
            ["net2", "net2", "net1", "eth0"],
        ],
    );
}

#[test]
fn the_eth0_setting_moves_unbound_traffic_and_nothing_else() {
    assert_matrix(&json!({"unbound": "eth0"}), [["eth0"; 4]; 2]);
}

/// Has a peer ask for each of eight rails in one subnet, and returns the links on which its questions came.
fn arrivals_on_eight_rails(host_defaults: &[(&str, i32)], keys: &Value) -> Vec<String> {
    let fabric = Fabric::build(NODE_FIRST);
    let (guest, peer) = (fabric.pod(0, 33), fabric.two_rail_pod(0, 34, &json!({})));
    for (name, value) in host_defaults {
        let paths = ["all", "default"].map(|scope| format!("ipv4/conf/{scope}/{name}"));
        set(
            &guest.pod.netns,
            &[(&paths[0], *value), (&paths[1], *value)],
        );
    }
    for number in 1..=8 {
        guest.attach(
            &fabric.plug(&guest, &format!("net{number}"), (0, 0), 40 + number, true),
            keys.clone(),
        );
    }
    let mut arrivals = Vec::new();
    for (family, number) in FAMILIES
        .into_iter()
        .flat_map(|family| (1..=8).map(move |number| (family, number)))
    {
        let to = fabric.address(family, 0, 0, 40 + number);
        let seen = exchange(&peer.pod.netns, Binding::Nothing, &guest.pod.netns, to).server;
        assert_eq!(
            seen.sent_by,
            [format!("net{number}")],
            "the answer from {to} with {host_defaults:?}"
        );
        arrivals.push(seen.received_by.join("+"));
    }
    arrivals
}

fn each_on_its_own_link() -> Vec<String> {
    (0..16)
        .map(|position| format!("net{}", position % 8 + 1))
        .collect()
}

#[test]
fn eight_rails_in_one_subnet_work_whatever_the_hosts_defaults_are() {
    let hosts: [&[(&str, i32)]; 4] = [
        &[("rp_filter", 0)],
        &[
            ("rp_filter", 1),
            ("arp_filter", 1),
            ("arp_ignore", 2),
            ("arp_announce", 1),
        ],
        &[("rp_filter", 2), ("arp_ignore", 3)],
        &[("arp_ignore", 8)],
    ];
    for defaults in hosts {
        assert_eq!(
            arrivals_on_eight_rails(defaults, &json!({})),
            each_on_its_own_link(),
            "{defaults:?}"
        );
    }
}

#[test]
fn without_the_sysctls_a_rail_answers_arp_for_its_siblings() {
    assert_ne!(
        arrivals_on_eight_rails(&[("rp_filter", 0)], &json!({"sysctls": false})),
        each_on_its_own_link()
    );
}
