//! A PF as a port of the fabric: its flow control, and LLDP and probes under a bond and a VLAN.

use std::fs;

use netlink::{FrameSocket, Link, Mac, Netlink, Probe};
use serde_json::{Value, json};
use support::host::Vf;
use support::operator::{Deployment, NODE};
use support::{Afterwards, lab, sh, wait_until};

use crate::card;

fn link(name: &str) -> Link {
    Netlink::open().unwrap().link_named(name).unwrap().unwrap()
}

#[test]
fn doctor_reads_each_rails_pfc_and_trust_and_names_a_difference() {
    card::insert("mlx5");
    card::doctor().has("ok node pfc", &["all 2 rails have no PFC"]);
    sh(
        "dcb pfc set dev rail0 prio-pfc 3:on; dcb app add dev rail0 dscp-prio 26:3; dcb app add dev rail1 default-prio 5",
    );
    card::doctor()
        .has(
            "warning node pfc",
            &["PFC on priority 3 on rail0; no PFC on rail1"],
        )
        .has(
            "warning node trust",
            &["trust in DSCP on rail0; trust in the VLAN's priority on rail1"],
        );
    sh("dcb pfc set dev rail1 prio-pfc 3:on");
    card::doctor()
        .has("ok node pfc", &["priority 3"])
        .has("note rail1 trust", &["ignores DSCP"]);
    sh("dcb app del dev rail0 dscp-prio 26:3; dcb app del dev rail1 default-prio 5");
}

/// The sample frame of `leaf-a`, from another source and with another letter.
fn lldp_frame(source: Mac, letter: u8) -> Vec<u8> {
    let mut frame = fs::read(lab::repository("fuzz/seeds/frames/lldp-port-name")).unwrap();
    let name = frame.windows(5).position(|text| text == b"leaf-").unwrap();
    frame[name + 5] = letter;
    frame[6..12].copy_from_slice(&source.0);
    frame
}

/// Both PFs are on one wire, so `rail1` plays the switch and the peer of `rail0`.
#[test]
fn under_a_bond_and_a_vlan_a_pf_hears_its_switch_but_not_its_vfs_and_answers_probes() {
    card::prepared("mlx5");
    let _links = Afterwards("ip link delete bond0; ip link delete peer");
    let vf = Vf::new(0, 0);
    sh(&format!(
        "modprobe bonding max_bonds=0; modprobe 8021q; ip link add bond0 type bond mode active-backup miimon 100
         ip link set rail0 down; ip link set rail0 master bond0; ip link set bond0 up; ip link set {} up
         ip link add link bond0 name tagged up type vlan id 7; ip address add 192.168.8.1/24 dev tagged
         ip link add link rail1 name peer up type vlan id 7",
        vf.name
    ));
    let deployment = Deployment::installed();
    deployment
        .apply_object(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}}));
    let agent = deployment.start_agent("--no-device-plugin");
    wait_until("the agent listens", || agent.runs("lldp", "ok") > 0.0);

    let (mut buffer, at_pf) = ([0; 2000], FrameSocket::for_lldp(&link("rail0")).unwrap());
    let forged = lldp_frame(link(&vf.name).mac().unwrap(), b'z');
    wait_until("the VF's frame has reached its PF", || {
        _ = FrameSocket::for_lldp(&link(&vf.name))
            .unwrap()
            .send(&forged);
        at_pf.receive(&mut buffer).is_some()
    });
    let runs = agent.runs("lldp", "ok");
    wait_until("the agent has read it", || {
        agent.runs("lldp", "ok") > runs + 2.0
    });
    let port = || {
        let report: Value =
            serde_json::from_str(&deployment.as_administrator("fabric -o json").stdout)
                .unwrap_or_default();
        report["ports"][0].clone()
    };
    wait_until("the switch is heard", || {
        FrameSocket::for_lldp(&link("rail1"))
            .unwrap()
            .send(&lldp_frame(Mac([2, 0, 0, 0, 0, 9]), b'a'))
            .unwrap();
        port()["switch"] == "leaf-a" && port()["pf"] == "rail0"
    });
    assert!(
        !agent.log().contains("rail0 is on leaf-z"),
        "{}",
        agent.log()
    );

    let (peer, end) = (
        FrameSocket::for_probes(&link("peer")).unwrap(),
        |name, last| (link(name).mac().unwrap(), [192, 168, 8, last].into()),
    );
    let probe = Probe {
        source: end("peer", 2),
        destination: end("tagged", 1),
        source_port: 5000,
        size: 1500,
        id: 7,
        responder: 0,
    };
    wait_until("the probe is answered inside the VLAN", || {
        peer.send(&probe.to_frame()).unwrap();
        peer.receive(&mut buffer)
            .and_then(Probe::parse)
            .is_some_and(|reply| reply == probe.reply(reply.responder))
    });
}
