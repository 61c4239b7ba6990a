//! Peers, diagnoses and withholding, on made-up clusters whose probes are worked out from a list of faults.

use std::collections::{BTreeMap, BTreeSet};

use addresses::node::SwitchPort;
use k8s_openapi::api::core::v1::ConfigMap;
use netlink::Mac;

use super::diagnosis::diagnose;
use super::report::{self, Endpoint, NodePort, NodeReport, Outcome, Port};
use super::state::State;
use super::{peers, withholding};

/// Racks of these sizes. Node `nR-N` has `railP` on port N of `leafR-P`.
fn cluster(racks: &[u8], rails: u8) -> Vec<NodeReport> {
    let port = |rack: u8, node: u8, rail: u8| Port {
        pf: format!("ens{rail}"),
        rail: format!("rail{rail}"),
        switch: Some(SwitchPort {
            name: format!("leaf{rack}-{rail}"),
            port: node.to_string(),
        }),
        has_carrier: true,
        mtu: 9000,
        endpoint: Some(Endpoint {
            link: format!("ens{rail}"),
            mac: Mac([2, 0, 0, rack, rail, node]),
            address: [10, rail, rack, node].into(),
            gateway: Some([10, rail, rack, 254].into()),
            segment: format!("10.{rail}.{rack}.0/24"),
            network: format!("rail{rail} IPv4"),
        }),
        has_devices: true,
        results: BTreeMap::new(),
        failure: None,
        known_failures: Vec::new(),
    };
    let node = |rack, node| NodeReport {
        node: format!("n{rack}-{node}"),
        ports: (0..rails).map(|rail| port(rack, node, rail)).collect(),
        ..NodeReport::default()
    };
    let racks = (0..)
        .zip(racks)
        .flat_map(|(rack, &size)| (0..size).map(move |number| node(rack, number)));
    probe(racks.collect(), |_, _| Outcome::Ok)
}

/// Assigns the peers. Each pair gets the worse of what `fault` says of its two directions.
fn probe(
    reports: Vec<NodeReport>,
    fault: impl Fn(&NodePort, &NodePort) -> Outcome,
) -> Vec<NodeReport> {
    let ports = NodePort::all(&reports);
    let by_id = BTreeMap::from_iter(ports.iter().map(|port| (&port.id, port)));
    let (mut assignments, mut probed) = (peers::assign(&ports), reports.clone());
    for report in &mut probed {
        report.assignment = assignments.remove(report.node.as_str()).unwrap_or_default();
        for port in &mut report.ports {
            let own = by_id[&report::port_id(&report.node, &port.pf)];
            let outcome = |peer: &NodePort| match peer.port.has_carrier {
                true => fault(own, peer).max(fault(peer, own)),
                false => Outcome::Unreachable,
            };
            let peers = report
                .assignment
                .peers
                .get(&port.pf)
                .filter(|_| port.has_carrier);
            port.results = peers
                .into_iter()
                .flatten()
                .map(|peer| (peer.id.clone(), outcome(by_id[&peer.id])))
                .collect();
        }
    }
    confirm(probed)
}

/// Each port that reaches no peer gets a new number for its failure, which its peers repeat.
fn confirm(mut reports: Vec<NodeReport>) -> Vec<NodeReport> {
    let mut failures = BTreeMap::new();
    for report in &mut reports {
        for port in &mut report.ports {
            let id = report::port_id(&report.node, &port.pf);
            port.failure = (!port.reaches_a_peer()).then(|| port.failure.unwrap_or_default() + 1);
            failures.extend(port.failure.map(|failure| (id, failure)));
        }
    }
    for port in reports.iter_mut().flat_map(|report| &mut report.ports) {
        port.known_failures = port
            .results
            .keys()
            .filter_map(|peer| failures.get(peer).copied())
            .collect();
    }
    reports
}

fn fails(is_faulty: bool, outcome: Outcome) -> Outcome {
    if is_faulty { outcome } else { Outcome::Ok }
}

/// Each port that is not fine, with its state, and a star if its devices are to be withheld.
fn troubles(reports: &[NodeReport]) -> Vec<String> {
    let ports = NodePort::all(reports);
    let diagnoses = diagnose(&ports);
    let withheld = BTreeSet::from_iter(
        withholding::choose(&diagnoses, 25)
            .iter()
            .map(|own| &own.port.id),
    );
    let troubled = diagnoses
        .iter()
        .filter(|diagnosis| diagnosis.state != State::Ok);
    Vec::from_iter(troubled.map(|own| {
        let star = if withheld.contains(&own.port.id) {
            "*"
        } else {
            ""
        };
        format!("{} {}{star}", own.port.id, own.state.name())
    }))
}

