//! What the kubelet is told.

use std::fs;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::{Value, json};
use support::device_plugin::files;
use support::disk::cut_short;
use support::operator::{Deployment, Run};
use support::rig::files_under;
use support::tree::Tree;
use support::wait_until;

use super::two_rails;

fn renumber(tree: &Tree, vf: &str, from: &str, to: &str) {
    let directory = tree.directory(vf).join("infiniband_verbs");
    fs::rename(directory.join(from), directory.join(to)).unwrap();
}

#[test]
fn a_container_gets_its_own_vfs_files_and_no_other() {
    let (deployment, (tree, [_, b])) = (Deployment::installed(), two_rails());
    let agent = tree.start_agent(&deployment, "");
    let resource = tree.resource("railyard.cni/ens2");
    assert!(
        resource
            .devices()
            .iter()
            .all(|device| device.topology.as_ref().unwrap().nodes[0].id == 1)
    );

    let given = resource.allocate(&[&b[2], &b[0]]).unwrap();
    let own = ["rdma_cm", "umad4", "umad6", "uverbs4", "uverbs6"]
        .map(|file| format!("/dev/infiniband/{file}"));
    assert_eq!(files(&given), own);
    assert!(
        given
            .devices
            .iter()
            .all(|file| file.container_path == file.host_path && file.permissions == "rw")
    );
    assert_eq!(
        given.envs["PCIDEVICE_RAILYARD_CNI_ENS2"],
        format!("{},{}", b[0], b[2])
    );
    let info: Value =
        serde_json::from_str(&given.envs["PCIDEVICE_RAILYARD_CNI_ENS2_INFO"]).unwrap();
    let rdma = json!({"uverbs": own[3], "umad": own[1], "rdma_cm": own[0], "rdma_dev": "mlx5_4"});
    assert_eq!(
        info[&b[0]],
        json!({"generic": {"deviceID": b[0]}, "rdma": rdma})
    );
    let pci =
        json!({"pci-address": b[2], "pf-pci-address": "0000:d8:00.0", "rdma-device": "mlx5_6"});
    let published = tree.json(&format!(
        "run/k8s.cni.cncf.io/devinfo/dp/railyard.cni-ens2-{}-device.json",
        b[2]
    ));
    assert_eq!(
        published,
        json!({"type": "pci", "version": "1.1.0", "pci": pci})
    );

    let [command] = &given.mounts[..] else {
        panic!("{given:?}")
    };
    assert!(command.read_only && command.container_path == "/usr/local/bin/railyard");
    Run::from_command(Command::new(&command.host_path).arg("--version")).exits(0, &["railyard"]);
    Run::from_command(Command::new(&command.host_path).args(["env", "--help"])).exits(0, &["NCCL"]);
    Run::from_command(Command::new(&command.host_path).arg("sweep"))
        .exits(2, &["unrecognized subcommand"]);
    // The lab has no SELinux, and its kernel keeps the label all the same.
    let mut label = [0; 64];
    let length = rustix::fs::getxattr(&command.host_path, "security.selinux", &mut label).unwrap();
    assert_eq!(
        &label[..length],
        b"system_u:object_r:container_ro_file_t:s0\0"
    );

    let refusal = resource.allocate(&["../0000:3b:01.0"]).unwrap_err();
    assert!(
        refusal.contains("\"../0000:3b:01.0\" is no longer one of its devices"),
        "{refusal}"
    );
    let count = |outcome| {
        agent.metric(&format!(
            r#"railyard_allocations_total{{resource="railyard.cni/ens2",outcome="{outcome}"}}"#
        ))
    };
    assert_eq!((count("ok"), count("failed")), (Some(1.0), Some(1.0)));
}

