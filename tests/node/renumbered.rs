//! A pod whose VF loses its `uverbsN` between its admission and its sandbox.

use std::fs;

use support::host::{self, PfAddresses, SpareRail, Vf};
use support::node::pods::RunningPod;
use support::node::wait_for_both_rails;
use support::rig::files_under;
use support::{sh, wait_until};

use crate::status::{deploy, start_agent};

fn has_been_refused(part: &str) -> bool {
    fs::read_to_string("/var/log/railyard/calls.jsonl")
        .unwrap_or_default()
        .contains(part)
}

#[test]
fn it_waits_while_no_agent_runs_even_with_its_note_unreadable_and_then_starts_with_its_own_file() {
    let (_spare, _pfs, deployment) = (SpareRail, PfAddresses::add(), deploy());
    deployment.on_node("install").exits(0, &[]);
    let agent = start_agent(&deployment, "");
    wait_for_both_rails(&deployment.cluster, [4, 4]);
    // With this address the PF has no ToR, so the pod is admitted and gets no sandbox.
    sh("ip address add 10.99.0.1/24 dev rail1; ip address del 192.168.9.1/24 dev rail1");
    let pod = RunningPod::on_rails(&deployment.cluster, "renumbered", &["rail1"]);
    wait_until("its ADD has failed", || has_been_refused("no ToR matches"));
    drop(agent);

    let note = files_under("/var/lib/cni/railyard/resources/given".as_ref()).remove(0);
    let vf = Vf::all()
        .into_iter()
        .find(|vf| note.ends_with(format!("{}.json", vf.address)))
        .unwrap();
    let (other, given) = (
        Vf::new(1, (vf.index + 1) % 4),
        host::snapshot()[&vf.address]["rdma"]["uverbs"].clone(),
    );
    support::disk::cut_short(&note);
    let traded = if vf.index < other.index {
        [&other, &vf]
    } else {
        [&vf, &other]
    };
    // No retry of the sandbox may meet a VF without a driver.
    let lock = support::runtime()
        .block_on(vf::DeviceLock::acquire(&vf.address.parse().unwrap()))
        .unwrap();
    traded.into_iter().for_each(host::unbind);
    traded.into_iter().for_each(host::bind);
    drop(lock);
    sh("ip address add 192.168.9.1/24 dev rail1");
    wait_until("its ADD is refused", || {
        has_been_refused(&format!(
            "the container was given {}",
            given.as_str().unwrap()
        ))
    });

    let agent = start_agent(&deployment, "");
    pod.wait_until_running();
    assert!(agent.log().contains("rebound 2 VFs"), "{}", agent.log());
    let own = sh(&format!(
        "ls /sys/bus/pci/devices/{}/infiniband_verbs",
        vf.address
    ));
    assert!(given == own && pod.exec("ls /dev/infiniband").contains(&own));
    assert_eq!(support::rig::host_link(&other).unwrap().name, other.name);
}
