//! The main job: a VF, its RDMA device, a Lease and source routes, under `cnitool`.

use std::net::Ipv4Addr;

use serde_json::{Value, json};
use support::host::{self, PfAddresses, Vf};
use support::operator::PLUGIN_KUBECONFIG as KUBECONFIG;
use support::{Cluster, Cnitool, Invocation, Pod, lab, sh};

/// A cluster whose kubeconfig is where `railyard install` puts it.
pub fn installed_cluster() -> Cluster {
    let cluster = Cluster::create();
    cluster.install_kubeconfig(KUBECONFIG);
    cluster
}

/// The address in a result, which must be one that the examples leave to pods on this rail.
#[track_caller]
pub fn pod_address(result: &Value, rail: u8) -> Ipv4Addr {
    let address: Ipv4Addr = result["ips"][0]["address"]
        .as_str()
        .unwrap()
        .strip_suffix("/24")
        .unwrap()
        .parse()
        .unwrap();
    let subnet = 8 + rail;
    assert!(
        (Ipv4Addr::new(192, 168, subnet, 33)..=Ipv4Addr::new(192, 168, subnet, 254))
            .contains(&address),
        "{address}"
    );
    address
}

struct Attached {
    pod: Pod,
    rdma_devices: Vec<String>,
    networks: Vec<Cnitool>,
    addresses: Vec<Ipv4Addr>,
}

fn attach_to_both_rails(conflist: &Value, vf_index: usize) -> Attached {
    let mut attached = Attached {
        pod: Pod::create(),
        rdma_devices: vec![],
        networks: vec![],
        addresses: vec![],
    };
    for (rail, ifname) in [(0, "net1"), (1, "net2")] {
        let vf = Vf::new(rail.into(), vf_index);
        attached.rdma_devices.push(vf.rdma_device().unwrap());
        let network = Cnitool::with_device(conflist, ifname, &vf.address);
        attached.addresses.push(pod_address(
            &network.run("add", &attached.pod).unwrap(),
            rail,
        ));
        attached.networks.push(network);
    }
    attached.rdma_devices.sort();
    attached
}

#[test]
fn two_pods_get_both_rails_reach_each_other_and_give_everything_back() {
    let (_pfs, cluster, before) = (PfAddresses::add(), installed_cluster(), host::snapshot());
    let mut conflist = lab::two_rails_without_reserve();
    conflist["plugins"][0]["vlan"] = json!(240);
    let pods = [0, 1].map(|vf_index| attach_to_both_rails(&conflist, vf_index));

    assert_eq!(Vf::new(1, 0).settings()["vlan_list"][0]["vlan"], 240);
    let leases = sh(&format!(
        "kubectl get leases --namespace {}",
        cluster.namespace
    ));
    for (this, other) in [(&pods[0], &pods[1]), (&pods[1], &pods[0])] {
        assert_eq!(this.pod.netns.enter(host::rdma_devices), this.rdma_devices);
        assert!(
            host::rdma_devices()
                .iter()
                .all(|device| !this.rdma_devices.contains(device))
        );
        for (rail, ifname) in ["net1", "net2"].into_iter().enumerate() {
            let (own, peer) = (this.addresses[rail], other.addresses[rail]);
            assert!(
                leases.contains(&format!("default/{}/{ifname}", this.pod.name)),
                "{leases}"
            );
            let route = this
                .pod
                .netns
                .json(&format!("ip -j route get 10.200.0.1 from {own}"));
            assert_eq!(
                (&route[0]["dev"], &route[0]["gateway"]),
                (&json!(ifname), &json!(format!("192.168.{}.30", 8 + rail)))
            );
            this.pod
                .netns
                .sh(&format!("ping -c 1 -w 20 -I {ifname} {peer}"));
        }
    }
    pods[0].networks[0].run("check", &pods[0].pod).unwrap();

    for Attached { pod, networks, .. } in &pods {
        for network in networks {
            network.run("del", pod).unwrap();
        }
        assert_eq!(
            pod.netns
                .sh("ip -br link | cut -d ' ' -f 1; ip rule | cut -f 1"),
            "lo\n0:\n32766:\n32767:"
        );
    }
    assert_eq!(host::snapshot(), before);
    assert_eq!(cluster.holders(), [""; 0]);
}

