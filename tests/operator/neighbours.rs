//! Beside other installers, whereabouts' files, and runtimes that look elsewhere.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use support::operator::{Deployment, PLUGIN_KUBECONFIG};
use support::{Cluster, Pod, lab, sh, wait_until};

use crate::network;

const NAMES: [&str; 3] = ["sriov", "ib-sriov", "rdma"];

fn is_copy_of(path: &Path, original: &Path) -> bool {
    fs::read(path).ok() == fs::read(original).ok()
}

#[test]
fn another_installers_cp_reaches_one_name_only_and_the_agent_puts_that_back() {
    let deployment = Deployment::apply();
    let (bin, ours, theirs) = (
        deployment.bin_dir(),
        lab::executable("cni-sriov-rdma"),
        lab::upstream("ptp"),
    );
    deployment
        .on_node(&format!("install --upstream-names {}", NAMES.join(",")))
        .exits(0, &[]);
    let overwrite = |name: &str| {
        sh(&format!(
            "cp -f {} {}",
            theirs.display(),
            bin.join(name).display()
        ))
    };
    overwrite("sriov");
    assert!(
        ["ib-sriov", "rdma", "cni-sriov-rdma"]
            .iter()
            .all(|name| is_copy_of(&bin.join(name), &ours))
    );

    let agent = deployment.start_agent("--no-device-plugin");
    agent.wait_until_ready();
    assert!(
        is_copy_of(&bin.join("sriov"), &ours) && is_copy_of(&bin.join("sriov.upstream"), &theirs)
    );
    _ = ["rdma", "cni-sriov-rdma"].map(overwrite);
    fs::remove_file(bin.join("ib-sriov")).unwrap();
    wait_until("all are back", || {
        NAMES
            .iter()
            .chain(&["cni-sriov-rdma"])
            .all(|name| is_copy_of(&bin.join(name), &ours))
    });

    // The directory turns read-only behind a file that is wrong.
    sh(&format!(
        "cd {}; mkdir ../next; cp * ../next; : >../next/rdma; mount -o bind,ro ../next .",
        bin.display()
    ));
    wait_until("the agent is unready", || {
        agent.get("/readyz").1.contains("cannot repair")
    });
    sh(&format!("umount --lazy {}", bin.display()));
    agent.wait_until_ready();
}

#[test]
fn a_link_of_an_earlier_release_becomes_a_copy_that_later_installs_keep_current() {
    let (deployment, newer) = (Deployment::installed(), tempfile::tempdir().unwrap());
    let sbr = deployment.bin_dir().join("sbr");
    std::os::unix::fs::symlink("cni-sbr", &sbr).unwrap();
    sh(&format!(
        "cp {}/*-* {1}; echo newer >>{1}/cni-sbr",
        deployment.bin_dir().display(),
        newer.path().display()
    ));
    deployment
        .on_node(&format!("install --from {}", newer.path().display()))
        .exits(0, &[]);
    assert!(!sbr.is_symlink() && is_copy_of(&sbr, &newer.path().join("cni-sbr")));
    assert!(!sbr.with_extension("upstream").exists());
}

#[test]
fn an_agent_whose_directory_the_runtime_does_not_use_is_unready_and_names_the_right_one() {
    let (deployment, directory) = (Deployment::installed(), tempfile::tempdir().unwrap());
    // A process of that name with a config stands in for the runtime. The `cluster` suite has the real one.
    let [runtime, config] = ["containerd", "config.toml"].map(|name| directory.path().join(name));
    fs::copy("/bin/dash", &runtime).unwrap();
    let configure = |text: &str| {
        fs::write(
            &config,
            format!("[plugins.'io.containerd.cri.v1.runtime'.cni]\n{text}"),
        )
        .unwrap()
    };
    configure("bin_dir = '/var/lib/rancher/k3s/data/cni'");
    let mut command = Command::new(runtime);
    let mut runtime = command
        .args(["-s", "--", "--config"])
        .arg(&config)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();

    let agent = deployment.start_agent("--no-device-plugin");
    wait_until("the agent says why", || {
        ["/var/lib/rancher/k3s/data/cni", "binDir"]
            .iter()
            .all(|part| agent.get("/readyz").1.contains(part))
    });
    configure(&format!(
        "bin_dirs = ['/opt/other', {:?}]",
        deployment.bin_dir()
    ));
    agent.wait_until_ready();
    runtime.wait().unwrap();
}

