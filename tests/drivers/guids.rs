//! The node GUIDs that `prepare` and the agent give: unique under a bond, and finished after a kill.

use std::collections::BTreeSet;
use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::json;
use support::host::{self, Vf};
use support::kill::{self, Ending, HeldThread};
use support::operator::{Deployment, railyard};
use support::rig::{Rig, files_under};
use support::{sh, wait_until};

use crate::card::{self, Attached, DevicePlugin};

const DATA_DIR: &str = "/var/lib/cni/railyard";
const ZERO: &str = "0000000000000000";

fn distinct(pointer: &str) -> usize {
    BTreeSet::from_iter(
        host::snapshot()
            .values()
            .map(|vf| vf.pointer(pointer).unwrap().to_string()),
    )
    .len()
}

fn journals() -> usize {
    files_under(&Path::new(DATA_DIR).join("vf"))
        .iter()
        .filter(|file| file.extension().unwrap() == "json")
        .count()
}

#[test]
fn the_vfs_of_bonded_pfs_get_macs_and_guids_of_their_own_and_the_same_as_without_the_bond() {
    card::prepared("mlx5");
    let unbonded = host::snapshot();
    card::insert("mlx5");
    card::bond();
    card::prepare("").exits(0, &[]);
    assert_eq!(
        ["/rdma/guid", "/link/mac", "/settings/address"].map(distinct),
        [8; 3]
    );
    assert_eq!(host::snapshot(), unbonded);
}

#[test]
fn a_vf_that_has_the_guid_of_one_in_a_pod_is_withheld_and_repaired() {
    card::prepared("mlx5");
    let (deployment, held, duplicate) = (Deployment::installed(), Vf::new(0, 0), Vf::new(1, 0));
    // The duplicate in the pod has the MAC that is the other's own, so a repair must find a second one.
    sh(&format!(
        "exec ip link set rail0 vf 0 mac {}",
        duplicate.settings()["address"].as_str().unwrap()
    ));
    host::unbind(&held);
    host::bind(&held);
    let rig = Rig::start();
    let attached = Attached::new(&rig, &held, &json!({"dataDir": DATA_DIR}));
    let problems = card::problems();
    assert!(
        problems.len() == 1 && problems["railyard.cni/rail1"].contains(&held.address),
        "{problems:?}"
    );
    card::doctor().has(
        "fault rail1 guid",
        &[&duplicate.address, "has the node GUID of"],
    );

    // The host may be using it, with an address from DHCP.
    sh(
        "ip link set rail1v0 up; ip address add 10.9.0.5/24 dev rail1v0 valid_lft 900 preferred_lft 900",
    );
    let plugin = DevicePlugin::start(&deployment, "");
    wait_until("the agent has left it alone", || {
        plugin.agent.log().contains("may be in use on the host")
    });
    plugin.wait_for_health("rail1", [false, true, true, true]);
    drop(plugin);

    sh("exec ip address flush dev rail1v0");
    let plugin = DevicePlugin::start(&deployment, "");
    wait_until("the agent has repaired it", || {
        plugin
            .agent
            .log()
            .contains(&format!("gave {} a node GUID", duplicate.address))
    });
    plugin.wait_for_health("rail1", [true; 4]);
    attached.detach();
    assert_eq!(["/rdma/guid", "/settings/address"].map(distinct), [8; 2]);
}

/// Makes VF 0 of `rail0` as new again.
fn forget_guid(is_infiniband: bool) {
    let (vf, unset) = (Vf::new(0, 0), "ff:ff:ff:ff:ff:ff:ff:ff");
    let settings = if is_infiniband {
        format!("node_guid {unset} port_guid {unset}")
    } else {
        "mac 0:0:0:0:0:0".into()
    };
    sh(&format!("exec ip link set rail0 vf 0 {settings}"));
    host::unbind(&vf);
    host::bind(&vf);
}

fn kill_prepare_at_each_step(personality: &str) {
    let (rig, is_infiniband) = (card::prepared(personality), personality == "infiniband");
    for step in 0.. {
        forget_guid(is_infiniband);
        let mut steps = 0..;
        let command = railyard("prepare --pf rail0 --generate-guids");
        let ending = kill::trace_command(command, |call| {
            !call.starts_with("write /dev") && steps.next() == Some(step)
        });
        card::prepare("--pf rail0 --generate-guids").exits(0, &[]);
        rig.assert_clean(&format!("after step {step} ({ending:?}) and the next run"));
        assert_eq!(journals(), 0);
        if let Ending::Finished { succeeded } = ending {
            assert!(succeeded && step > 5, "{step}");
            return;
        }
    }
}