#[test]
fn a_config_for_upstreams_plugins_runs_unchanged_under_their_names() {
    let (cluster, before, pod, vf) = (
        Cluster::create(),
        host::snapshot(),
        Pod::create(),
        Vf::new(0, 2),
    );
    cluster.install_kubeconfig("/etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig");
    let conflist = lab::json_file("tests/vm/fixtures/upstream-names.conflist");
    let network = Cnitool::with_device(&conflist, "net1", &vf.address);

    let result = network.run("add", &pod).unwrap();
    let address = pod_address(&result, 0);
    assert_eq!(
        (&result["cniVersion"], &result["ips"][0]["version"]),
        (&json!("0.3.1"), &json!("4"))
    );
    assert_eq!(cluster.holders(), [format!("default/{}/net1", pod.name)]);
    assert!(
        pod.netns
            .sh("ip rule")
            .contains(&format!("from {address} lookup 100"))
    );
    assert!(
        vf.rdma_device().is_some(),
        "as `sriov`, the RDMA device stays on the host"
    );

    network.run("del", &pod).unwrap();
    assert_eq!(host::snapshot(), before);
    assert_eq!(cluster.holders(), [""; 0]);
}

#[test]
fn bad_input_is_named_and_leaves_no_vf_moved_and_no_lease() {
    let (_pfs, cluster, before, pod) = (
        PfAddresses::add(),
        installed_cluster(),
        host::snapshot(),
        Pod::create(),
    );
    pod.netns.sh("ip link add taken type veth");
    let mut config = lab::two_rails_without_reserve()["plugins"][0].clone();
    (config["cniVersion"], config["name"], config["deviceID"]) =
        ("1.0.0".into(), "rails".into(), Vf::new(0, 0).address.into());
    let good = Invocation::new("cni-sriov-rdma", &config).pod(&pod);
    let with = |key: &str, value: Value| good.clone().with(key, value);
    let with_ipam = |keys: Value| {
        let mut ipam = json!({"type": "ipam-whereabouts-rs", "range": "192.168.8.0/24"});
        ipam.as_object_mut()
            .unwrap()
            .extend(keys.as_object().unwrap().clone());
        with("ipam", ipam)
    };
    let pf = sh("basename $(readlink /sys/class/net/rail0/device)");

    let cases: [(Invocation, u32, &[&str]); 10] = [
        (good.clone().stdin("vlan: 5"), 6, &["not a JSON object"]),
        (
            with("deviceID", Value::Null),
            7,
            &["deviceID", "resourceName"],
        ),
        (
            with("deviceID", json!(pf)),
            7,
            &["deviceID", &pf, "physical function", "VF"],
        ),
        (
            with("deviceID", json!("0000:7f:10.0")),
            7,
            &["deviceID", "0000:7f:10.0", "lspci"],
        ),
        (with("vlan", json!(5000)), 7, &["vlan", "5000", "4094"]),
        (
            with_ipam(json!({"range": "192.168.8.0/33"})),
            7,
            &["ipam.range", "192.168.8.0/33"],
        ),
        (
            Invocation::new("cni-sbr", &config).pod(&pod),
            7,
            &["prevResult", "after the plugin"],
        ),
        (
            good.clone().env("CNI_NETNS", "/run/netns/none"),
            8,
            &["CNI_NETNS", "/run/netns/none"],
        ),
        (good.clone().ifname("taken"), 4, &["CNI_IFNAME", "taken"]),
        (
            with_ipam(json!({"kubernetes": {"kubeconfig": "/run/none"}})),
            7,
            &["kubeconfig", "/run/none"],
        ),
    ];
    for (call, code, parts) in cases {
        call.add().refused(code, parts);
        assert_eq!(host::snapshot(), before, "after {parts:?}");
        assert_eq!(cluster.holders(), [""; 0], "after {parts:?}");
    }

    // Nothing listens on the VM's own loopback.
    sh(&format!(
        "sed -i 's#https://[0-9.:]*#https://127.0.0.1:6443#' {KUBECONFIG}"
    ));
    with_ipam(json!({"timeout": 2}))
        .add()
        .refused(11, &["127.0.0.1:6443", KUBECONFIG, "try again"]);
    assert_eq!(host::snapshot(), before);

    cluster.install_kubeconfig(KUBECONFIG);
    pod_address(&good.add().ok(), 0);
    good.del().ok();
    assert_eq!(host::snapshot(), before);
    assert_eq!(cluster.holders(), [""; 0]);
}