#[test]
fn a_range_that_the_real_whereabouts_serves_is_refused_for_as_long_as_it_does() {
    let (deployment, pod) = (Deployment::installed(), Pod::create());
    let mut theirs = as_whereabouts(&json!({"range": "10.77.0.0/24", "range_end": "10.77.0.99"}));
    theirs["type"] = json!("sriov");
    deployment
        .apply_nad(&json!({"metadata": {"name": "old"}, "spec": {"config": theirs.to_string()}}));
    let real = deployment.bin_dir().join("whereabouts");
    fs::copy(lab::upstream("host-local"), &real).unwrap();
    let _agent = deployment.start_agent("--no-device-plugin");
    let add = |keys: Value| {
        let mut config = network("10.77.0.0/24");
        config["ipam"] = support::rig::merged(config["ipam"].take(), &keys);
        let call = deployment.plugin("ipam-whereabouts-rs", &config).pod(&pod);
        let reply = call.add();
        call.del().ok();
        reply
    };
    wait_until("the agent has noted the range", || {
        !add(json!({})).succeeded
    });
    add(json!({})).refused(7, &["10.77.0.99", "/old", "railyard migrate"]);
    add(json!({"range_start": "10.77.0.100"})).ok();
    add(json!({"network_name": "other"})).ok();
    fs::copy(lab::executable("ipam-whereabouts-rs"), &real).unwrap();
    wait_until("the range is Railyard's", || add(json!({})).succeeded);
    let kubectl = format!(
        "kubectl --kubeconfig {}",
        deployment.cluster.kubeconfig().display()
    );
    sh(&format!(
        "exec {kubectl} -n {} delete network-attachment-definitions old",
        deployment.cluster.namespace
    ));
}

fn as_whereabouts(keys: &Value) -> Value {
    let mut config = network("10.1.0.0/24");
    config["ipam"] = support::rig::merged(config["ipam"].take(), keys);
    config["ipam"]["type"] = json!("whereabouts");
    config
}

#[test]
fn as_whereabouts_its_flat_file_gives_defaults_and_never_the_kubeconfig() {
    let (deployment, elsewhere, pod) = (Deployment::installed(), Cluster::create(), Pod::create());
    let leftover = Path::new("/etc/cni/net.d/whereabouts.d/whereabouts.conf");
    fs::create_dir_all(leftover.parent().unwrap()).unwrap();
    let keys =
        json!({"kubernetes": {"kubeconfig": elsewhere.kubeconfig()}, "gateway": "10.1.0.254"});
    fs::write(leftover, keys.to_string()).unwrap();
    let reply = support::Invocation::new("whereabouts", &as_whereabouts(&json!({})))
        .pod(&pod)
        .add();
    fs::remove_file(leftover).unwrap();
    assert_eq!(reply.ok()["ips"][0]["gateway"], "10.1.0.254");
    assert_eq!(
        (
            deployment.cluster.holders().len(),
            elsewhere.holders().len()
        ),
        (1, 0)
    );
}

#[test]
fn a_kubeconfig_of_another_namespace_is_refused_by_whatever_way_unless_the_config_names_that_namespace()
 {
    let (deployment, elsewhere, pod) = (Deployment::installed(), Cluster::create(), Pod::create());
    let (foreign, flat_file) = (
        json!({"kubeconfig": elsewhere.kubeconfig()}),
        tempfile::NamedTempFile::new().unwrap(),
    );
    fs::write(&flat_file, json!({"kubernetes": foreign}).to_string()).unwrap();
    let call =
        |keys: Value| support::Invocation::new("whereabouts", &as_whereabouts(&keys)).pod(&pod);
    let parts = [
        &*elsewhere.namespace,
        &deployment.cluster.namespace,
        "ipam.kubernetes.namespace",
    ];
    call(json!({"kubernetes": foreign}))
        .add()
        .refused(7, &parts);
    call(json!({"configuration_path": flat_file.path()}))
        .add()
        .refused(7, &parts);
    call(json!({"kubernetes": {"namespace": "other"}}))
        .add()
        .refused(7, &["other", "agree"]);
    assert_eq!(elsewhere.holders().len(), 0);

    call(json!({"configuration_path": flat_file.path(), "kubernetes": {"namespace": elsewhere.namespace}})).add().ok();
    call(json!({"kubernetes": {"kubeconfig": deployment.cluster.kubeconfig()}}))
        .ifname("net2")
        .add()
        .ok();
    assert_eq!(
        (
            deployment.cluster.holders().len(),
            elsewhere.holders().len()
        ),
        (1, 1)
    );
    assert!(Path::new(PLUGIN_KUBECONFIG).exists());
}
