//! What the chain must do for a pod's neighbours, on real VFs.

use serde_json::json;
use support::host::Vf;
use support::{Cnitool, Pod, wait_until};

/// A pod on rail 0, with the addresses 10.40.4.HOST and fd40:4::HOST.
fn attach(vf_index: usize, host: u8) -> (Pod, Cnitool) {
    let addresses = json!([{"address": format!("10.40.4.{host}/24")}, {"address": format!("fd40:4::{host}/64")}]);
    let plugins = json!([{"type": "cni-sriov-rdma", "ipam": {"type": "static", "addresses": addresses}}, {"type": "cni-sbr"}]);
    let conflist = json!({"cniVersion": "1.0.0", "name": "rail0", "plugins": plugins});
    let (pod, network) = (
        Pod::create(),
        Cnitool::with_device(&conflist, "net1", &Vf::new(0, vf_index).address),
    );
    network.run("add", &pod).unwrap();
    (pod, network)
}

#[test]
fn a_peer_learns_the_new_mac_of_an_address_that_moved_to_another_vf() {
    let (peer, peers_network) = attach(2, 60);
    // Nothing in the peer's cache expires or is probed again while the test runs.
    peer.netns.sh(
        "for family in 4 6; do cd /proc/sys/net/ipv$family/neigh/net1
                   echo 3600 >base_reachable_time; echo 3600 >delay_first_probe_time; done",
    );
    let mut macs = Vec::new();
    for vf_index in [0, 1] {
        let (pod, network) = attach(vf_index, 50);
        let mac = pod.netns.json("ip -j link show net1")[0]["address"].clone();
        for address in ["10.40.4.50", "fd40:4::50"] {
            let is_known =
                || peer.netns.json(&format!("ip -j neighbour show {address}"))[0]["lladdr"] == mac;
            if vf_index == 1 {
                // The peer has sent nothing, so only an announcement can have told it.
                wait_until(
                    &format!("the peer knows that {address} has moved to {mac}"),
                    is_known,
                );
            }
            peer.netns.sh(&format!("ping -c 1 -w 30 {address}"));
            assert!(is_known());
        }
        network.run("del", &pod).unwrap();
        macs.push(mac);
    }
    peers_network.run("del", &peer).unwrap();
    assert_ne!(macs[0], macs[1]);
}
