//! `railyard env` inside a pod, on GID tables that have both versions of RoCE.

use std::process::Command;

use serde_json::{Value, json};
use support::host::{self, PfAddresses, Vf};
use support::operator::{NODE, Run, railyard};
use support::rig::SharedRdma;
use support::{Cluster, Findings, Invocation, lab, sh, wait_until};

use crate::node::{doctor, doctor_for};
use crate::rig::{Guest, network_on_files};

/// As a container without any capability runs it.
fn env(guest: &Guest, arguments: &str) -> Run {
    env_with_files(guest, &["$(seq -f uverbs%g 0 7)"], arguments)
}

/// The same, with only these files in /dev/infiniband.
fn env_with_files(guest: &Guest, files: &[&str], arguments: &str) -> Run {
    let script = format!(
        "mount -t tmpfs none /dev/infiniband; cd /dev/infiniband; touch rdma_cm {}; exec \"$@\"",
        files.join(" ")
    );
    let mut command = Command::new("ip");
    // An image, or a launcher, may have set an index of its own.
    command.env("NCCL_IB_GID_INDEX", "9");
    command.args([
        "netns",
        "exec",
        guest.pod.netns.name(),
        "sh",
        "-ec",
        &script,
        "sh",
        "setpriv",
        "--bounding-set=-all",
    ]);
    Run::from_command(
        command
            .arg(lab::executable("railyard"))
            .arg("env")
            .args(arguments.split_whitespace()),
    )
}

#[test]
fn a_container_that_has_a_rail_and_not_its_file_starts_no_job() {
    let (_pfs, mut guest) = (PfAddresses::add(), Guest::create());
    guest.attach(&network_on_files(), "net1", &Vf::new(0, 0));
    let printed = env_with_files(&guest, &[], "-- echo started")
        .exits(1, &["no file in /dev/infiniband", "net1", "isRdma"]);
    assert_eq!(printed, "");
    assert_eq!(env(&guest, "-- echo started").exits(0, &[]), "started\n");
}

#[test]
fn rails_are_published_in_interface_order_and_differing_indexes_are_said() {
    let (_pfs, mut guest, mut network) = (PfAddresses::add(), Guest::create(), network_on_files());
    let vfs = [Vf::new(0, 0), Vf::new(1, 0)];
    let [tenth, second] = vfs.each_ref().map(|vf| vf.rdma_device().unwrap());
    network["plugins"][0]["ipam"]["tors"][1]["ipRanges"] = json!([{"range": "fd40:9::/64"}]);
    let address = guest.attach(&network, "net10", &vfs[0]);
    guest.attach(&network, "net2", &vfs[1]);
    assert_eq!(
        env(&guest, "").exits(0, &[]),
        format!(
            "export NCCL_IB_GID_INDEX='3'\nexport NCCL_IB_HCA='={second}:1,{tenth}:1'\n\
             export OMPI_MCA_pml='ucx'\nexport OMPI_MCA_pml_ucx_devices='any'\n\
             export RAILYARD_GID_INDEXES='3,3'\nexport RAILYARD_INTERFACES='net2,net10'\nexport UCX_IB_GID_INDEX='3'\n\
             export UCX_NET_DEVICES='{second}:1,{tenth}:1'\n"
        )
    );
    let chosen = env(&guest, "--family ipv6 net2 -o json").json(0);
    assert_eq!(
        (
            &chosen["rails"][0]["gidIndex"],
            &chosen["variables"]["NCCL_IB_HCA"]
        ),
        (&json!(5), &json!(format!("={second}:1")))
    );
    let of_ipv6 = [
        "NCCL_IB_GID_INDEX",
        "UCX_IB_GID_INDEX",
        "NCCL_IB_ADDR_FAMILY",
    ]
    .map(|name| &chosen["variables"][name]);
    assert_eq!(of_ipv6, ["5", "5", "AF_INET6"]);
    env(&guest, "--family ipv6").exits(3, &["net10 has no address", "unset NCCL_IB_GID_INDEX"]);
    env(&guest, "lo").exits(1, &["\"lo\"", "net2, net10"]);

    guest.pod.netns.sh(&format!(
        "ip address add 10.9.0.1/24 dev net10; ip address del {address}/24 dev net10"
    ));
    wait_until("the new address has its GID", || {
        env(&guest, "")
            .stdout
            .contains("RAILYARD_GID_INDEXES='3,5'")
    });
    env(&guest, "").exits(
        3,
        &[
            "differ (net2 has 3, net10 has 5)",
            "unset NCCL_IB_GID_INDEX",
        ],
    );
    let of_the_job =
        env(&guest, "-- /usr/bin/env").exits(0, &["differ", "\nRAILYARD_GID_INDEXES=3,5\n"]);
    assert!(!of_the_job.contains("NCCL_IB_GID_INDEX"), "{of_the_job}");
    env(&guest, "net2 -- /usr/bin/env").exits(0, &["NCCL_IB_GID_INDEX=3\n"]);
    env(&guest, "-- grep --no-such-flag").exits(2, &["grep: unrecognized"]);
    env(&guest, "-- torchrnu").exits(1, &["cannot run \"torchrnu\""]);
    guest.doctor().has(
        "warning pod gid",
        &["net2 has 3, net10 has 5", "railyard env"],
    );
}