#[test]
fn a_container_whose_file_has_passed_to_another_device_does_not_start_even_after_a_restart() {
    let (deployment, (tree, [a, _])) = (Deployment::installed(), two_rails());
    let agent = tree.start_agent(&deployment, "");
    let resource = tree.resource("railyard.cni/ens1");
    resource.allocate(&[&a[1]]).unwrap();
    resource.pre_start(&[&a[1]]).unwrap();
    drop(agent);
    renumber(&tree, &a[1], "uverbs1", "uverbs9");

    let _agent = tree.start_agent(&deployment, "");
    let resource = tree.resource("railyard.cni/ens1");
    let refusal = resource.pre_start(&[&a[1]]).unwrap_err();
    assert!(
        [
            "given /dev/infiniband/uverbs1",
            "now /dev/infiniband/uverbs9",
            "delete the pod"
        ]
        .iter()
        .all(|word| refusal.contains(word)),
        "{refusal}"
    );
    // The next pod, and one that another device plugin admitted.
    assert!(files(&resource.allocate(&[&a[1]]).unwrap()).contains(&"/dev/infiniband/uverbs9"));
    resource.pre_start(&[&a[1], &a[2]]).unwrap();
}

#[test]
fn a_container_whose_note_is_unreadable_is_checked_by_the_kubelets_checkpoint_or_does_not_start() {
    let (deployment, (tree, [a, _])) = (Deployment::installed(), two_rails());
    let _agent = tree.start_agent(&deployment, "");
    let resource = tree.resource("railyard.cni/ens1");
    let answer =
        BASE64_STANDARD.encode(resource.allocate(&[&a[0], &a[1]]).unwrap().encode_to_vec());
    files_under(&tree.data_dir().join("resources/given"))
        .iter()
        .for_each(|note| cut_short(note));
    assert!(
        resource
            .pre_start(&[&a[0], &a[1]])
            .unwrap_err()
            .contains("unreadable")
    );

    let entry = json!({"PodUID": "u1", "ResourceName": "railyard.cni/ens1", "DeviceIDs": {"0": a[..2]}, "AllocResp": answer});
    let checkpoint = json!({"Data": {"PodDeviceEntries": [entry]}}).to_string();
    Tree::write(
        &tree.path("run/kubelet").join(kubelet::checkpoint::FILE),
        &checkpoint,
    );
    resource.pre_start(&[&a[0], &a[1]]).unwrap();
    // The container has both files, whichever device has which.
    renumber(&tree, &a[0], "uverbs0", "uverbs1");
    renumber(&tree, &a[1], "uverbs1", "uverbs0");
    resource.pre_start(&[&a[0], &a[1]]).unwrap();
    renumber(&tree, &a[1], "uverbs0", "uverbs9");
    assert!(
        resource
            .pre_start(&[&a[0], &a[1]])
            .unwrap_err()
            .contains("uverbs9")
    );
}

#[test]
fn an_init_container_with_fewer_vfs_is_held_to_its_own_files_and_a_vf_without_any_to_none() {
    let (deployment, (tree, [a, _])) = (Deployment::installed(), two_rails());
    let _agent = tree.start_agent(&deployment, "");
    let resource = tree.resource("railyard.cni/ens1");
    let entry = |count: usize| {
        let ids = Vec::from_iter(a[..count].iter().map(String::as_str));
        let answer = BASE64_STANDARD.encode(resource.allocate(&ids).unwrap().encode_to_vec());
        json!({"PodUID": "u1", "ResourceName": "railyard.cni/ens1", "DeviceIDs": {"0": ids}, "AllocResp": answer})
    };
    for order in [[1, 2], [2, 1]] {
        let checkpoint = json!({"Data": {"PodDeviceEntries": order.map(entry)}}).to_string();
        Tree::write(
            &tree.path("run/kubelet").join(kubelet::checkpoint::FILE),
            &checkpoint,
        );
        resource.pre_start(&[&a[0]]).unwrap();
        resource.pre_start(&[&a[0], &a[1]]).unwrap();
    }

    let select = |pfs: &str| {
        tree.configure(
            json!({"resourceList": [{"resourceName": "plain", "selectors": {"pfNames": [pfs]}}]}),
        )
    };
    select("ens1");
    let plain = tree.resource("intel.com/plain");
    plain.allocate(&[&a[3]]).unwrap();
    select("ens1#0");
    support::wait_until("the VF has left the resource", || plain.health().len() == 1);
    plain.pre_start(&[&a[3]]).unwrap();
}

