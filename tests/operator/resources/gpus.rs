//! Which GPU each VF is for, on the layouts of real nodes. Their sources leave out the ports, so those are made up.

use serde_json::{Value, json};
use support::tree::Tree;

use super::devices_by_resource;

/// A line's path in sysfs: each switch and device is below a port of its own.
fn pci_path(path: &str, ports: &mut Vec<String>) -> String {
    let with_port = |short: &str| {
        let address = if short.len() == 7 {
            format!("0000:{short}")
        } else {
            short.to_owned()
        };
        if !ports.contains(&address) {
            ports.push(address.clone());
        }
        format!(
            "fffe:{:02x}:00.0/{address}",
            ports.iter().position(|known| *known == address).unwrap()
        )
    };
    path.split('/').map(with_port).collect::<Vec<_>>().join("/")
}

/// The node, with a server's usual VGA chip, and the resources that its layout expects.
fn build(layout: &str) -> (Tree, Value) {
    let (mut tree, mut ports, mut expected) = (Tree::default(), Vec::new(), json!({}));
    tree.add(
        "0000:00:1c.0/0000:01:00.0/0000:02:00.0",
        ["030000", "1a03", "2000", "ast"],
        0,
    );
    for (number, line) in layout
        .lines()
        .filter(|line| !line.starts_with('#'))
        .enumerate()
    {
        let [numa_node, class, vendor, path, gpus @ ..] = &line.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!()
        };
        let (pci_path, numa_node) = (pci_path(path, &mut ports), numa_node.parse().unwrap());
        if gpus.is_empty() {
            tree.add(&pci_path, [class, vendor, "0000", "gpu"], numa_node);
            continue;
        }
        for (vf, gpu) in tree
            .add_nic(&pci_path, &format!("nic{number}"), 2, numa_node)
            .into_iter()
            .zip(gpus)
        {
            let vfs = expected
                .as_object_mut()
                .unwrap()
                .entry(format!("railyard.cni/gpu{gpu}"))
                .or_insert(json!([]));
            vfs.as_array_mut().unwrap().push(vf.into());
        }
    }
    tree.configure(json!({"nameBy": "gpu"}));
    (tree, expected)
}

#[test]
fn on_each_real_layout_every_gpu_has_the_vfs_of_its_own_switch() {
    for layout in [
        include_str!("layouts/mi300x.txt"),
        include_str!("layouts/mi100.txt"),
        include_str!("layouts/a100.txt"),
    ] {
        let (tree, expected) = build(layout);
        assert_eq!(expected.as_object().unwrap().len(), 8);
        assert_eq!(
            devices_by_resource(&tree.railyard("resources -o json").json(0)),
            expected,
            "{layout}"
        );
    }
}

#[test]
fn topology_shows_the_tree() {
    let (tree, _) = build(include_str!("layouts/mi100.txt"));
    let second_numa_node = "
NUMA node 1
  0000:03:00.0 switch
    0000:05:00.0 switch
      0000:08:00.0 switch
        0000:0a:00.0 gpu0
    0000:0b:00.0 switch
      0000:0d:00.0 switch
        0000:0f:00.0 gpu1
    0000:13:00.0 nic5
      0000:13:01.0 VF for gpu0
      0000:13:01.1 VF for gpu1
NUMA node 2
";
    tree.railyard("topology").exits(0, &[second_numa_node]);
    let report = tree.railyard("topology -o json").json(0);
    let nic = report
        .as_array()
        .unwrap()
        .iter()
        .find(|device| device["name"] == "nic5")
        .unwrap();
    assert_eq!(
        (&nic["numaNode"], &nic["switches"]),
        (&json!(1), &json!(["0000:03:00.0"]))
    );
    assert_eq!(nic["functions"][1], json!({"id": "0000:13:01.1", "gpu": 1}));
}
