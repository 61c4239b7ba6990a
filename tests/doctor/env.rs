//! `railyard env` inside a pod, on GID tables that have both versions of RoCE.

use std::process::Command;

use serde_json::json;
use support::host::{PfAddresses, Vf};
use support::operator::{Run, railyard};
use support::rig::SharedRdma;
use support::{lab, wait_until};

use crate::node::doctor;
use crate::rig::{Guest, network_on_files};

/// As a container without any capability runs it.
fn env(guest: &Guest, arguments: &str) -> Run {
    let mut command = Command::new("ip");
    // An image, or a launcher, may have set an index of its own.
    command.env("NCCL_IB_GID_INDEX", "9");
    command.args(["netns", "exec", guest.pod.netns.name(), "setpriv", "--bounding-set=-all"]);
    Run::of(command.arg(lab::executable("railyard")).arg("env").args(arguments.split_whitespace()))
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
             export RAILYARD_GID_INDEXES='3,3'\nexport RAILYARD_INTERFACES='net2,net10'\n\
             export UCX_NET_DEVICES='{second}:1,{tenth}:1'\n"
        )
    );
    let chosen = env(&guest, "--family ipv6 net2 -o json").json(0);
    assert_eq!(
        (&chosen["rails"][0]["gidIndex"], &chosen["variables"]["NCCL_IB_HCA"]),
        (&json!(5), &json!(format!("={second}:1")))
    );
    env(&guest, "--family ipv6").exits(3, &["net10 has no address", "unset NCCL_IB_GID_INDEX"]);
    env(&guest, "lo").exits(1, &["\"lo\"", "net2, net10"]);

    guest.pod.netns.sh(&format!("ip address add 10.9.0.1/24 dev net10; ip address del {address}/24 dev net10"));
    wait_until("the new address has its GID", || env(&guest, "").stdout.contains("RAILYARD_GID_INDEXES='3,5'"));
    env(&guest, "").exits(3, &["differ (net2 has 3, net10 has 5)", "unset NCCL_IB_GID_INDEX"]);
    let of_the_job = env(&guest, "-- /usr/bin/env").exits(0, &["differ", "\nRAILYARD_GID_INDEXES=3,5\n"]);
    assert!(!of_the_job.contains("NCCL_IB_GID_INDEX"), "{of_the_job}");
    env(&guest, "net2 -- /usr/bin/env").exits(0, &["NCCL_IB_GID_INDEX=3\n"]);
    env(&guest, "-- grep --no-such-flag").exits(2, &["grep: unrecognized"]);
    env(&guest, "-- torchrnu").exits(1, &["cannot run \"torchrnu\""]);
    guest.doctor().has("warning pod gid", &["net2 has 3, net10 has 5", "railyard env"]);
}

#[test]
fn in_shared_mode_a_pod_is_told_only_of_its_own_device() {
    let (_mode, _pfs) = (SharedRdma::enter(), PfAddresses::add());
    let (mut guest, vf) = (Guest::create(), Vf::new(1, 1));
    env(&guest, "").exits(1, &["inside the pod"]);
    guest.attach(&network_on_files(), "net1", &vf);
    let device = vf.rdma_device().unwrap();
    env(&guest, "").exits(0, &[&format!("NCCL_IB_HCA='={device}:1'"), "NCCL_IB_GID_INDEX='3'"]);
    guest.doctor().only(&[]).has("ok net1 gid", &["index 3"]);
    doctor("").only(&["warning node rdma-mode"]).has("warning node rdma-mode", &["railyard prepare --exclusive"]);

    // While the pod lives, the kernel cannot switch.
    Run::of(&mut railyard("prepare --exclusive now --modprobe-dir /run/unread")).exits(3, &["refused", "reboot"]);
}
