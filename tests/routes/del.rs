//! DEL: what it removes, what it leaves, and how little it needs.

use std::fs::File;

use serde_json::{Value, json};
use support::lab;

use crate::guest::{Guest, set};
use crate::repeat::every_layout;

#[test]
fn del_leaves_the_pod_as_it_was_before_add() {
    for (name, keys) in every_layout() {
        let guest = Guest::new();
        let call = guest.call_of(lab::executable(name), &guest.routed_rail(), keys.clone());
        let before = guest.state();
        call.del().ok();
        call.add().ok();
        assert_ne!(guest.state(), before);
        for _ in 0..2 {
            call.del().ok();
            assert_eq!(guest.state(), before, "{name} {keys}");
        }
    }
}

#[test]
fn del_leaves_other_interfaces_alone_and_eth0s_table_until_the_last() {
    for (name, keys) in every_layout() {
        let guest = Guest::new();
        let net1 = guest.routed_rail();
        let net10 = guest.rail(
            "net10",
            &["10.40.4.51/24 via 10.40.4.1", "fd40:4::51/64 via fd40:4::1"],
        );
        let [net1, net10] =
            [net1, net10].map(|port| guest.call_of(lab::executable(name), &port, keys.clone()));
        net10.add().ok();
        let with_one = guest.state();
        net1.add().ok();
        net1.del().ok();
        assert_eq!(guest.state(), with_one, "{name} {keys}");
        net10.run("CHECK").ok();
        net10.del().ok();
        assert_eq!(guest.marked(), [""; 0]);
    }
}

#[test]
fn del_leaves_what_others_made_even_where_it_looks_like_ours() {
    let guest = Guest::new();
    let call = guest.attach(&guest.usual_rail(), json!({}));
    guest.ip("rule add priority 32760 from 10.40.4.50 lookup 100 protocol static\nrule add oif net1 lookup 100
         route add 10.61.0.0/16 dev net1 table 100\nroute add blackhole 10.62.0.0/16 table 32765");
    set(&guest.pod.netns, &[("ipv4/conf/net1/arp_ignore", 2)]);
    let (ours, mut others) = (guest.marked(), guest.state());
    others.retain(|line| !ours.contains(line));
    others
        .iter_mut()
        .for_each(|line| *line = line.replace("net1: [2, 2, 2, 1]", "net1: [2, 0, 1, 0]"));
    call.del().ok();
    assert_eq!(guest.state(), others);
}

#[test]
fn del_needs_neither_the_link_nor_its_addresses_nor_a_result_nor_a_valid_config() {
    let losses = [
        "link del net1",
        "address flush dev net1",
        "link set net1 down\nlink set net1 name gone",
        "link show",
    ];
    for (loss, name) in losses
        .into_iter()
        .flat_map(|loss| [(loss, "cni-sbr"), (loss, "sbr")])
    {
        for result in [Value::Null, json!({"ips": "none"})] {
            let guest = Guest::new();
            let call = guest.call_of(lab::executable(name), &guest.routed_rail(), json!({}));
            call.add().ok();
            guest.ip(loss);
            call.with("prevResult", result)
                .with("table", json!("edited"))
                .del()
                .ok();
            assert_eq!(guest.marked(), [""; 0], "{name} after {loss}");
        }
    }
}

#[test]
fn del_finds_the_rest_by_address_when_the_oif_rule_and_the_link_are_gone() {
    let guest = Guest::new();
    let call = guest.attach(&guest.rail("net1", &["10.40.4.50/24"]), json!({}));
    guest.ip("rule del oif net1\nlink del net1");
    call.del().ok();
    assert_eq!(guest.marked(), [""; 0]);
}

#[test]
fn del_succeeds_when_the_namespace_is_unnamed_a_plain_file_or_gone() {
    for name in ["cni-sbr", "sbr"] {
        let guest = Guest::new();
        let call = guest.call_of(lab::executable(name), &guest.usual_rail(), json!({}));
        call.add().ok();
        call.clone().env("CNI_NETNS", "").del().ok();
        guest.pod.netns.unmount();
        call.del().ok();
        guest.pod.netns.destroy();
        call.del().ok();
        assert!(!guest.pod.netns.path().exists());
    }
}

#[test]
fn a_late_del_leaves_the_next_pod_at_that_path_alone() {
    let guest = Guest::new();
    let call = guest.attach(&guest.usual_rail(), json!({}));
    let state = guest.state();
    call.with("prevResult", json!({"ips": [{"address": "10.40.4.49/24"}]}))
        .del()
        .ok();
    assert_eq!(guest.state(), state);
}

#[test]
fn a_held_lock_makes_add_say_try_later_but_does_not_stop_del() {
    let guest = Guest::new();
    let call = guest.attach(&guest.usual_rail(), json!({}));
    let holder = File::open(guest.pod.netns.path()).unwrap();
    holder.lock().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| call.add().refused(11, &["try again"]));
        call.del().ok();
    });
    assert_eq!(guest.marked(), [""; 0]);
}
