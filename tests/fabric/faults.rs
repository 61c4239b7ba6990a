//! The probes tell one fault from another, and withhold only the devices of a port that fails alone.

use support::fabric::Fabric;
use support::operator::Run;
use support::wait_until;

use crate::{events, messages};

fn wait_for_healthy(fabric: &Fabric, node: usize, pf: &str, count: usize) {
    wait_until(&format!("{pf} has {count} healthy devices"), || {
        fabric.nodes[node - 1].healthy(pf) == count
    });
}

#[test]
fn a_dead_port_and_a_small_mtu_are_withheld_until_they_heal_even_without_the_controller() {
    let mut fabric = Fabric::healthy();
    fabric.switches.leaves[1].drop_frames(&[3], "ether type != 0x88cc");
    fabric.switches.leaves[2]
        .netns
        .sh("ip link set swp6 mtu 1500");
    let faults = ["node-3 rail1 unreachable*", "node-6 rail0 small-mtu*"];
    let report = fabric.wait_for(&faults);
    let expected = [
        "node-3 rail1 (leaf-b port swp3) reaches none of its",
        "node-6 rail0 (leaf-c port swp6) passes small packets, but loses all of 9000 bytes",
    ];
    for (message, start) in messages(&report).into_iter().zip(expected) {
        assert!(
            message.starts_with(start) && message.ends_with("withheld from new pods"),
            "{message}"
        );
        wait_until("the event is there", || {
            events().contains(&format!("RailWithheld: {start}"))
        });
    }
    wait_for_healthy(&fabric, 3, "ens1", 0);
    wait_for_healthy(&fabric, 6, "ens0", 0);
    assert_eq!(
        (
            fabric.nodes[2].healthy("ens0"),
            fabric.nodes[3].healthy("ens1")
        ),
        (4, 4)
    );
    Run::from_command(&mut fabric.nodes[2].railyard("resources")).exits(3, &[expected[0]]);
    let series = r#"railyard_port_state{node="node-6",rail="rail0",switch="leaf-c",port="swp6",state="small-mtu",status="fault"}"#;
    assert_eq!(
        [series, "railyard_withheld_ports"].map(|series| fabric.controller.metric(series)),
        [Some(1.0), Some(2.0)]
    );
    let named = [
        "node-3 rail1 (leaf-b port swp3) cannot reach its 7 peers",
        "node-6 rail0 (leaf-c port swp6) gets only small packets through to its 7 peers",
        "84 of 112 pairs",
        "Faults: 3.",
    ];
    fabric.with_exec("fabric test").exits(3, &named);

    fabric.nodes[2].start_agent("");
    for _ in 0..12 {
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(
            fabric.nodes[2].healthy("ens1"),
            0,
            "a new agent has given the devices back"
        );
    }
    fabric.controller.signal(nix::sys::signal::Signal::SIGKILL);
    fabric.switches.leaves[1].pass_frames();
    fabric.switches.leaves[2]
        .netns
        .sh("ip link set swp6 mtu 9000");
    wait_for_healthy(&fabric, 3, "ens1", 4);
    wait_for_healthy(&fabric, 6, "ens0", 4);
    fabric.wait_for(&[]);
}

#[test]
fn a_dead_leaf_a_narrow_uplink_a_pfs_own_mtu_and_loss_are_each_named_and_withhold_nothing() {
    let fabric = Fabric::healthy();
    let [leaf_a, leaf_b, _, leaf_d] = &fabric.switches.leaves[..] else {
        unreachable!()
    };
    leaf_d.drop_frames(&[5, 6, 7, 8], "ether type != 0x88cc");
    fabric.nodes[0].netns.sh("ip link set ens0 mtu 4200");
    let mut expected = vec!["node-1 rail0 small-mtu".to_owned()];
    expected.extend((5..=8).map(|node| format!("node-{node} rail1 leaf-down")));
    let report = fabric.wait_for(&Vec::from_iter(expected.iter().map(String::as_str)));
    assert_eq!(
        messages(&report)[0],
        "node-1 rail0 (leaf-a port swp1) has MTU 4200, but 7 other ports of its rail have 9000"
    );
    fabric
        .with_exec("fabric test --node node-1")
        .exits(3, &["has MTU 4200", "cannot reach node-5 rail1"]);
    fabric.nodes[0].netns.sh("ip link set ens0 mtu 9000");
    leaf_d.pass_frames();
    fabric.wait_for(&[]);

    // With two leaves on a rail, nothing tells whose uplink it is.
    leaf_b.netns.sh("ip link set uplink mtu 1500");
    leaf_a.drop_frames(&[2], "udp dport 9479 numgen inc mod 7 0");
    let mut expected = Vec::from_iter((1..=8).map(|node| format!("node-{node} rail1 uplink")));
    expected.insert(1, "node-2 rail0 lossy".into());
    let report = fabric.wait_for(&Vec::from_iter(expected.iter().map(String::as_str)));
    assert!(
        messages(&report)[0]
            .ends_with("is on a leaf that gets only small packets through to the other leaves")
    );
    assert!(!events().contains("RailWithheld"), "{}", events());
}