#[test]
fn a_pod_whose_files_could_never_be_checked_is_not_admitted() {
    let (deployment, (tree, [a, _])) = (Deployment::installed(), two_rails());
    Tree::write(
        &tree.data_dir().join("resources/given"),
        "a file instead of the directory",
    );
    let _agent = tree.start_agent(&deployment, "");
    assert!(
        tree.resource("railyard.cni/ens1")
            .allocate(&[&a[0]])
            .unwrap_err()
            .contains("cannot write")
    );
}

#[test]
fn a_container_that_was_admitted_before_its_vf_had_a_file_does_not_start() {
    let (deployment, (tree, [a, _])) = (Deployment::installed(), two_rails());
    let _agent = tree.start_agent(&deployment, "");
    let resource = tree.resource("railyard.cni/ens1");
    renumber(&tree, &a[0], "uverbs0", "soon");
    assert_eq!(
        files(&resource.allocate(&[&a[0]]).unwrap()),
        ["/dev/infiniband/rdma_cm", "/dev/infiniband/umad0"]
    );
    renumber(&tree, &a[0], "soon", "uverbs0");
    assert!(
        resource
            .pre_start(&[&a[0]])
            .unwrap_err()
            .contains("now /dev/infiniband/uverbs0")
    );
}

#[test]
fn a_vf_is_held_back_until_it_has_an_rdma_device_like_its_pfs() {
    let (deployment, (tree, [a, _])) = (Deployment::installed(), two_rails());
    let (directory, hidden) = (
        tree.directory(&a[0]).join("infiniband"),
        tree.directory(&a[0]).join("soon"),
    );
    fs::create_dir(tree.directory("0000:3b:00.0").join("infiniband")).unwrap();
    fs::rename(&directory, &hidden).unwrap();
    let _agent = tree.start_agent(&deployment, "--interval 100ms");
    let resource = tree.resource("railyard.cni/ens1");
    assert_eq!(
        Vec::from_iter(resource.health().into_values()),
        [false, true, true, true]
    );
    fs::rename(&hidden, &directory).unwrap();
    wait_until("it is healthy", || resource.health()[&a[0]]);
    assert!(files(&resource.allocate(&[&a[0]]).unwrap()).contains(&"/dev/infiniband/uverbs0"));
}

#[test]
fn with_cdi_the_spec_follows_the_device() {
    let (deployment, (tree, [a, _])) = (Deployment::installed(), two_rails());
    tree.configure(json!({"cdi": true}));
    let _agent = tree.start_agent(&deployment, "");
    let (resource, name) = (
        tree.resource("railyard.cni/ens1"),
        format!("railyard.cni_ens1_{}", a[0]),
    );
    let given = resource.allocate(&[&a[0]]).unwrap();
    assert_eq!(
        (files(&given), &given.cdi_devices[0].name),
        (vec![], &format!("railyard.cni/net={name}"))
    );
    let spec = |uverbs: &str| {
        let paths = [uverbs, "umad0", "rdma_cm"].map(|file| format!("/dev/infiniband/{file}"));
        let nodes = paths.map(|path| json!({"path": path, "hostPath": path, "permissions": "rw"}));
        let devices = json!([{"name": name, "containerEdits": {"deviceNodes": nodes}}]);
        json!({"cdiVersion": "0.5.0", "kind": "railyard.cni/net", "devices": devices})
    };
    assert_eq!(
        tree.json(&format!("run/cdi/railyard-{name}.json")),
        spec("uverbs0")
    );
    // As a reboot may.
    fs::remove_dir_all(tree.path("run/cdi")).unwrap();
    renumber(&tree, &a[0], "uverbs0", "uverbs9");
    resource.pre_start(&[&a[0]]).unwrap();
    assert_eq!(
        tree.json(&format!("run/cdi/railyard-{name}.json")),
        spec("uverbs9")
    );
}

