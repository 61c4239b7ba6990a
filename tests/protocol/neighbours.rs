//! Announcements and probes, answered by the kernel at the other end of a veth pair.

use std::net::IpAddr;
use std::time::Duration;

use netlink::{HardwareAddress, NeighbourSocket, Netlink};
use support::{Netns, wait_until};

const PEER_MAC: &str = "02:00:00:00:00:02";

fn pair() -> (Netns, Netns, NeighbourSocket) {
    let (near, far) = (Netns::new("near"), Netns::new("far"));
    near.sh(&format!(
        "ip link add net1 up address 02:00:00:00:00:01 type veth peer net1 netns {} address {PEER_MAC}",
        far.name()
    ));
    far.sh("ip link set net1 up; ip address add 10.1.0.2/24 dev net1; ip address add fd01::2/64 dev net1 nodad");
    wait_until("both ends are up", || {
        [&near, &far]
            .iter()
            .all(|end| end.sh("ip link show net1").contains("state UP"))
    });
    let wire = near.enter(|| {
        NeighbourSocket::open(
            &Netlink::open()
                .unwrap()
                .link_named("net1")
                .unwrap()
                .unwrap(),
        )
        .unwrap()
        .unwrap()
    });
    (near, far, wire)
}

fn addresses<const N: usize>(texts: [&str; N]) -> [IpAddr; N] {
    texts.map(|text| text.parse().unwrap())
}

#[test]
fn only_addresses_in_use_are_answered_for_with_a_source_or_without() {
    let (_near, _far, wire) = pair();
    let (used, free) = (
        addresses(["10.1.0.2", "fd01::2"]),
        addresses(["10.1.0.3", "fd01::3"]),
    );
    for sources in [&[][..], &addresses(["10.1.0.1", "fd01::1"])] {
        let answers = wire
            .ask(&[used, free].concat(), sources, Duration::from_millis(600))
            .unwrap();
        assert_eq!(
            answers,
            used.map(|address| (
                address,
                HardwareAddress::Ethernet(PEER_MAC.parse().unwrap())
            ))
            .into()
        );
    }
}

/// The lab's kernels activate the qdisc before they report carrier, so `blackhole` stands in for an inactive one.
#[test]
fn a_probe_leaves_before_the_qdisc_is_active_and_without_carrier_it_is_only_lost() {
    let ((near, far, wire), used) = (pair(), addresses(["10.1.0.2", "fd01::2"]));
    let answers = || wire.ask(&used, &[], Duration::from_millis(600)).unwrap();
    near.sh("tc qdisc add dev net1 root blackhole");
    assert_eq!(answers().len(), 2);
    far.sh("ip link set net1 down");
    assert_eq!(answers().len(), 0);
}

#[test]
fn an_announcement_replaces_the_mac_that_a_neighbour_knew() {
    let (_near, far, wire) = pair();
    for address in addresses(["10.1.0.1", "fd01::1"]) {
        far.sh(&format!(
            "ip neighbour add {address} dev net1 lladdr 02:00:00:00:00:99 nud reachable"
        ));
        wire.announce(address).unwrap();
        wait_until("the entry changes", || {
            far.sh(&format!("ip neighbour show {address}"))
                .contains("02:00:00:00:00:01")
        });
    }
}
