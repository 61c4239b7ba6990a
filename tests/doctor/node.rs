//! `railyard doctor` on a node, with each thing broken in turn.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::SystemTime;

use kube::Api;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, PostParams};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use support::host::{self, PfAddresses, SpareRail, Vf};
use support::operator::{Deployment, NODE, PLUGIN_KUBECONFIG, Run, railyard};
use support::{Findings, Process, sh, wait_until};

use crate::rig::{Guest, in_agents_container, network, network_on_files};

/// The node, checked for one network on the file store, so that no credential is needed.
pub fn doctor_for(network: &Value, arguments: &str) -> Findings {
    fs::write("/run/doctor.conflist", network.to_string()).unwrap();
    Findings::from_command(
        railyard(&format!("doctor --config /run/doctor.conflist {arguments}"))
            .env("NODENAME", NODE),
    )
}

pub fn doctor(arguments: &str) -> Findings {
    doctor_for(&network_on_files(), arguments)
}

fn apply_nad(deployment: &Deployment, config: &Value) -> Api<DynamicObject> {
    deployment.define(
        "k8s.cni.cncf.io/v1",
        "NetworkAttachmentDefinition",
        "network-attachment-definitions",
    );
    let resource = ApiResource::from_gvk_with_plural(
        &GroupVersionKind::gvk("k8s.cni.cncf.io", "v1", "NetworkAttachmentDefinition"),
        "network-attachment-definitions",
    );
    let api = Api::namespaced_with(
        deployment.cluster.client.clone(),
        &deployment.cluster.namespace,
        &resource,
    );
    let mut nad = DynamicObject::new("rails", &resource)
        .data(json!({"spec": {"config": config.to_string()}}));
    nad.metadata.annotations = Some(
        [(
            "k8s.v1.cni.cncf.io/resourceName".into(),
            "example.com/rail".into(),
        )]
        .into(),
    );
    deployment
        .cluster
        .block_on(api.create(&PostParams::default(), &nad))
        .unwrap();
    api
}

#[test]
fn a_healthy_node_has_no_fault_seen_from_its_agents_container() {
    let (_pfs, deployment) = (PfAddresses::add(), Deployment::installed());
    let nads = apply_nad(&deployment, &network());
    let findings = Findings::from_command(&mut in_agents_container(
        "doctor",
        &deployment.agent_kubeconfig(),
    ));
    deployment
        .cluster
        .block_on(nads.delete("rails", &DeleteParams::default()))
        .unwrap();
    findings
        .only(&[])
        .has("ok node rdma-mode", &["exclusive"])
        .has("note node memlock", &["hostPID"]);
    findings
        .has("ok node credential", &[PLUGIN_KUBECONFIG])
        .has("ok node expiry", &["lasts until"]);
    for (pf, tor) in [
        ("rail0", "192.168.8.0/24 of ToR tor-a"),
        ("rail1", "192.168.9.0/24 of ToR tor-b"),
    ] {
        findings.has(&format!("ok {pf} tor"), &["/rails", tor, "222 of 222"]);
        for (check, part) in [
            ("sr-iov", "up to 7"),
            ("vfs", "4 VFs"),
            ("guid", "4"),
            ("carrier", "up"),
            ("mtu", "1500"),
        ] {
            findings.has(&format!("ok {pf} {check}"), &[part]);
        }
    }
}

/// A token that says when it was issued and when it expires, in seconds from now. No server accepts it.
fn dated_token(issued: i64, expires: i64) -> String {
    let now = i64::try_from(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()).unwrap();
    let claims = json!({"iat": now + issued, "exp": now + expires});
    format!(
        "x.{}.x",
        sh(&format!("printf %s '{claims}' | basenc --base64url -w 0")).trim_end_matches('=')
    )
}

