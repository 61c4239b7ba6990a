//! `railyard install`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::{Value, json};
use support::operator::{Deployment, PLUGIN_KUBECONFIG, Run, railyard};
use support::{Pod, lab};

use crate::network;

const PLUGINS: [&str; 3] = ["cni-sbr", "cni-sriov-rdma", "ipam-whereabouts-rs"];

fn names_in(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(directory)
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn the_installed_plugins_work_under_their_own_token_alone() {
    let (deployment, pod) = (Deployment::installed(), Pod::create());
    assert_eq!(names_in(&deployment.bin_dir()), PLUGINS);
    assert_eq!(
        fs::metadata(PLUGIN_KUBECONFIG)
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );

    let mut config = network("10.1.0.0/24");
    config["cniVersion"] = json!("1.1.0");
    let ipam = deployment.plugin("ipam-whereabouts-rs", &config).pod(&pod);
    let result = ipam.add().ok();
    assert_eq!(ipam.add().ok(), result);
    ipam.check(&result).ok();
    ipam.run("STATUS").ok();
    assert!(
        json!(deployment.cluster.leases()[0].metadata.annotations)
            .to_string()
            .contains("\"lab\"")
    );
    ipam.del().ok();
    ipam.add().ok();
    ipam.with_none_valid().run("GC").ok();
    assert_eq!(deployment.cluster.holders(), [""; 0]);
}

#[test]
fn what_whereabouts_left_on_a_node_does_not_lead_our_ipam_to_another_namespace() {
    let (deployment, elsewhere, pod) = (
        Deployment::installed(),
        support::Cluster::create(),
        Pod::create(),
    );
    let leftover = Path::new("/etc/cni/net.d/whereabouts.d/whereabouts.conf");
    fs::create_dir_all(leftover.parent().unwrap()).unwrap();
    fs::write(
        leftover,
        json!({"kubernetes": {"kubeconfig": elsewhere.kubeconfig()}}).to_string(),
    )
    .unwrap();
    let reply = deployment
        .plugin("ipam-whereabouts-rs", &network("10.1.0.0/24"))
        .pod(&pod)
        .add();
    fs::remove_file(leftover).unwrap();
    reply.ok();
    assert_eq!(
        (
            deployment.cluster.holders().len(),
            elsewhere.holders().len()
        ),
        (1, 0)
    );
}

#[test]
fn a_dry_run_and_a_failed_run_change_nothing() {
    let deployment = Deployment::apply();
    let steps = deployment.on_node("install --dry-run -o json").json(0);
    assert!(
        steps
            .as_array()
            .unwrap()
            .contains(&json!({"path": PLUGIN_KUBECONFIG, "action": "created"})),
        "{steps}"
    );
    deployment
        .on_node("install --from /nonexistent")
        .exits(1, &["/nonexistent/ipam-whereabouts-rs", "--from"]);
    deployment
        .on_node("install --service-account absent")
        .exits(1, &["absent", "Helm chart"]);
    assert!(!deployment.bin_dir().exists() && !Path::new(PLUGIN_KUBECONFIG).exists());
}

#[test]
fn upstream_names_are_made_only_on_request_and_keep_what_they_replace() {
    let directory = tempfile::tempdir().unwrap();
    let install = |more: &str| {
        Run::from_command(
            railyard(&format!("install --no-cluster {more} --bin-dir")).arg(directory.path()),
        )
    };
    fs::copy(lab::upstream("sbr"), directory.path().join("sbr")).unwrap();
    install("").exits(0, &["created"]);
    assert!(!directory.path().join("sbr.upstream").exists());

    install("--upstream-names sbr,SRIOV").exits(0, &["replaced"]);
    assert!(
        fs::read(directory.path().join("sbr")).unwrap()
            == fs::read(lab::executable("cni-sbr")).unwrap()
    );
    let again = install("--upstream-names sbr,sriov -o json").json(0);
    assert!(
        again
            .as_array()
            .unwrap()
            .iter()
            .all(|step| step["action"] == "unchanged"),
        "{again}"
    );
    assert_eq!(
        names_in(directory.path()),
        [&PLUGINS[..], &["sbr", "sbr.upstream", "sriov"]].concat()
    );
    assert!(
        fs::read(directory.path().join("sbr.upstream")).unwrap()
            == fs::read(lab::upstream("sbr")).unwrap()
    );
}

#[test]
fn pods_start_while_the_plugins_and_their_token_are_replaced() {
    let (deployment, pod, newer) = (
        Deployment::installed(),
        Pod::create(),
        tempfile::tempdir().unwrap(),
    );
    for name in PLUGINS {
        fs::write(
            newer.path().join(name),
            [fs::read(lab::executable(name)).unwrap(), b"newer".into()].concat(),
        )
        .unwrap();
    }
    let ipam = deployment
        .plugin("ipam-whereabouts-rs", &network("10.1.0.0/24"))
        .pod(&pod);
    let inode = || {
        deployment
            .bin_dir()
            .join("ipam-whereabouts-rs")
            .metadata()
            .unwrap()
            .ino()
    };
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..2000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                ipam.add().ok();
                ipam.del().ok();
            }
        });
        for from in [newer.path(), &lab::executable("")].repeat(3) {
            let before = inode();
            deployment
                .on_node(&format!("install --from {}", from.display()))
                .exits(0, &[]);
            assert_ne!(inode(), before);
        }
        is_done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn a_cluster_reached_over_ipv6_is_reached_so_by_the_plugins() {
    let (deployment, pod) = (Deployment::apply(), Pod::create());
    let relay = TcpListener::bind("[::1]:0").unwrap();
    let server = format!("https://{}", relay.local_addr().unwrap());
    thread::spawn(move || support::relay(&relay, "127.0.0.1:6443"));
    let kubeconfig = fs::read_to_string(deployment.agent_kubeconfig()).unwrap();
    let kubeconfig = kubeconfig.replace(
        "\"https://127.0.0.1:6443\"",
        &format!("\"{server}\", tls-server-name: kubernetes"),
    );
    fs::write(deployment.agent_kubeconfig(), kubeconfig).unwrap();

    deployment.on_node("install").exits(0, &[]);
    let written: Value = serde_json::from_slice(&fs::read(PLUGIN_KUBECONFIG).unwrap()).unwrap();
    assert_eq!(written["clusters"][0]["cluster"]["server"], server);
    deployment
        .plugin("ipam-whereabouts-rs", &network("fd00:1::/64"))
        .pod(&pod)
        .add()
        .ok();
}
