//! Which addresses a range has.

use std::net::IpAddr;

use serde_json::{Value, json};
use support::{Netns, Pod, in_parallel};

use crate::rig::{EXHAUSTED, Rig, as_pod, given, ip, sorted};

/// On each store: exactly these addresses are given, then none, and the DELs free them all.
#[track_caller]
fn assert_gives(keys: &Value, expected: &[impl AsRef<str>]) {
    let expected: Vec<IpAddr> = expected
        .iter()
        .map(|address| ip(address.as_ref()))
        .collect();
    for rig in Rig::both() {
        let pod = Pod::create();
        let call = |number: usize| as_pod(&rig.call(keys, &pod), &format!("pod-{number}"));
        let all = in_parallel(32, 0..expected.len(), |number| given(call(number).add())[0]);
        assert_eq!(
            (sorted(all), rig.held()),
            (expected.clone(), expected.clone())
        );
        call(expected.len()).add().refused(
            EXHAUSTED,
            &["exhausted", &format!(" {} addresses", expected.len())],
        );
        in_parallel(32, 0..=expected.len(), |number| call(number).del().ok());
        rig.assert_empty();
    }
}

#[test]
fn a_rail_gives_exactly_its_222_addresses() {
    let keys = json!({"range": "192.168.8.0/24", "exclude": ["192.168.8.0/27", "192.168.8.32/32"]});
    assert_gives(
        &keys,
        &Vec::from_iter((33..=254).map(|last| format!("192.168.8.{last}"))),
    );
}

#[test]
fn the_upper_half_of_a_64_is_usable() {
    let keys = json!({"range": "fd40:1::/64", "range_start": "fd40:1::f000:0:0:0", "range_end": "fd40:1::f000:0:0:7"});
    assert_gives(
        &keys,
        &Vec::from_iter((0..8).map(|last| format!("fd40:1::f000:0:0:{last}"))),
    );
}

#[test]
fn the_end_counts() {
    let expected = ["10.40.2.70", "10.40.2.71", "10.40.2.72", "10.40.2.73"];
    assert_gives(
        &json!({"range": "10.40.2.0/24", "range_start": "10.40.2.70", "range_end": "10.40.2.73"}),
        &expected,
    );
    assert_gives(&json!({"range": "10.40.2.70-10.40.2.73/24"}), &expected);
}

#[test]
fn huge_exclusions_leave_three_addresses_and_then_none() {
    let exclude = [
        "fd40:2::2-fd40:2::7fff:ffff:ffff:ffff",
        "fd40:2::8000:0:0:1-fd40:2::bfff:ffff:ffff:fffe",
        "fd40:2::c000:0:0:0/66",
    ];
    let left = [
        "fd40:2::1",
        "fd40:2::8000:0:0:0",
        "fd40:2::bfff:ffff:ffff:ffff",
    ];
    assert_gives(&json!({"range": "fd40:2::/64", "exclude": exclude}), &left);
    assert_gives(
        &json!({"range": "fd40:2::/64", "exclude": ["fd40:2::/65", "fd40:2::8000:0:0:0/65"]}),
        &[""; 0],
    );
}

#[test]
fn both_ends_of_a_point_to_point_link_are_usable_unless_the_gateway_has_one() {
    assert_gives(
        &json!({"range": "10.40.3.6/31"}),
        &["10.40.3.6", "10.40.3.7"],
    );
    assert_gives(
        &json!({"range": "fd40:3::6/127"}),
        &["fd40:3::6", "fd40:3::7"],
    );
    assert_gives(
        &json!({"range": "10.40.3.6/31", "gateway": "10.40.3.7"}),
        &["10.40.3.6"],
    );
    assert_gives(
        &json!({"range": "fd40:3::6/127", "gateway": "fd40:3::6"}),
        &["fd40:3::7"],
    );
}

#[test]
fn no_pod_gets_an_address_of_the_host() {
    let (rig, host, [first, second]) = (
        Rig::on_files(),
        Netns::new("host"),
        [(); 2].map(|()| Pod::create()),
    );
    host.sh("ip link add pf type veth peer name tor; ip address add 10.40.3.6/31 dev pf; ip address add fd40:3::7/127 dev pf");
    let keys = json!({"ipRanges": [{"range": "10.40.3.6/31"}, {"range": "fd40:3::6/127"}]});
    assert_eq!(
        given(host.enter(|| rig.call(&keys, &first).add())),
        [ip("10.40.3.7"), ip("fd40:3::6")]
    );
    host.enter(|| rig.call(&keys, &second).add())
        .refused(EXHAUSTED, &["10.40.3.6/31"]);
}

#[test]
fn no_pod_gets_a_routers_or_a_static_address() {
    let keys = json!({
        "range": "10.40.0.1-10.40.0.4/24", "gateway": "10.40.0.1",
        "routes": [{"dst": "10.0.0.0/8", "gw": "10.40.0.2"}], "exclude": ["10.40.0.3"],
    });
    assert_gives(&keys, &["10.40.0.4"]);
    let keys = json!({"range": "10.40.0.0/31", "addresses": [{"address": "10.40.0.0/31"}]});
    assert_gives(&keys, &["10.40.0.1"]);
}

#[test]
fn a_range_wider_than_a_64_is_drawn_from_over_its_whole_width() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let call = rig.call(&json!({"range": "fd40::/16"}), &pod);
    let all = sorted((0..16).map(|number| given(as_pod(&call, &format!("pod-{number}")).add())[0]));
    assert!(
        all[0] < ip("fd40:4000::") && all[15] > ip("fd40:c000::"),
        "{all:?}"
    );
}

#[test]
fn ranges_that_overlap_share_their_addresses_and_address_spaces_do_not() {
    for rig in Rig::both() {
        let pod = Pod::create();
        let add = |name, range, space| {
            as_pod(
                &rig.call(&json!({"range": range, "network_name": space}), &pod),
                name,
            )
            .add()
        };
        add("a", "10.40.0.5-10.40.0.5/24", "").ok();
        add("b", "10.40.0.5-10.40.0.5/16", "").refused(
            EXHAUSTED,
            &["10.40.0.0/16", "1 by pods of namespace default"],
        );
        for (name, space) in [
            ("c", "blue"),
            ("d", "Blue"),
            ("e", "../ü, a=b"),
            ("f", &"long".repeat(100)),
        ] {
            assert_eq!(given(add(name, "10.40.0.5/32", space)), [ip("10.40.0.5")]);
            add("g", "10.40.0.5/32", space).refused(EXHAUSTED, &[]);
        }
        assert_eq!(rig.leases().len(), 5);
    }
}
