//! A sweep that runs as the chart's agent does: with a root of its own, a new sysfs, and a few of the host's directories.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use support::host::{Vf, snapshot};
use support::operator::{Deployment, Run};
use support::rig::{bury, files_under, merged};
use support::{Cluster, Invocation, Pod, lab, sh, wrapped};

const CONTAINER: &str = r#"root=$(mktemp -d); mount -t tmpfs none $root; mkdir $root/proc $root/sys
    mount -t proc proc $root/proc; mount -t sysfs sys $root/sys; cp "$1" $root/railyard; shift
    for directory in $SHARED; do mkdir -p $directory $root$directory; mount --rbind $directory $root$directory; done
    exec chroot $root /railyard "$@""#;

/// Without `hostPID` it cannot see the host's root.
fn sweep_in_container(deployment: &Deployment, has_host_pid: bool) -> Run {
    let own_pids: &[&str] = if has_host_pid {
        &[]
    } else {
        &["--pid", "--fork"]
    };
    let wrapper = [
        &["unshare", "--mount"],
        own_pids,
        &["sh", "-ec", CONTAINER, "sh"],
    ]
    .concat();
    let mut command = wrapped(&wrapper, &deployment.node_command("sweep --only node"));
    let own = deployment.bin_dir().with_file_name("");
    Run::from_command(command.env(
        "SHARED",
        format!(
            "{} /etc/cni /var/lib/cni /run/railyard /run/netns /dev",
            own.display()
        ),
    ))
}

fn attach_and_die(deployment: &Deployment, vf: &Vf, keys: &Value) {
    let (pod, config) = (
        Pod::create(),
        merged(
            json!({"cniVersion": "1.0.0", "name": "a", "deviceID": vf.address}),
            keys,
        ),
    );
    deployment
        .plugin("cni-sriov-rdma", &config)
        .pod(&pod)
        .add()
        .ok();
    bury(&pod, &[vf]);
    pod.netns.destroy();
}

#[test]
fn it_restores_rdma_cms_defaults_and_runs_an_ipam_that_needs_the_hosts_files() {
    let (deployment, before, store) = (
        Deployment::installed(),
        snapshot(),
        tempfile::tempdir().unwrap(),
    );
    let script = deployment.bin_dir().join("scripted");
    fs::write(
        &script,
        format!("#!/bin/sh\nexec {:?}\n", lab::upstream("host-local")),
    )
    .unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    let ipam = json!({"type": "scripted", "subnet": "10.40.4.0/24", "dataDir": store.path()});
    let held = || {
        files_under(store.path())
            .iter()
            .filter(|file| file.to_string_lossy().contains("10.40.4."))
            .count()
    };
    attach_and_die(
        &deployment,
        &Vf::new(0, 0),
        &json!({"ipam": ipam, "rdma": {"tos": 106}}),
    );
    assert_eq!(held(), 1);
    sweep_in_container(&deployment, true).exits(0, &["restored"]);
    assert_eq!(
        (
            snapshot(),
            held(),
            sh("find /var/lib/cni/railyard/vf -type f")
        ),
        (before, 0, String::new())
    );
}

#[test]
fn a_record_whose_kubeconfig_is_out_of_sight_stays_until_its_lease_is_freed() {
    let (deployment, elsewhere, pod) = (Deployment::installed(), Cluster::create(), Pod::create());
    let kubernetes =
        json!({"kubeconfig": elsewhere.kubeconfig(), "namespace": elsewhere.namespace});
    let ipam = json!({"type": "ipam-whereabouts-rs", "range": "10.40.5.0/24"});
    let config = json!({"cniVersion": "1.0.0", "name": "b", "ipam": merged(ipam.clone(), &json!({"kubernetes": kubernetes}))});
    let of_b = Invocation::new("ipam-whereabouts-rs", &config).pod(&pod);
    attach_and_die(&deployment, &Vf::new(0, 1), &json!({"ipam": ipam}));
    of_b.add().ok();
    let kubeconfig = fs::read_to_string(elsewhere.kubeconfig()).unwrap();
    fs::write(
        elsewhere.kubeconfig(),
        kubeconfig.replace("token: ", "token: dead"),
    )
    .unwrap();
    of_b.del().refused(11, &["401"]);
    fs::write(elsewhere.kubeconfig(), kubeconfig).unwrap();

    sweep_in_container(&deployment, false).exits(0, &["restored"]);
    assert_eq!(
        (
            deployment.cluster.holders().len(),
            elsewhere.holders().len()
        ),
        (0, 1)
    );
    deployment.on_node("sweep --only node").exits(0, &[]);
    assert_eq!(elsewhere.holders().len(), 0);
}