#[test]
fn a_prepare_that_is_killed_at_any_step_is_finished_by_the_next() {
    kill_prepare_at_each_step("mlx5");
}

#[test]
fn so_is_one_on_infiniband() {
    kill_prepare_at_each_step("infiniband");
}

#[test]
fn a_repair_that_is_killed_between_unbind_and_bind_is_finished_by_an_add_or_by_the_agent() {
    let (rig, vf, deployment) = (
        card::prepared("mlx5"),
        Vf::new(0, 0),
        Deployment::installed(),
    );
    let kill_before_bind = |command| {
        forget_guid(false);
        assert!(matches!(
            kill::trace_command(command, |step| step.ends_with("/bind")),
            Ending::Killed(_)
        ));
        assert!(host::snapshot()[&vf.address]["link"].is_null());
    };
    kill_before_bind(railyard("prepare"));
    Attached::new(&rig, &vf, &json!({"dataDir": DATA_DIR})).detach();
    rig.assert_clean("after an ADD");

    kill_before_bind(
        deployment.node_command(&format!("agent --port 0 {}", DevicePlugin::arguments())),
    );
    let plugin = DevicePlugin::start(&deployment, "");
    plugin.wait_for_health("rail0", [true; 4]);
    wait_until("no journal is left", || journals() == 0);
    rig.assert_clean("after the next agent");
}

#[test]
fn a_rebind_holds_up_no_other_task_and_sigterm_waits_for_its_end() {
    let (rig, vf, deployment) = (
        card::prepared("mlx5"),
        Vf::new(0, 0),
        Deployment::installed(),
    );
    let mut plugin = DevicePlugin::start(&deployment, "");
    plugin.wait_for_health("rail0", [true; 4]);
    let guids = HeldThread::seize(plugin.agent.id(), "guids");
    forget_guid(false);
    guids.run_until(|step| step.ends_with("/bind"));
    assert!(host::snapshot()[&vf.address]["link"].is_null());

    plugin.wait_for_health("rail0", [false, true, true, true]);
    let agent = &mut plugin.agent;
    for task in ["device-plugin", "calls", "rdma-counters"] {
        let runs = || agent.runs(task, "ok") + agent.runs(task, "failed");
        let before = runs();
        wait_until(&format!("{task} has run again"), || runs() > before + 1.0);
    }

    agent.signal(Signal::SIGTERM);
    wait_until("the agent is stopping", || agent.log().contains("stopping"));
    assert_eq!(agent.get("/healthz").0, 200);
    drop(guids);
    assert_eq!(agent.exit_status().code(), Some(0));
    assert!(
        agent
            .log()
            .contains(&format!("gave {} a node GUID", vf.address))
    );
    assert_eq!(journals(), 0);
    rig.assert_clean("after SIGTERM");
}

#[test]
fn on_infiniband_no_guid_is_made_up_and_a_network_that_brings_one_gets_the_vf() {
    card::insert("infiniband");
    let (rig, vf, deployment) = (Rig::start(), Vf::new(0, 0), Deployment::installed());
    card::prepare("").exits(0, &["unchanged: the node GUID", "--generate-guids"]);
    card::doctor().has("warning rail0 guid", &[&vf.address, "partition"]);
    let plugin = DevicePlugin::start(&deployment, "");
    plugin.wait_for_health("rail0", [true; 4]);
    let runs = || plugin.agent.runs("guids", "ok");
    let first = runs();
    wait_until("the agent has had its chance", || runs() > first + 1.0);
    rig.assert_clean("after prepare and the agent");
    assert_eq!(rig.before[&vf.address]["rdma"]["guid"], ZERO);

    rig.call(&vf, &support::Pod::create(), &json!({}))
        .add()
        .refused(7, &["infinibandGUID", "--generate-guids"]);
    Attached::new(&rig, &vf, &json!({"guid": card::GUID})).detach();
    assert_eq!(
        host::snapshot()[&vf.address]["rdma"]["guid"],
        "ffffffffffffffff"
    );
}
