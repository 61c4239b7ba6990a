//! `railyard uninstall`, and giving one upstream name back.

use std::fs;
use std::path::Path;

use serde_json::json;
use support::operator::{NODE, Run};
use support::rig::files_under;
use support::tree::Tree;
use support::{Pod, lab, wait_until};

use crate::leases::world::{NODES, World, holder, only};

fn is_upstreams(path: &Path) -> bool {
    fs::read(path).ok() == fs::read(lab::upstream("sbr")).ok()
}

#[test]
fn dropping_a_name_puts_upstreams_executable_back_or_leaves_none() {
    let world = World::create();
    let [sbr, sriov] = ["sbr", "sriov"].map(|name| world.bin_dir().join(name));
    fs::copy(lab::upstream("sbr"), &sbr).unwrap();
    world
        .on_node("install --upstream-names sbr,sriov,rdma")
        .exits(0, &[]);
    world
        .on_node("install --upstream-names rdma --dry-run")
        .exits(0, &["restored (dry run)", "removed (dry run)"]);
    world.on_node("install").exits(0, &[]);
    assert!(!is_upstreams(&sbr) && sriov.exists());
    world.on_node("install --upstream-names rdma").exits(0, &[]);
    assert!(is_upstreams(&sbr) && !sriov.exists() && !sbr.with_extension("upstream").exists());
    assert!(world.bin_dir().join("rdma").exists());
    world.on_node("install --upstream-names").exits(0, &[]);
    assert!(!world.bin_dir().join("rdma").exists());
}

#[test]
fn it_refuses_while_a_pod_or_the_agent_runs_and_then_leaves_only_the_leases_and_what_others_own() {
    let (world, mut tree, [live, dead, far]) = (
        World::create(),
        Tree::default(),
        [(); 3].map(|()| Pod::create()),
    );
    let vfs = tree.add_nic("0000:3a:00.0/0000:3b:00.0", "ens1", 2, 0);
    let (sbr, others) = (
        world.bin_dir().join("sbr"),
        ["run/cdi/nvidia.json", "run/kubelet/device-plugins/gpu.sock"],
    );
    fs::copy(lab::upstream("sbr"), &sbr).unwrap();
    world
        .on_node("install --upstream-names sbr,sriov")
        .exits(0, &[]);
    world.put(NODES, NODE, json!({"metadata": {"labels": {"rack": "7"}}}));
    tree.configure(json!({"nameBy": "pf", "cdi": true}));
    others
        .iter()
        .for_each(|file| Tree::write(&tree.path(file), ""));
    let on_node = |arguments: &str| {
        tree.command(&world.node_command(&format!("{arguments} --kubelet-dir /run/kubelet")))
    };
    let uninstall =
        |arguments: &str| Run::from_command(&mut on_node(&format!("uninstall {arguments}")));
    let labels = || world.get(NODES, NODE)["metadata"]["labels"].take();

    let agent = support::Daemon::start(on_node("agent --port 0 --interval 100ms"));
    tree.resource("railyard.cni/ens1")
        .allocate(&[&vfs[0]])
        .unwrap();
    wait_until("the Node is labelled", || {
        labels()["railyard.cni/sriov"] == "true"
    });
    uninstall("").exits(1, &["the agent runs"]);
    drop(agent);
    world.ipam(&only("10.1.0.1"), &live).add().ok();
    world.ipam(&only("10.1.0.2"), &dead).add().ok();
    world
        .ipam(&only("10.1.0.3"), &far)
        .env("NODENAME", "far")
        .with("ipam", far_ipam(&tree))
        .add()
        .ok();
    dead.crash();
    support::sh("rm /var/lib/cni/railyard/ipam/attached/*");
    uninstall("").exits(1, &["still holds", &live.name]);
    uninstall("").exits(1, &["still attached", &live.name]);
    world
        .ipam(&only("10.1.0.2"), &live)
        .ifname("net2")
        .add()
        .ok();
    live.crash();
    uninstall("--dry-run").exits(0, &["railyard.kubeconfig", "removed (dry run)"]);
    assert_eq!(
        (
            world.cluster.leases().len(),
            files_under(&world.bin_dir()).len()
        ),
        (3, 6)
    );

    for _again in 0..2 {
        uninstall("").exits(0, &[]);
        assert_eq!(
            (world.cluster.holders(), labels()),
            (vec![holder(&far)], json!({"rack": "7"}))
        );
        assert!(files_under(&world.bin_dir()) == [sbr.as_path()] && is_upstreams(&sbr));
        let mut left = files_under(&tree.path("run"));
        left.sort();
        assert_eq!(
            left,
            [others[0], "run/devices.json", others[1]].map(|file| tree.path(file))
        );
        for directory in [
            "/etc/cni/net.d/railyard.d",
            "/var/lib/cni/railyard",
            "/var/log/railyard",
        ] {
            assert!(
                !Path::new(directory).exists(),
                "{directory} has {:?}",
                files_under(directory.as_ref())
            );
        }
    }
}

/// The IPAM config of another node, whose files are apart from this node's.
fn far_ipam(tree: &Tree) -> serde_json::Value {
    support::rig::merged(
        only("10.1.0.3")["ipam"].take(),
        &json!({"dataDir": tree.data_dir()}),
    )
}
