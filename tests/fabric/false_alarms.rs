//! Neither a firewall, nor dead peers, nor a fault of the probe takes devices from a cluster.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::fabric::{Fabric, troubles};
use support::sh;

use crate::events;

/// Longer than a fault takes to have devices withheld.
const WATCHED_SECONDS: u32 = 18;

#[track_caller]
fn assert_nothing_is_withheld(fabric: &Fabric, seconds: u32) {
    for _ in 0..seconds / 2 {
        sleep(Duration::from_secs(2));
        for node in fabric.nodes.iter().filter(|node| node.agent.is_some()) {
            assert_eq!(
                [node.healthy("ens0"), node.healthy("ens1")],
                [4, 4],
                "{}",
                node.name
            );
        }
    }
}

fn ports_of(nodes: std::ops::RangeInclusive<u8>, state: &str) -> Vec<String> {
    nodes
        .flat_map(|node| [0, 1].map(|rail| format!("node-{node} rail{rail} {state}")))
        .collect()
}

#[track_caller]
fn wait_for(fabric: &Fabric, ports: &[String]) {
    fabric.wait_for(&Vec::from_iter(ports.iter().map(String::as_str)));
}

#[test]
fn a_hosts_firewall_and_restarts_change_nothing_and_only_peers_are_probed() {
    let mut fabric = Fabric::healthy();
    let kernel_has = |counter: &str| {
        fabric.nodes[4]
            .netns
            .sh(&format!("nstat -asz {counter} | awk 'END {{print $2}}'"))
    };
    assert_eq!(
        ["UdpInCsumErrors", "IpInHdrErrors", "UdpRcvbufErrors"].map(kernel_has),
        ["0"; 3]
    );
    assert_ne!(
        kernel_has("UdpInDatagrams"),
        "0",
        "the kernel takes no probe for sound UDP"
    );
    let chain = |hook| {
        format!(
            "chain {hook} {{ type filter hook {hook} priority 0; meta l4proto {{ udp, icmp }} drop; }}"
        )
    };
    fabric.nodes[0].netns.sh(&format!(
        "nft 'table inet firewall {{ {}; {}; }}'",
        chain("input"),
        chain("output")
    ));
    fabric.nodes[1]
        .netns
        .sh("sysctl -q net.ipv4.conf.all.rp_filter=1");
    let strays =
        "udp dport 9479 ip daddr != { 192.168.8.1-192.168.8.4, 192.168.10.5-192.168.10.8 } counter";
    fabric.switches.leaves[0].drop_frames(&[1, 2, 3, 4], strays);
    // The labels and reports of the start have been written by now.
    assert_nothing_is_withheld(&fabric, 6);

    let writes = Fabric::writes();
    fabric.nodes[2].start_agent("");
    fabric.nodes[6].start_agent("");
    fabric.controller = support::Daemon::start(fabric.deployment.controller_command(""));
    assert_nothing_is_withheld(&fabric, WATCHED_SECONDS);
    assert!(troubles(&fabric.deployment.as_administrator("fabric -o json").json(0)).is_empty());
    assert!(writes > 0.0 && Fabric::writes() == writes);
    assert_eq!(
        fabric.switches.leaves[0]
            .netns
            .sh("nft list ruleset | grep -c 'packets 0 '"),
        "8"
    );
}