fn messages(reports: &[NodeReport]) -> Vec<String> {
    let ports = NodePort::all(reports);
    let all = diagnose(&ports)
        .into_iter()
        .map(|diagnosis| diagnosis.message);
    all.filter(|message| !message.is_empty()).collect()
}

#[track_caller]
fn assert_all(troubles: &[String], count: usize, end: &str) {
    assert!(
        troubles.len() == count && troubles.iter().all(|own| own.ends_with(end)),
        "{troubles:?}"
    );
}

fn move_cable(reports: &mut [NodeReport], node: usize, rail: usize, leaf: &str) {
    reports[node].ports[rail].switch.as_mut().unwrap().name = leaf.into();
}

#[test]
fn each_port_has_two_to_four_peers_of_its_rail_that_probe_it_too_and_a_new_node_changes_few() {
    let (reports, grown) = (
        cluster(&[32; 20], 2),
        cluster(&[[32; 20].as_slice(), &[1]].concat(), 2),
    );
    assert!(troubles(&reports).is_empty());
    let ports = NodePort::all(&reports);
    let by_id = BTreeMap::from_iter(ports.iter().map(|port| (&port.id, port.port)));
    for NodePort { id, port, .. } in &ports {
        assert!((2..=4).contains(&port.results.len()));
        assert!(
            port.results
                .keys()
                .all(|peer| by_id[peer].rail == port.rail && by_id[peer].results.contains_key(id))
        );
    }
    let changed = reports
        .iter()
        .zip(&grown)
        .filter(|(old, new)| old.assignment != new.assignment);
    assert_eq!(changed.count(), 2);
    let of_node = reports[9].ports.iter().flat_map(|port| port.results.keys());
    assert_eq!(
        BTreeSet::from_iter(of_node.map(|id| id.split_once('/').unwrap().0)).len(),
        4
    );
}

#[test]
fn one_bad_port_is_named_alone_wherever_it_is_and_is_withheld_unless_it_only_loses_some() {
    for racks in [&[3][..], &[4, 4], &[1, 2, 9], &[8; 4]] {
        let healthy = cluster(racks, 2);
        for bad in NodePort::all(&healthy) {
            for (outcome, state) in [
                (Outcome::Unreachable, "unreachable*"),
                (Outcome::SmallMtu, "small-mtu*"),
                (Outcome::Lossy, "lossy"),
            ] {
                let reports = probe(healthy.clone(), |port, _| fails(port.id == bad.id, outcome));
                assert_eq!(
                    troubles(&reports),
                    [format!("{} {state}", bad.id)],
                    "{racks:?}"
                );
            }
        }
    }
}

#[test]
fn of_two_nodes_neither_is_withheld() {
    let reports = probe(cluster(&[2], 1), |port, _| {
        fails(port.node() == "n0-0", Outcome::Unreachable)
    });
    assert_all(&troubles(&reports), 2, "unconfirmed");
}

#[test]
fn a_filter_on_every_port_withholds_nothing_and_blames_no_leaf() {
    assert_all(
        &troubles(&probe(cluster(&[4, 4], 2), |_, _| Outcome::Unreachable)),
        16,
        "unconfirmed",
    );
    assert_all(
        &troubles(&probe(cluster(&[4, 4], 2), |_, _| Outcome::SmallMtu)),
        16,
        "small-mtu",
    );
}

#[test]
fn no_set_of_failing_ports_withholds_a_good_port_or_more_than_a_quarter_of_the_nodes() {
    let (healthy, mut random, mut most) = (cluster(&[8; 4], 4), fastrand::Rng::with_seed(19), 0);
    for percent in 1..=100 {
        let all = NodePort::all(&healthy).into_iter().map(|port| port.id);
        let bad =
            BTreeSet::from_iter(all.filter(|_| random.u32(..100) < percent % 20 || percent > 95));
        let reports = probe(healthy.clone(), |port, _| {
            fails(bad.contains(&port.id), Outcome::Unreachable)
        });
        let troubles = troubles(&reports);
        let withheld = troubles
            .iter()
            .filter(|own| own.ends_with('*'))
            .map(|own| own.split_once(' ').unwrap().0);
        assert!(withheld.clone().all(|id| bad.contains(id)), "{troubles:?}");
        most =
            most.max(BTreeSet::from_iter(withheld.map(|id| id.split_once('/').unwrap().0)).len());
    }
    assert_eq!(most, 8);
}