#[test]
fn a_name_that_ucx_would_cut_short_is_warned_of_and_a_missing_route_to_another_rack() {
    let (_pfs, mut guest, mut network) = (PfAddresses::add(), Guest::create(), network_on_files());
    network["plugins"][0]["rdma"] = json!({"name": "sixteen_letters{vf}"});
    let tors = network["plugins"][0]["ipam"]["tors"]
        .as_array_mut()
        .unwrap();
    tors.push(json!({"name": "tor-c", "range": "192.168.10.0/24"}));
    tors[0]["rail"] = json!(null);
    guest.attach(&network, "net1", &Vf::new(0, 0));
    env(&guest, "").exits(3, &["UCX cannot open sixteen_letters0", "rdma.name"]);
    doctor_for(&network, "").has("warning rails config", &["UCX cannot open", "at most 15"]);
    guest
        .doctor()
        .only(&["warning net1 racks"])
        .has("warning net1 racks", &["tor-c", "its rail"]);
}

#[test]
fn on_a_shared_hca_a_pod_is_told_of_its_macvlans_gid_or_else_of_the_nodes_and_doctor_knows_it() {
    let (_mode, cluster, vf) = (SharedRdma::enter(), Cluster::create(), Vf::new(0, 3));
    let (guest, device) = (Guest::create(), vf.rdma_device().unwrap());
    let file = host::snapshot()[&vf.address]["rdma"]["uverbs"]
        .as_str()
        .unwrap()
        .to_owned();
    sh(&format!(
        "modprobe macvlan; ip link set {0} up; ip address add 10.40.4.1/24 dev {0}",
        vf.name
    ));
    let published = || {
        let run = env_with_files(&guest, &[&file], "-o json");
        let rail =
            serde_json::from_str::<Value>(&run.stdout).unwrap_or_default()["rails"][0].take();
        ["interface", "device", "address", "gidIndex"].map(|key| rail[key].clone())
    };
    wait_until("it is told of the node's GID", || {
        json!(published()) == json!([vf.name, device, "10.40.4.1", 3])
    });
    let container = json!({"name": "main", "image": "none", "resources": {"limits": {"rdma/hca_shared_devices_a": "1"}}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "sharer"}, "spec": {"nodeName": NODE, "containers": [container]}});
    let kubectl = format!("kubectl -n {}", cluster.namespace);
    sh(&format!(
        r#"echo '{pod}' | {kubectl} create -f -; {kubectl} patch pod sharer --subresource status -p '{{"status": {{"phase": "Running"}}}}'"#
    ));
    let mut of_pod = railyard(&format!(
        "doctor {}/sharer --node {NODE}",
        cluster.namespace
    ));
    Findings::from_command(of_pod.env("KUBECONFIG", cluster.kubeconfig()))
        .only(&[])
        .has("ok rdma/hca_shared_devices_a rdma", &[&device]);

    let ipam = json!({"type": "ipam-whereabouts-rs", "datastore": "file", "range": "10.40.4.7-10.40.4.7/24"});
    let config = json!({"cniVersion": "1.0.0", "name": "shared", "type": "macvlan", "master": vf.name, "ipam": ipam});
    let macvlan = Invocation::for_program(lab::upstream("macvlan"), &config).pod(&guest.pod);
    macvlan.add().ok();
    wait_until("it is told of its own GID", || {
        json!(published()[..3]) == json!(["net1", device, "10.40.4.7"])
            && published()[3].as_u64() > Some(3)
    });
    guest
        .doctor()
        .has("ok net1 rdma", &[&device])
        .has("ok net1 gid", &["10.40.4.7"]);
    macvlan.del().ok();
    sh(&format!(
        "ip address flush dev {0}; ip link set {0} down",
        vf.name
    ));
}

#[test]
fn in_shared_mode_a_pod_is_told_only_of_its_own_device() {
    let (_mode, _pfs) = (SharedRdma::enter(), PfAddresses::add());
    let (mut guest, vf) = (Guest::create(), Vf::new(1, 1));
    env(&guest, "").exits(1, &["inside the pod"]);
    guest.attach(&network_on_files(), "net1", &vf);
    let device = vf.rdma_device().unwrap();
    env(&guest, "").exits(
        0,
        &[
            &format!("NCCL_IB_HCA='={device}:1'"),
            "NCCL_IB_GID_INDEX='3'",
        ],
    );
    guest.doctor().only(&[]).has("ok net1 gid", &["index 3"]);
    doctor("")
        .only(&["warning node rdma-mode"])
        .has("warning node rdma-mode", &["railyard prepare --exclusive"]);

    // While the pod lives, the kernel cannot switch.
    Run::from_command(&mut railyard(
        "prepare --exclusive now --modprobe-dir /run/unread",
    ))
    .exits(3, &["refused", "reboot"]);
}
