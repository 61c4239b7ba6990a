//! Neither a firewall, nor dead peers, nor a fault of the probe takes devices from a cluster.

use std::thread::sleep;
use std::time::Duration;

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