#[test]
fn dead_nodes_leave_their_old_reports_and_cost_the_survivors_nothing() {
    let healthy = cluster(&[4, 4], 1);
    for dead in [
        &["n0-1"][..],
        &["n0-0", "n0-1", "n0-2", "n1-0", "n1-1", "n1-2", "n1-3"],
    ] {
        let mut reports = probe(healthy.clone(), |port, _| {
            fails(dead.contains(&port.node()), Outcome::Unreachable)
        });
        for (report, old) in reports
            .iter_mut()
            .zip(&healthy)
            .filter(|(_, old)| dead.contains(&old.node.as_str()))
        {
            *report = old.clone();
        }
        let expected = if dead.len() == 1 {
            "n0-1/ens0 silent"
        } else {
            "n0-3/ens0 unconfirmed"
        };
        assert_eq!(troubles(&reports), [expected]);
    }
}

#[test]
fn a_node_that_went_down_while_its_peer_was_down_leaves_no_bad_path() {
    let healthy = cluster(&[8, 8], 1);
    let [earlier, mut reports] = ["n0-0", "n0-1"].map(|down| {
        probe(healthy.clone(), |port, _| {
            fails(port.node() == down, Outcome::Unreachable)
        })
    });
    reports[1] = earlier[1].clone();
    assert_eq!(troubles(&reports), ["n0-1/ens0 silent"]);
}

#[test]
fn peers_that_saw_a_node_go_down_and_then_went_down_themselves_are_no_witnesses() {
    let mut reports = probe(cluster(&[4, 4], 1), |port, _| {
        fails(port.node() == "n0-0", Outcome::Unreachable)
    });
    assert_eq!(troubles(&reports), ["n0-0/ens0 unreachable*"]);
    reports[0].ports[0].failure = Some(77);
    assert_eq!(troubles(&reports), ["n0-0/ens0 unconfirmed"]);
}

#[test]
fn a_port_whose_devices_another_plugin_offers_is_named_but_not_withheld() {
    let mut reports = cluster(&[4], 1);
    reports[0].ports[0].has_devices = false;
    let reports = probe(reports, |port, _| {
        fails(port.node() == "n0-0", Outcome::Unreachable)
    });
    assert_eq!(troubles(&reports), ["n0-0/ens0 unreachable"]);
}

#[test]
fn a_dead_leaf_and_a_bad_uplink_are_the_leafs_faults_and_withhold_nothing() {
    let healthy = cluster(&[8; 4], 2);
    let is_on_leaf = |port: &NodePort| port.leaf() == Some("leaf1-0");
    let mute = probe(healthy.clone(), |port, _| {
        fails(is_on_leaf(port), Outcome::Unreachable)
    });
    assert_all(&troubles(&mute), 8, "ens0 leaf-down");

    let mut off = healthy.clone();
    off[8..16]
        .iter_mut()
        .for_each(|report| report.ports[0].has_carrier = false);
    assert_all(
        &troubles(&probe(off, |_, _| Outcome::Ok)),
        8,
        "ens0 leaf-down",
    );

    let narrow = probe(healthy, |port, peer| {
        fails(is_on_leaf(port) && !is_on_leaf(peer), Outcome::SmallMtu)
    });
    let on_uplink = messages(&narrow)
        .into_iter()
        .filter(|own| own.ends_with("only small packets through to the other leaves"));
    assert!(
        on_uplink.clone().count() == 8
            && on_uplink.clone().all(|own| own.contains("(leaf1-0 port"))
    );
    assert!(
        troubles(&narrow)
            .iter()
            .all(|own| own.ends_with("uplink") || own.ends_with("path"))
    );
}

#[test]
fn a_dead_nodes_old_report_does_not_hide_its_leafs_bad_uplink() {
    let healthy = cluster(&[8; 4], 1);
    let is_on_leaf = |port: &NodePort| port.leaf() == Some("leaf1-0");
    for dead in 8..16 {
        let mut reports = probe(healthy.clone(), |port, peer| {
            let is_cut = is_on_leaf(port) && !is_on_leaf(peer);
            fails(
                is_cut || port.node() == healthy[dead].node,
                Outcome::Unreachable,
            )
        });
        reports[dead] = healthy[dead].clone();
        let mut on_uplink = troubles(&reports);
        on_uplink.retain(|own| own.starts_with("n1-") && own.ends_with("uplink"));
        assert_eq!(on_uplink.len(), 7, "{dead}: {:?}", troubles(&reports));
    }
}

