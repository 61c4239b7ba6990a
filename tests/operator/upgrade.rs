//! Upgrading from an earlier commit while pods hold addresses. The tests play the DaemonSet's part.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use support::operator::{Deployment, NODE, PLUGIN_KUBECONFIG, Run};
use support::{Confinement, Daemon, Invocation, Pod, lab, sh, try_sh, wait_until};

use crate::leases::reserved::reserving;
use crate::leases::world::{World, only};
use crate::network;

#[test]
fn a_node_keeps_its_leases_through_the_upgrade_and_is_then_confined_and_its_old_token_can_be_revoked()
 {
    let old = lab::require("LAB_OLD_EXECUTABLES", "an earlier commit's executables");
    let (deployment, _confinement) = (Deployment::without_chart(), Confinement::left_to_helm());
    let (namespace, pods) = (
        &deployment.cluster.namespace,
        [(); 3].map(|()| Pod::create()),
    );
    deployment
        .apply_object(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}}));
    sh(&format!(
        "helm install railyard {old}/chart -n {namespace} --set image.tag=1"
    ));
    deployment.set_agent_token(&deployment.agent_token_on(NODE));
    let mut install = Command::new(Path::new(&old).join("railyard"));
    install
        .args([
            "install",
            "--node",
            NODE,
            "--namespace",
            namespace,
            "--bin-dir",
        ])
        .arg(deployment.bin_dir())
        .env("KUBECONFIG", deployment.agent_kubeconfig());
    wait_until("the old release is installed", || {
        Run::from_command(&mut install).status == 0
    });
    let [kept, ended, started] = pods.each_ref().map(|pod| {
        deployment
            .plugin("ipam-whereabouts-rs", &network("10.1.0.0/24"))
            .pod(pod)
    });
    let result = kept.add().ok();
    ended.add().ok();
    let old_kubeconfig = deployment.bin_dir().join("old.kubeconfig");
    fs::copy(PLUGIN_KUBECONFIG, &old_kubeconfig).unwrap();
    let delete_with_old_token = || {
        let name = support::rig::address_in(&result);
        try_sh(&format!(
            "kubectl --kubeconfig {old_kubeconfig:?} delete lease {name} --dry-run=server"
        ))
    };

    let upgrade = || {
        sh(&format!(
            "helm upgrade railyard {:?} -n {namespace} --reuse-values --set image.tag=2",
            lab::repository("deploy/chart")
        ))
    };
    upgrade();
    Confinement::wait_until_in_force(&deployment);
    let controller = sh(&format!(
        "kubectl -n {namespace} get deployment railyard-controller -o yaml"
    ));
    assert!(
        controller.contains("nvidia.com/gpu") && controller.contains("512Mi"),
        "{controller}"
    );
    // The node's turn has not come.
    started.add().ok();
    ended.del().ok();
    delete_with_old_token().unwrap();

    deployment.on_node("install").exits(0, &[]);
    let add_as_another_node = kept
        .clone()
        .env("CNI_CONTAINERID", "impostor")
        .env("NODENAME", "other");
    add_as_another_node
        .add()
        .refused(11, &["only under that name"]);
    add_as_another_node.del().ok();

    sh(&format!(
        "kubectl -n {namespace} delete serviceaccount railyard-plugins"
    ));
    upgrade();
    wait_until("the old token is revoked", || {
        delete_with_old_token().is_err()
    });
    deployment.on_node("install").exits(0, &[]);

    let controller = deployment.start_controller("");
    controller.wait_until_ready();
    assert_eq!(deployment.indexed_nodes(), [NODE]);
    kept.check(&result).ok();
    kept.del().ok();
    started.del().ok();
    assert_eq!(deployment.cluster.leases(), []);
    sh(&format!(
        "helm uninstall railyard -n {namespace}; kubectl delete node {NODE}"
    ));
}

#[test]
fn the_earlier_executables_neither_free_a_devices_address_nor_give_it_out() {
    let old = lab::require("LAB_OLD_EXECUTABLES", "an earlier commit's executables");
    let (world, [dead, other]) = (World::create(), [(); 2].map(|()| Pod::create()));
    world.ipam(&reserving("10.1.0.1"), &dead).add().ok();
    dead.crash();
    let before = world.cluster.leases();
    let old_ipam = |pod: &Pod| {
        Invocation::for_program(
            Path::new(&old).join("ipam-whereabouts-rs"),
            &only("10.1.0.1"),
        )
        .pod(pod)
    };
    let old_railyard = |arguments: &str| {
        let mut command = Command::new(Path::new(&old).join("railyard"));
        command
            .args(arguments.split(' '))
            .args(["-n", &world.cluster.namespace])
            .env("NODE_NAME", NODE)
            .env("KUBECONFIG", world.cluster.kubeconfig());
        command
    };

    for node in [NODE, "other"] {
        old_ipam(&other)
            .env("NODENAME", node)
            .add()
            .refused(110, &["unknown format"]);
    }
    for _with_and_without_its_record in 0..2 {
        old_ipam(&dead).del().ok();
    }
    old_ipam(&dead)
        .with("cniVersion", json!("1.1.0"))
        .with_none_valid()
        .run("GC")
        .ok();
    // The cluster's sweep would now free any other Lease at once.
    world.set_out_of_service(NODE, true);
    for arguments in [
        "sweep --grace 0s",
        "ip release --node lab --yes",
        "ip unexclude 10.1.0.1",
    ] {
        Run::from_command(&mut old_railyard(arguments)).exits(0, &[]);
    }
    let agent = Daemon::start(old_railyard(
        "agent --port 0 --interval 200ms --no-device-plugin --grace 0s",
    ));
    wait_until(
        "the earlier agent has swept the node and the cluster",
        || {
            ["node-sweep", "cluster-sweep"]
                .iter()
                .all(|task| agent.runs(task, "ok") > 5.0)
        },
    );
    let mut after = world.cluster.leases();
    after.retain(|lease| lease.metadata.name.as_deref() == Some("10.1.0.1"));
    assert_eq!(after, before);
}
