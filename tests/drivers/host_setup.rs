//! What udev, the initramfs or a default would undo.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use support::device_plugin::files;
use support::host::Vf;
use support::kill::{self, Ending};
use support::operator::{Deployment, Run, railyard};
use support::rig::{Rig, SharedRdma, bury, host_link, link_in};
use support::{Pod, lab, sh};

use crate::card::{self, Attached, DevicePlugin};

#[test]
fn a_link_that_udev_has_just_given_its_name_is_not_taken_for_anothers() {
    const REMOVAL_OF_A_NAME: &str = "netlink 109";
    let (rig, vf) = (card::prepared("mlx5"), Vf::new(0, 0));
    let attached = Attached::new(&rig, &vf, &json!({}));
    attached
        .pod
        .netns
        .sh("exec ip link property add dev net1 altname spare");
    bury(&attached.pod, &[&vf]);
    // DEL has read the link by now. udev renames it, and a network manager sets it up.
    let ending = kill::trace(&attached.call, "DEL", |step| {
        if step == REMOVAL_OF_A_NAME {
            sh(&format!(
                "exec ip link set {} name rail0v0 up",
                host_link(&vf).unwrap().name
            ));
        }
        false
    });
    assert_eq!(ending, Ending::Finished { succeeded: true });
    assert!(host_link(&vf).unwrap().is_up);
    sh("exec ip link set rail0v0 down");
    rig.assert_clean("after one DEL");
}

#[test]
fn the_agent_has_the_connection_manager_loaded_before_a_pod_is_admitted() {
    card::prepared("mlx5");
    sh("exec rmmod rdma_ucm");
    let deployment = Deployment::installed();
    let plugin = DevicePlugin::start(&deployment, "");
    let given = plugin
        .resource("rail0")
        .allocate(&[&Vf::new(0, 0).address])
        .unwrap();
    sh("exec modprobe rdma_ucm");
    assert!(
        files(&given).contains(&"/dev/infiniband/rdma_cm"),
        "{given:?}"
    );
}

const OPTION_FILE: &str = "/etc/modprobe.d/railyard-rdma.conf";

/// Files that the next test must not find.
struct Leftovers;

impl Drop for Leftovers {
    fn drop(&mut self) {
        sh(&format!(
            "rm -rf {OPTION_FILE} /boot/initrd.img-$(uname -r) /run/initramfs"
        ));
    }
}

#[test]
fn an_option_that_the_initramfs_lacks_is_named_with_the_step_that_is_left() {
    card::prepared("mlx5");
    let (_shared, _files) = (SharedRdma::enter(), Leftovers);
    let prepare = || {
        Run::from_command(
            railyard("prepare --exclusive next-boot").env("PATH", "/run/initramfs/bin:/usr/bin"),
        )
    };
    // The lab has no initramfs-tools, whose lister does the same for an image that is not compressed.
    let build = |files: &str| {
        sh(&format!(
            "mkdir -p /boot /run/initramfs/bin; cd /run/initramfs/bin; printf '#!/bin/sh\\ncpio -t <$1' >lsinitramfs
            chmod +x lsinitramfs; ls {files} | cpio -o -H newc >/boot/initrd.img-$(uname -r)"
        ))
    };
    let core = sh("exec modinfo -n ib_core");
    build("/etc/hostname");
    prepare().exits(0, &["changed"]);
    build(&core);
    prepare().exits(
        3,
        &[
            "has ib_core, and not yet railyard-rdma.conf",
            "update-initramfs -u",
            "ib_core.netns_mode=0",
        ],
    );
    card::doctor().has(
        "warning node rdma-mode",
        &["railyard prepare --exclusive next-boot"],
    );

    // The node has been rebooted, and is in shared mode all the same.
    sh(&format!("exec touch -d yesterday {OPTION_FILE}"));
    card::doctor().has(
        "warning node rdma-mode",
        &["railyard-rdma.conf", "initramfs", "ib_core.netns_mode=0"],
    );
    build(&format!("{core} {OPTION_FILE}"));
    prepare().exits(0, &["unchanged"]);
    fs::remove_file(format!("/boot/initrd.img-{}", sh("exec uname -r"))).unwrap();
    prepare().exits(3, &["this boot loaded ib_core without it"]);
}

#[test]
fn a_vf_takes_its_pfs_mtu_and_under_upstreams_name_doctor_says_that_it_has_not() {
    card::prepared("mlx5");
    sh("exec ip link set rail0 mtu 9000");
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 0), Pod::create());
    let attached = Attached::new(&rig, &vf, &json!({}));
    assert_eq!(
        (
            link_in(&attached.pod, "net1").unwrap().mtu,
            &attached.result["interfaces"][0]["mtu"]
        ),
        (9000, &json!(9000))
    );
    attached.detach();

    for (keys, heading) in [
        (json!({}), "warning net1 mtu"),
        (json!({"mtu": 1500}), "ok net1 mtu"),
    ] {
        let as_upstream = rig.call_as("sriov", &vf, &pod, &keys);
        assert_eq!(as_upstream.add().ok()["interfaces"][0]["mtu"], 1500);
        card::doctor_of(&rig, &pod).has(heading, &["path MTU of 1024"]);
        as_upstream.del().ok();
    }
    rig.assert_clean("after DEL");
}

#[test]
fn a_job_gets_its_networks_tos_as_its_traffic_class() {
    let (rig, pod) = (card::prepared("mlx5"), Pod::create());
    let call = |rail, ifname, tos: Value| {
        rig.call(&Vf::new(rail, 0), &pod, &json!({"rdma": {"tos": tos}}))
            .ifname(ifname)
    };
    let env = |own: &[(&str, &str)]| {
        let mut command = Command::new("ip");
        command
            .args([
                "netns",
                "exec",
                pod.netns.name(),
                "setpriv",
                "--bounding-set=-all",
            ])
            .envs(own.iter().copied());
        Run::from_command(command.arg(lab::executable("railyard")).arg("env"))
    };
    let (first, same, other) = (
        call(0, "net1", json!(106)),
        call(1, "net2", json!(106)),
        call(1, "net2", Value::Null),
    );
    first.add().ok();
    same.add().ok();
    env(&[]).exits(
        0,
        &[
            "export NCCL_IB_TC='106'",
            "export UCX_IB_TRAFFIC_CLASS='106'",
        ],
    );
    assert!(
        !env(&[("NCCL_IB_TC", "32")])
            .exits(0, &[])
            .contains("NCCL_IB_TC")
    );

    same.del().ok();
    other.add().ok();
    assert!(
        !env(&[])
            .exits(3, &["net1 has 106, net2 has none"])
            .contains("NCCL_IB_TC")
    );
    first.del().ok();
    other.del().ok();
    assert_eq!(link_in(&pod, "lo").unwrap().alternative_names, [""; 0]);
    rig.assert_clean("after DEL");
}