#[test]
fn a_node_whose_pfs_have_other_names_is_probed_on_its_own_rails() {
    for has_lldp in [true, false] {
        let mut reports = cluster(&[8, 8], 2);
        for port in reports.iter_mut().flat_map(|report| &mut report.ports) {
            port.switch.take_if(|_| !has_lldp);
        }
        for (port, named) in reports[3].ports.iter_mut().zip([1, 0]) {
            port.pf = format!("ens{named}");
            port.endpoint.as_mut().unwrap().network = format!("rail{named} IPv4");
        }
        let reports = probe(reports, |port, peer| {
            fails(port.port.rail != peer.port.rail, Outcome::Unreachable)
        });
        assert_eq!(troubles(&reports), [""; 0]);
    }
}

#[test]
fn a_pulled_cable_and_a_small_mtu_of_the_pf_are_named_with_their_switch_ports() {
    let mut reports = cluster(&[4, 4], 2);
    (reports[1].ports[1].has_carrier, reports[6].ports[0].mtu) = (false, 1500);
    let expected = [
        "n0-1 rail1 (leaf0-1 port 1) has no carrier",
        "n1-2 rail0 (leaf1-0 port 2) has MTU 1500, but 7 other ports of its rail have 9000",
    ];
    assert_eq!(messages(&probe(reports, |_, _| Outcome::Ok)), expected);
}

#[test]
fn a_cable_in_another_rails_leaf_in_another_rack_or_swapped_is_named_and_no_other() {
    let moved = |moves: &[(usize, &str)]| {
        let mut reports = cluster(&[32, 40], 2);
        moves
            .iter()
            .for_each(|(rail, leaf)| move_cable(&mut reports, 17, *rail, leaf));
        messages(&reports)
    };
    let wrong = |rail, leaf| {
        format!(
            "n0-17 rail{rail} is on {leaf} port 17, but the other 31 nodes of its group have rail{rail} on leaf0-{rail}"
        )
    };
    assert_eq!(moved(&[(1, "leaf0-0")]), [wrong(1, "leaf0-0")]);
    assert_eq!(moved(&[(1, "leaf1-1")]), [wrong(1, "leaf1-1")]);
    assert_eq!(moved(&[(1, "storage")]), [wrong(1, "storage")]);
    assert_eq!(
        moved(&[(0, "leaf0-1"), (1, "leaf0-0")]),
        [wrong(0, "leaf0-1"), wrong(1, "leaf0-0")]
    );
}

#[test]
fn the_same_slip_on_two_nodes_is_named_twice_and_a_leaf_that_several_have_to_themselves_is_no_slip()
{
    let mut reports = cluster(&[32, 32], 2);
    (0..2).for_each(|node| move_cable(&mut reports, node, 1, "leaf0-0"));
    assert_all(&troubles(&reports), 2, "ens1 miscabled");

    let mut reports = cluster(&[32, 1], 2);
    (0..4).for_each(|node| move_cable(&mut reports, node, 1, "leaf0-1b"));
    reports[9].ports[0].switch = None;
    assert!(troubles(&probe(reports, |_, _| Outcome::Ok)).is_empty());
}

#[test]
fn where_the_leaves_of_two_rails_end_at_different_nodes_only_a_failing_port_is_a_fault() {
    let shifted = |count: usize| {
        let mut reports = cluster(&[32, 32], 2);
        (32..32 + count).for_each(|node| move_cable(&mut reports, node, 1, "leaf0-1"));
        reports
    };
    assert!(troubles(&shifted(4)).is_empty());
    assert_eq!(troubles(&shifted(1)), ["n1-0/ens1 other-leaf"]);
    let failing = probe(shifted(1), |port, _| {
        fails(port.id == "n1-0/ens1", Outcome::Unreachable)
    });
    assert_eq!(troubles(&failing), ["n1-0/ens1 miscabled*"]);
}

#[test]
fn format_1_opens_and_is_what_is_written_and_a_later_format_is_passed_over() {
    let (text, mut report) = (include_str!("report-1.json"), cluster(&[2], 1).remove(0));
    report
        .assignment
        .withheld
        .insert("ens0".into(), "why".into());
    (report.ports[0].failure, report.ports[0].known_failures) = (Some(7), vec![9]);
    report.assignment.peers.get_mut("ens0").unwrap()[0].failure = Some(9);
    let mut written = report::agents_part(&report.node, "UID", &report.ports);
    written["data"]["assignment"] = serde_json::to_string(&report.assignment).unwrap().into();
    let object: ConfigMap = serde_json::from_str(text).unwrap();
    assert_eq!(serde_json::json!(object), written);
    assert_eq!(NodeReport::from_object(object), Some(report));
    let later = text.replace(r#""format": "1""#, r#""format": "2""#);
    assert_eq!(
        NodeReport::from_object(serde_json::from_str(&later).unwrap()),
        None
    );
}
