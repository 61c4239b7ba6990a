//! The VM's NICs, as new cards of one driver, and what the tests do with them.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use support::device_plugin::Resource;
use support::host::Vf;
use support::operator::{Deployment, NODE, Run, railyard};
use support::rig::{Rig, address_in};
use support::{Daemon, Findings, Invocation, Pod, lab, sh, wait_until};

pub const GUID: &str = "02:40:00:ff:fe:00:00:01";
const KUBELET_DIR: &str = "/run/kubelet";

/// Loads the module with a personality and its parameters, such as `infiniband ipoib_follows=1`.
pub fn insert(personality: &str) {
    lab::require("LAB_MODULE", "the lab's VM");
    _ = fs::remove_dir_all("/var/lib/cni/railyard");
    _ = fs::remove_dir_all("/run/railyard");
    sh(&format!(
        "exec {} {personality}",
        lab::repository("tests/lab/personality").display()
    ));
}

/// The same, as on a node whose operator has run `prepare`.
pub fn prepared(personality: &str) -> Rig {
    insert(personality);
    prepare("--generate-guids").exits(0, &[]);
    Rig::start()
}

pub fn set(parameter: &str, value: &str) {
    fs::write(
        format!("/sys/module/vfrdma/parameters/{parameter}"),
        format!("{value}\n"),
    )
    .unwrap();
}

pub fn prepare(arguments: &str) -> Run {
    Run::from_command(&mut railyard(&format!("prepare {arguments}")))
}

/// The node, checked for a network that needs no cluster.
pub fn doctor() -> Findings {
    let ipam = json!({"type": "ipam-whereabouts-rs", "datastore": "file", "range": "10.40.4.0/24"});
    let network =
        json!({"cniVersion": "1.0.0", "name": "rail", "type": "cni-sriov-rdma", "ipam": ipam});
    fs::write("/run/doctor.conf", network.to_string()).unwrap();
    Findings::from_command(railyard("doctor --config /run/doctor.conf").env("NODENAME", NODE))
}

pub fn doctor_of(rig: &Rig, pod: &Pod) -> Findings {
    Findings::from_command(
        railyard(&format!("doctor default/{}", pod.name))
            .arg("--data-dir")
            .arg(rig.data_dir()),
    )
}

/// Both PFs as the ports of `bond0`, which gives them its MAC.
pub fn bond() {
    sh("modprobe bonding max_bonds=0; ip link add bond0 type bond mode active-backup miimon 100
        for pf in rail0 rail1; do ip link set $pf down; ip link set $pf master bond0; done; ip link set bond0 up");
}

/// Puts both PFs and every representor into a bridge, as a node in switchdev mode has them.
pub fn bridge() {
    sh("for rail in 0 1; do ip link add br$rail up type bridge
        for port in rail$rail rail${rail}r0 rail${rail}r1 rail${rail}r2 rail${rail}r3; do
        ip link set $port master br$rail up; done; done");
}

/// A pod with one VF, and an address of the rig's range.
pub struct Attached {
    pub pod: Pod,
    pub call: Invocation,
    pub result: Value,
}

impl Attached {
    #[track_caller]
    pub fn new(rig: &Rig, vf: &Vf, keys: &Value) -> Self {
        let pod = Pod::create();
        let call = rig.call(vf, &pod, keys);
        Self {
            result: call.add().ok(),
            pod,
            call,
        }
    }

    #[track_caller]
    pub fn ping(&self, peer: &Self) {
        self.pod.netns.sh(&format!(
            "exec ping -c 1 -w 20 {}",
            address_in(&peer.result)
        ));
    }

    /// CHECK, then DEL.
    #[track_caller]
    pub fn detach(self) {
        self.call.check(&self.result).ok();
        self.call.del().ok();
    }
}

/// The agent's device plugin, with no kubelet to register with.
pub struct DevicePlugin {
    pub agent: Daemon,
}

impl DevicePlugin {
    pub fn arguments() -> String {
        fs::create_dir_all(format!("{KUBELET_DIR}/device-plugins")).unwrap();
        format!("--kubelet-dir {KUBELET_DIR}")
    }

    pub fn start(deployment: &Deployment, arguments: &str) -> Self {
        Self {
            agent: deployment.start_agent(&format!("{} {arguments}", Self::arguments())),
        }
    }

    pub fn resource(&self, name: &str) -> Resource {
        Resource::connect(KUBELET_DIR, &format!("railyard.cni/{name}"))
    }

    pub fn wait_for_health(&self, resource: &str, expected: [bool; 4]) {
        let resource = self.resource(resource);
        wait_until(&format!("its health is {expected:?}"), || {
            resource.health().into_values().eq(expected)
        });
    }
}

/// What `railyard resources` finds wrong, by resource.
pub fn problems() -> BTreeMap<String, String> {
    let run = Run::from_command(&mut railyard("resources -o json"));
    let reports: Vec<Value> = serde_json::from_str(&run.stdout).unwrap();
    let troubled = reports
        .iter()
        .filter(|report| report["problems"] != json!([]));
    troubled
        .map(|report| {
            (
                report["name"].as_str().unwrap().to_owned(),
                report["problems"].to_string(),
            )
        })
        .collect()
}
