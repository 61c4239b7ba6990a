//! Which devices the selectors of a `resourceList` take.

use std::fs;

use serde_json::{Value, json};
use support::operator::Deployment;
use support::tree::Tree;
use support::{sh, wait_until};

use super::{devices_by_resource, two_rails};

fn taken_by(tree: &Tree, device_type: &str, selectors: &Value) -> Value {
    tree.configure(json!({"resourceList": [{"resourceName": "a", "deviceType": device_type, "selectors": selectors}]}));
    devices_by_resource(&tree.railyard("resources -o json").json(0))["intel.com/a"].take()
}

#[test]
fn every_key_must_match_by_any_value_and_any_object_may() {
    let (tree, [a, b]) = two_rails();
    sh("ip address add 10.7.0.1/24 dev ens2; ip link property add dev ens2 altname enp216s0");
    Tree::link(&tree.directory(&a[3]).join("driver"), "../drivers/vfio-pci");
    fs::remove_dir_all(tree.directory(&a[3]).join("infiniband")).unwrap();
    Tree::write(&tree.directory(&b[1]).join("acpi_index"), "101");
    let all = [&a[..], &b[..]].concat();
    for (selectors, expected) in [
        (
            json!({"vendors": ["8086", "0x15B3"], "devices": ["101e"], "linkTypes": ["ether"]}),
            json!(all),
        ),
        (
            json!({"vendors": ["15b3"], "devices": ["1018"]}),
            json!(null),
        ),
        (json!({"linkTypes": ["infiniband"]}), json!(null)),
        (json!({"drivers": ["vfio-pci"]}), json!([a[3]])),
        (json!({"pfNames": ["ens1"], "isRdma": true}), json!(a[..3])),
        (
            json!({"pfNames": ["ENS1#0,2-3", "enp216s0#1"]}),
            json!([a[0], a[2], a[3], b[1]]),
        ),
        (json!({"rootDevices": ["0000:d8:00.0#1-2"]}), json!(b[1..3])),
        (
            json!([{"pciAddresses": [a[1]]}, {"acpiIndexes": ["101"]}]),
            json!([a[1], b[1]]),
        ),
        (json!({"pfSubnets": ["10.0.0.0/8"]}), json!(b)),
        (json!({"gpus": [0]}), json!(null)),
    ] {
        assert_eq!(
            taken_by(&tree, "netDevice", &selectors),
            expected,
            "{selectors}"
        );
    }
}

#[test]
fn a_device_is_in_the_first_resource_that_takes_it_and_the_rest_can_be_named() {
    let (tree, [a, b]) = two_rails();
    let by_pf = json!({"railyard.cni/ens1": a, "railyard.cni/ens2": b});
    assert_eq!(
        devices_by_resource(&tree.railyard("resources -o json").json(0)),
        by_pf
    );
    let entry =
        |name: &str, pf: &str| json!({"resourceName": name, "selectors": {"pfNames": [pf]}});
    tree.configure(
        json!({"nameBy": "pf", "resourceList": [entry("one", "ens1#0"), entry("more", "ens1")]}),
    );
    let expected =
        json!({"intel.com/one": a[..1], "intel.com/more": a[1..], "railyard.cni/ens2": b});
    assert_eq!(
        devices_by_resource(&tree.railyard("resources -o json").json(0)),
        expected
    );
}

#[test]
fn a_nic_without_vfs_is_given_whole_but_not_as_a_rail() {
    let mut tree = Tree::default();
    tree.add_nic("0000:3a:00.0/0000:3b:00.0", "ens1", 0, 0);
    tree.add("0000:00:05.0", ["020000", "15b3", "101e", "mlx5_core"], -1);
    assert_eq!(
        taken_by(&tree, "netDevice", &json!({"vendors": ["15b3"]})),
        json!(["0000:00:05.0", "0000:3b:00.0"])
    );
    sh("ip address add 10.7.0.1/24 dev ens1");
    assert_eq!(
        taken_by(&tree, "netDevice", &json!({"pfSubnets": ["10.7.0.0/24"]})),
        json!(null)
    );
}

