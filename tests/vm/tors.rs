//! The IPAM's choice of a range from real PFs and VFs, bonds and VLANs, and under upstream's `ipvlan`.

use serde_json::{Value, json};
use support::host::{PfAddresses, Vf};
use support::{Cnitool, Invocation, Pod, Reply, sh, try_sh};

/// ADD for this VF, on a file store of its own.
fn add(vf: &Vf, mut ipam: Value) -> Reply {
    let (directory, pod) = (tempfile::tempdir().unwrap(), Pod::create());
    ipam["datastore"] = json!("file");
    ipam["dataDir"] = json!(directory.path());
    let config =
        json!({"cniVersion": "1.0.0", "name": "rails", "deviceID": vf.address, "ipam": ipam});
    Invocation::new("ipam-whereabouts-rs", &config)
        .pod(&pod)
        .add()
}

fn address_of(vf: &Vf, ipam: &Value) -> Value {
    add(vf, ipam.clone()).ok()["ips"][0]["address"].clone()
}

fn tors() -> Value {
    json!({"tors": [{"range": "192.168.8.40-192.168.8.40/24"}, {"range": "192.168.9.40-192.168.9.40/24"}]})
}

/// Runs a script when the test ends, however it does.
struct Afterwards(&'static str);

impl Drop for Afterwards {
    fn drop(&mut self) {
        _ = try_sh(self.0);
    }
}

#[test]
fn a_vf_gets_the_tor_of_its_pfs_address_or_name() {
    let (first, second) = (Vf::new(0, 3), Vf::new(1, 0));
    add(&first, tors()).refused(7, &["no ToR matches", "rail0", "192.168.9.0/24"]);
    let by_name = json!({"tors": [{"range": "10.0.0.1/32", "pfs": ["rail0"]}, {"range": "10.0.0.2/32", "pfs": ["rail1"]}]});
    assert_eq!(address_of(&second, &by_name), "10.0.0.2/32");
    let _pfs = PfAddresses::add();
    assert_eq!(address_of(&first, &tors()), "192.168.8.40/24");
    assert_eq!(address_of(&second, &tors()), "192.168.9.40/24");
}

#[test]
fn the_address_may_be_on_the_pfs_vlan() {
    let _vlan = Afterwards("ip link delete rail1.9");
    sh(
        "modprobe 8021q; ip link add link rail1 name rail1.9 type vlan id 9; ip address add 192.168.9.1/24 dev rail1.9",
    );
    assert_eq!(address_of(&Vf::new(1, 2), &tors()), "192.168.9.40/24");
    add(&Vf::new(0, 2), tors()).refused(7, &["no ToR matches"]);
}

// A bond resets its ports, after which the emulated VFs may stay without carrier. So its port is a veth.
#[test]
fn the_address_may_be_on_a_bond_or_on_the_bonds_vlan() {
    let _links = Afterwards("ip link delete bond7; ip link delete port0");
    sh("modprobe bonding max_bonds=0; modprobe 8021q; ip link add port0 type veth peer name tor0
        ip link add bond7 type bond; ip link set port0 master bond7; ip link add link bond7 name bond7.9 type vlan id 9
        ip address add 192.168.8.1/24 dev bond7; ip address add 192.168.9.1/24 dev bond7.9");
    let (directory, pod) = (tempfile::tempdir().unwrap(), Pod::create());
    let config = json!({"cniVersion": "1.0.0", "name": "rails", "master": "port0", "ipam": {
        "datastore": "file", "dataDir": directory.path(), "tors": [
            {"range": "192.168.8.40-192.168.8.40/24"},
            {"range": "fd09::40/128", "pfs": ["bond7"], "pf_addresses": ["192.168.9.0/24"]},
        ],
    }});
    let result = Invocation::new("ipam-whereabouts-rs", &config)
        .pod(&pod)
        .add()
        .ok();
    assert_eq!(
        result["ips"],
        json!([{"address": "192.168.8.40/24"}, {"address": "fd09::40/128"}])
    );
}

#[test]
fn each_vf_has_a_point_to_point_subnet_of_its_own() {
    let _addresses = Afterwards("ip address flush dev rail0 scope global");
    sh("for a in 10.1.0.0/31 10.1.0.9/31 fd08::1/64; do ip address add $a dev rail0; done");
    let ipam = json!({"pf_subnet": {
        "ipv4": {"vf_prefix": 31, "gateway": "pf"},
        "ipv6": {"vf_prefix": 127, "first_block": 8, "gateway": 0},
    }});
    for (index, four, six) in [
        (0, ["10.1.0.1", "10.1.0.0"], ["fd08::11", "fd08::10"]),
        (1, ["10.1.0.8", "10.1.0.9"], ["fd08::13", "fd08::12"]),
    ] {
        let ips = [(four, 31), (six, 127)]
            .map(|([own, gateway], prefix)| json!({"address": format!("{own}/{prefix}"), "gateway": gateway}));
        assert_eq!(
            add(&Vf::new(0, index), ipam.clone()).ok()["ips"],
            json!(ips)
        );
    }
    add(&Vf::new(0, 2), ipam).refused(7, &["vf_prefix", "rail0", "VF 2"]);
}

#[test]
fn upstreams_ipvlan_applies_the_address_of_its_masters_tor_and_gives_it_back() {
    let (_pfs, directory, pod) = (
        PfAddresses::add(),
        tempfile::tempdir().unwrap(),
        Pod::create(),
    );
    sh("modprobe ipvlan");
    let ipam = json!({"type": "ipam-whereabouts-rs", "datastore": "file", "dataDir": directory.path(), "tors": tors()["tors"]});
    let plugins = json!([{"type": "ipvlan", "master": "rail1", "ipam": ipam}]);
    let network = Cnitool::new(
        &json!({"cniVersion": "1.0.0", "name": "ipvlan", "plugins": plugins}),
        "net1",
    );
    let lease = directory.path().join("leases/192.168.9.40.json");
    network.run("add", &pod).unwrap();
    assert!(
        pod.netns
            .sh("ip -4 -brief address show net1")
            .contains("192.168.9.40/24")
            && lease.exists()
    );
    network.run("del", &pod).unwrap();
    assert!(!lease.exists());
}