#[test]
fn a_listed_resource_gives_what_upstream_would() {
    let (deployment, (tree, [a, _])) = (Deployment::installed(), two_rails());
    Tree::link(&tree.directory(&a[0]).join("driver"), "../drivers/vfio-pci");
    Tree::link(&tree.directory(&a[0]).join("iommu_group"), "../groups/42");
    fs::create_dir_all(tree.directory(&a[1]).join("uio/uio3")).unwrap();
    fs::create_dir_all(tree.directory(&a[2]).join("vdpa0/vhost-vdpa-0")).unwrap();
    Tree::link(
        &tree.directory(&a[2]).join("vdpa0/driver"),
        "../drivers/vhost_vdpa",
    );
    Tree::link(
        &tree.path("sys/bus/vdpa/devices/vdpa0"),
        format!("../../pci/devices/{}/vdpa0", a[2]),
    );
    let selectors = json!([{"drivers": ["vfio-pci"], "needVhostNet": true}, {"vdpaType": "vhost"}, {"pfNames": ["ens1"]}]);
    let extra = json!({"*": {"token": "all", "zone": "z"}, &a[0]: {"token": "own"}});
    let entry = json!({"resourceName": "dp-dk", "excludeTopology": true, "additionalInfo": extra, "selectors": selectors});
    tree.configure(json!({"resourceList": [entry]}));
    let _agent = tree.start_agent(&deployment, "");
    let resource = tree.resource("intel.com/dp-dk");
    assert!(
        resource
            .devices()
            .iter()
            .all(|device| device.topology.is_none())
    );

    let [vfio, uio, vdpa, plain] =
        [0, 1, 2, 3].map(|index| resource.allocate(&[&a[index]]).unwrap());
    assert_eq!(
        files(&vfio),
        [
            "/dev/net/tun",
            "/dev/vfio/42",
            "/dev/vfio/vfio",
            "/dev/vhost-net"
        ]
    );
    assert_eq!(
        [files(&uio), files(&vdpa), files(&plain)],
        [vec!["/dev/uio3"], vec!["/dev/vhost-vdpa-0"], vec![]]
    );
    assert_eq!(
        [
            &vfio.envs["PCIDEVICE_INTEL_COM_DP-DK"],
            &vfio.envs["PCIDEVICE_INTEL_COM_DP_DK"]
        ],
        [&a[0]; 2]
    );
    let info: Value = serde_json::from_str(&vfio.envs["PCIDEVICE_INTEL_COM_DP-DK_INFO"]).unwrap();
    assert_eq!(info[&a[0]]["extra"], json!({"token": "own", "zone": "z"}));
    assert_eq!(
        info[&a[0]]["vfio"],
        json!({"mount": "/dev/vfio/vfio", "dev-mount": "/dev/vfio/42"})
    );
    let published = tree.json(&format!(
        "run/k8s.cni.cncf.io/devinfo/dp/intel.com-dp-dk-{}-device.json",
        a[2]
    ));
    assert_eq!(
        (&published["type"], &published["vdpa"]["path"]),
        (&json!("vdpa"), &json!("/dev/vhost-vdpa-0"))
    );
}

#[test]
fn a_resource_that_spans_pfs_prefers_one_vf_of_each_and_those_that_are_home() {
    let (deployment, (tree, [a, b])) = (Deployment::installed(), two_rails());
    tree.configure(
        json!({"resourceList": [{"resourceName": "all", "selectors": {"isRdma": true}}]}),
    );
    let _agent = tree.start_agent(&deployment, "");
    let resource = tree.resource("intel.com/all");
    let all: Vec<&str> = a.iter().chain(&b).map(String::as_str).collect();
    let prefers = |available: &[&str], must: &[&str], expected: &[&String]| {
        let size = expected.len().try_into().unwrap();
        assert_eq!(
            Vec::from_iter(&resource.prefer(available, must, size)),
            expected
        );
    };
    prefers(&all, &[], &[&a[0], &b[0], &a[1], &b[1]]);
    prefers(&all, &[&a[3]], &[&a[3], &b[0]]);
    prefers(&all[1..], &[], &[&b[0]]);
    prefers(&all[..4], &[], &[&a[0], &a[1]]);
    fs::remove_dir(tree.directory(&a[0]).join("infiniband/mlx5_0")).unwrap();
    prefers(&all, &[], &[&b[0], &a[1]]);
    prefers(&all[..2], &[], &[&a[1], &a[0]]);
}