#[test]
fn scalable_functions_accelerators_and_partitions_are_found() {
    let (tree, _) = two_rails();
    let pci_path = "../../../devices/pci0000:00/0000:3a:00.0/0000:3b:00.0/mlx5_core.sf.4";
    Tree::write(
        &tree.directory("0000:3b:00.0").join("mlx5_core.sf.4/sfnum"),
        "88",
    );
    Tree::link(
        &tree.directory("0000:3b:00.0").join("mlx5_core.sf.4/driver"),
        "../drivers/mlx5_core.sf",
    );
    Tree::link(
        &tree.path("sys/bus/auxiliary/devices/mlx5_core.sf.4"),
        pci_path,
    );
    let scalable = json!({"auxTypes": ["sf"], "devices": ["1021"], "pfNames": ["ens1#88"]});
    assert_eq!(
        taken_by(&tree, "auxNetDevice", &scalable),
        json!(["mlx5_core.sf.4"])
    );

    tree.add("0000:00:07.0", ["120000", "8086", "0d5c", "vfio-pci"], 0);
    assert_eq!(
        taken_by(&tree, "accelerator", &json!({"vendors": ["8086"]})),
        json!(["0000:00:07.0"])
    );

    // An InfiniBand PF without IPoIB.
    fs::remove_dir_all(tree.directory("0000:d8:00.0").join("net")).unwrap();
    fs::create_dir_all(tree.directory("0000:d8:00.0").join("infiniband/ibp216")).unwrap();
    let port = |device: &str, file: &str, text: &str| {
        Tree::write(
            &tree
                .path("sys/class/infiniband")
                .join(device)
                .join("ports/1")
                .join(file),
            text,
        );
    };
    port("ibp216", "link_layer", "InfiniBand");
    port("ibp216", "state", "4: ACTIVE");
    port("mlx5_5", "pkeys/0", "0x8005");
    let partition = json!({"linkTypes": ["infiniband"], "pKeys": ["8005"]});
    assert_eq!(
        taken_by(&tree, "netDevice", &partition),
        json!(["0000:d8:01.1"])
    );
    port("ibp216", "state", "1: DOWN");
    tree.railyard("resources").exits(
        3,
        &[
            "0 of 1",
            "0000:d8:01.1: the InfiniBand port of 0000:d8:00.0 is not active",
        ],
    );
}

#[test]
fn a_vf_that_the_host_uses_is_unhealthy() {
    let (tree, [a, _]) = two_rails();
    fs::create_dir_all(tree.directory(&a[2]).join("net/spare")).unwrap();
    let used = ["3 of 4", &format!("{}: the host uses its link", a[2])];
    let by_dhcp = "ip address add 10.7.0.2/24 dev spare valid_lft 600 preferred_lft 600";
    for (status, parts, what) in [
        (
            0,
            &[][..],
            "ip address add fd07::2/64 dev spare valid_lft 600 preferred_lft 600",
        ),
        (3, &used, "ip address add fd07::2/64 dev spare"),
        (3, &used, "ip address add 10.7.0.2/24 dev spare"),
        (0, &["4 of 4"], by_dhcp),
        (
            3,
            &used,
            &format!("{by_dhcp}; ip route add default via 10.7.0.1 metric 200"),
        ),
        (
            0,
            &[],
            &format!(
                "{by_dhcp}; ip route add default via 10.7.0.1 metric 200; ip route add default dev ens2"
            ),
        ),
        (
            0,
            &[],
            &format!("{by_dhcp}; ip route add default nexthop dev ens1 nexthop dev ens2"),
        ),
        (3, &used, "ip link add child link spare type macvlan"),
    ] {
        sh(&format!("ip link add spare up type bridge; {what}"));
        let run = tree.railyard("resources");
        sh("ip link delete spare; ip route flush exact 0/0");
        run.exits(status, parts);
    }
}

#[test]
fn a_vf_that_is_being_removed_has_vanished_and_is_no_whole_nic() {
    let ((tree, [a, b]), deployment) = (two_rails(), Deployment::installed());
    tree.configure(
        json!({"resourceList": [{"resourceName": "a", "selectors": {"vendors": ["15b3"]}}]}),
    );
    let agent = tree.start_agent(&deployment, "");
    let resource = tree.resource("intel.com/a");
    fs::remove_file(tree.directory("0000:3b:00.0").join("virtfn3")).unwrap();
    fs::remove_file(tree.directory(&a[3]).join("physfn")).unwrap();
    wait_until("it is unhealthy", || {
        resource.health().get(&a[3]) == Some(&false)
    });
    assert_eq!(
        resource.health(),
        a.iter()
            .chain(&b)
            .map(|vf| (vf.clone(), *vf != a[3]))
            .collect()
    );
    assert!(agent.log().contains(&format!("{}: it has vanished", a[3])));
}