#[test]
fn a_filter_on_the_switches_and_dead_peers_withhold_nothing() {
    let mut fabric = Fabric::healthy();
    let filter = |fabric: &Fabric, nodes: &[u8]| {
        for (number, leaf) in fabric.switches.leaves.iter().enumerate() {
            let own = Vec::from_iter(
                nodes
                    .iter()
                    .copied()
                    .filter(|node| (*node > 4) == (number > 1)),
            );
            leaf.drop_frames(&own, "udp dport 9479");
        }
    };
    // A filter that is rolled out port by port looks like dead ports at first.
    filter(&fabric, &[1]);
    wait_for(&fabric, &ports_of(1..=1, "unreachable*"));
    filter(&fabric, &[2, 3, 4, 5, 6, 7, 8]);
    wait_for(&fabric, &ports_of(1..=8, "unconfirmed"));
    support::wait_until("the first node's devices are back", || {
        fabric.nodes[0].healthy("ens0") + fabric.nodes[0].healthy("ens1") == 8
    });
    assert_nothing_is_withheld(&fabric, 6);
    fabric
        .switches
        .leaves
        .iter()
        .for_each(|leaf| leaf.pass_frames());
    fabric.wait_for(&[]);

    sh("kubectl delete events --all -n default");
    fabric.nodes[1..]
        .iter_mut()
        .for_each(|node| node.agent = None);
    wait_for(&fabric, &ports_of(1..=1, "unconfirmed"));
    assert_nothing_is_withheld(&fabric, 8);
    assert_eq!(events(), "");

    // Agents that do not probe take no part, so nobody waits for their answers.
    fabric.nodes[1..]
        .iter_mut()
        .for_each(|node| node.start_agent("--no-rail-probe"));
    wait_for(&fabric, &ports_of(1..=8, "unprobed"));
    fabric
        .with_exec("fabric test")
        .exits(3, &["no pair of ports was tested"]);
}

#[test]
fn neither_a_flood_nor_a_second_fabric_with_the_same_rails_withholds_a_port() {
    let mut fabric = Fabric::healthy();
    let flood = || {
        let (socket, end) = (
            UdpSocket::bind("0.0.0.0:0").unwrap(),
            Instant::now() + Duration::from_secs(WATCHED_SECONDS.into()),
        );
        // Up to 20,000 packets a second, which is ten times what an agent reads.
        while Instant::now() < end {
            (0..200).for_each(|_| _ = socket.send_to(&[0; 64], "192.168.8.1:9479"));
            sleep(Duration::from_millis(10));
        }
    };
    fabric.nodes[1].netns.enter(flood);
    let report: Value =
        serde_json::from_str(&fabric.deployment.as_administrator("fabric -o json").stdout).unwrap();
    assert_eq!(
        (&report["faults"], events()),
        (&json!(0), String::new()),
        "{:?}",
        troubles(&report)
    );

    // Each rack gets a NAD of its own, and the second rack's PFs only a ToR whose pods use a VLAN.
    let (tors, spine) = (fabric.switches.tors(), &fabric.switches.spine);
    fabric.set_ipam(&json!({"tors": tors[..2]}));
    let ipam = json!({"type": "ipam-whereabouts-rs", "tors": tors[2..]});
    let mut other = json!({"cniVersion": "1.0.0", "type": "cni-sriov-rdma", "ipam": ipam});
    let apply = |fabric: &Fabric, config: &Value| {
        fabric.deployment.apply_nad(
            &json!({"metadata": {"name": "other"}, "spec": {"config": config.to_string()}}),
        )
    };
    apply(&fabric, &other);
    spine.sh("sysctl -q net.ipv4.ip_forward=0");
    fabric.start_agents("");
    support::wait_until("each rack is a fabric of its own", || {
        fabric
            .with_exec("fabric test")
            .stdout
            .contains("48 of 48 pairs")
    });
    fabric.wait_for(&[]);

    other["vlan"] = json!(7);
    for (tor, leaf) in [(0, "leaf-c"), (1, "leaf-d")] {
        other["ipam"]["tors"][tor]["switches"] = json!([leaf]);
    }
    apply(&fabric, &other);
    for node in &mut fabric.nodes[4..] {
        node.netns
            .sh("ip address flush dev ens0; ip address flush dev ens1");
        node.start_agent("");
    }
    let unprobed = ports_of(5..=8, "unprobed")
        .into_iter()
        .map(|port| port.replace(" rail", " ens"));
    wait_for(&fabric, &Vec::from_iter(unprobed));
}