#[test]
fn each_fault_of_the_credential_is_named() {
    let (_pfs, deployment) = (PfAddresses::add(), Deployment::installed());
    let mut kubeconfig: Value =
        serde_json::from_slice(&fs::read(PLUGIN_KUBECONFIG).unwrap()).unwrap();
    let mut with_token = |token: String| {
        kubeconfig["users"][0]["user"]["token"] = token.into();
        fs::write(PLUGIN_KUBECONFIG, kubeconfig.to_string()).unwrap();
        doctor_for(&network(), "")
    };
    with_token(dated_token(-7200, -60))
        .only(&["fault node credential", "fault node expiry"])
        .has(
            "fault node credential",
            &["401", PLUGIN_KUBECONFIG, "railyard install"],
        )
        .has("fault node expiry", &["expired at", "agent"]);
    with_token(dated_token(-7200, 3600)).has("warning node expiry", &["overdue", "agent"]);

    let metadata = json!({"name": "no-rights", "namespace": deployment.cluster.namespace});
    deployment
        .apply_object(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    fs::set_permissions(PLUGIN_KUBECONFIG, Permissions::from_mode(0o644)).unwrap();
    with_token(deployment.token_of("no-rights"))
        .only(&["fault node credential", "warning node credential"])
        .has(
            "fault node credential",
            &["get, list, create, update, delete", "RoleBinding"],
        )
        .has("warning node credential", &["644", "chmod 600"]);

    fs::remove_file(PLUGIN_KUBECONFIG).unwrap();
    doctor_for(&network(), "")
        .only(&["fault node credential"])
        .has("fault node credential", &["missing", "install"]);
}

#[test]
fn a_missing_connection_manager_is_named() {
    let _pfs = PfAddresses::add();
    sh("exec rmmod rdma_ucm");
    let findings = doctor("");
    sh("exec modprobe rdma_ucm");
    findings
        .only(&["warning node rdma-cm"])
        .has("warning node rdma-cm", &["modprobe rdma_ucm"]);
}

#[test]
fn the_memory_lock_limit_is_the_container_runtimes_and_not_the_doctors_own() {
    let _pfs = PfAddresses::add();
    // The process is stopped at once: only its name and its limits matter.
    let runtime = Process(
        Command::new("containerd")
            .args(["--config", "/dev/null"])
            .spawn()
            .unwrap(),
    );
    let id = runtime.0.id();
    kill(Pid::from_raw(id.try_into().unwrap()), Signal::SIGSTOP).unwrap();
    sh(&format!("exec prlimit --pid {id} --memlock=65536"));
    doctor("")
        .only(&["warning node memlock"])
        .has("warning node memlock", &["64 KiB", "LimitMEMLOCK=infinity"]);
    sh(&format!("exec prlimit --pid {id} --memlock=unlimited"));
    doctor("").only(&[]).has("ok node memlock", &["containerd"]);
}

#[test]
fn a_pf_with_no_tor_or_two_is_a_fault_and_a_network_of_another_rail_is_not() {
    doctor("")
        .only(&["fault rail0 tor", "fault rail1 tor"])
        .has("fault rail0 tor", &["no ToR matches", "tor-a"]);

    let (_pfs, mut network) = (PfAddresses::add(), network_on_files());
    let mut of_rail0 = network.clone();
    of_rail0["name"] = "first".into();
    of_rail0["plugins"][0]["ipam"]["tors"]
        .as_array_mut()
        .unwrap()
        .pop();
    fs::write("/run/first.conflist", of_rail0.to_string()).unwrap();
    let duplicate = json!({"name": "twin", "range": "10.1.0.0/24", "pfs": ["rail0"]});
    network["plugins"][0]["ipam"]["tors"]
        .as_array_mut()
        .unwrap()
        .push(duplicate);
    doctor_for(&network, "--config /run/first.conflist")
        .only(&["fault rail0 tor"])
        .has("fault rail0 tor", &["rails: more than one ToR", "twin"])
        .has("ok rail0 tor", &["first: ", "tor-a"]);
}

#[test]
fn a_vf_without_a_driver_or_above_its_pfs_mtu_or_of_a_dead_pod_is_named() {
    let (_pfs, mut guest) = (PfAddresses::add(), Guest::create());
    let (unbound, held) = (Vf::new(0, 1), Vf::new(0, 3));
    guest.attach(&network_on_files(), "net1", &held);
    guest.pod.netns.destroy();
    wait_until("the namespace is dead", || held.rdma_device().is_some());
    host::unbind(&unbound);
    sh("exec ip link set rail0v2 mtu 2000");
    let findings = doctor("");
    Run::from_command(&mut railyard("prepare --pf rail1 --dry-run")).exits(3, &["uverbs1 is free"]);
    sh("exec ip link set rail0v2 mtu 1500");
    host::bind(&unbound);

    let journal = format!("warning {} journal", held.address);
    findings
        .only(&[
            "fault rail0 vfs",
            "fault rail0 mtu",
            "warning node uverbs",
            &journal,
        ])
        .has(&journal, &[&guest.pod.name, "railyard sweep"]);
    findings.has(
        "fault rail0 vfs",
        &[&unbound.address, "no driver", "drivers_probe"],
    );
    findings.has(
        "fault rail0 mtu",
        &["rail0v2 has MTU 2000", "ip link set rail0 mtu 2000"],
    );
}

#[test]
fn a_rail_that_is_down_or_has_no_vfs_or_no_sriov_is_named() {
    let (_spare, _pfs, mut guest) = (SpareRail, PfAddresses::add(), Guest::create());
    guest.attach(&network_on_files(), "net1", &Vf::new(1, 0));
    sh("ip link set rail1 down; ip link set rail1 mtu 9000");
    doctor("")
        .only(&["fault rail1 carrier", "warning node mtu"])
        .has("fault rail1 carrier", &["ip link set rail1 up"])
        .has("warning node mtu", &["rail0 has 1500, rail1 has 9000"]);
    guest.doctor().has("fault net1 pf", &["rail1 is down"]);
    drop(guest);

    fs::write("/sys/class/net/rail1/device/sriov_numvfs", "0").unwrap();
    doctor("").only(&[]).has("note rail1 vfs", &["no VFs"]);
    let without_sriov = sh("basename $(readlink -f /sys/class/net/mgmt/device/..)");
    doctor(&format!("--pf rail1,{without_sriov}"))
        .has(
            "fault rail1 vfs",
            &["no VFs", "railyard prepare --pf rail1 --vfs"],
        )
        .has(&format!("fault {without_sriov} sr-iov"), &["BIOS"]);
    Run::from_command(&mut railyard("doctor --pf rail9")).exits(1, &["rail9", "rail0, rail1"]);
}
