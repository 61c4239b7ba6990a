//! `helm upgrade` from an earlier commit's chart, while pods hold addresses. The test plays the DaemonSet's part.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use support::operator::{Deployment, NODE, PLUGIN_KUBECONFIG, Run};
use support::{Confinement, Pod, lab, sh, try_sh, wait_until};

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
