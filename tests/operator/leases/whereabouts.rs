//! A cluster that uses whereabouts: its objects as it writes them, under CRDs that take anything.

use std::fs;
use std::ops::Deref;

use serde_json::{Value, json};
use support::operator::NODE;
use support::{Invocation, Pod, wait_until};

use super::world::{Kind, LEASES, World};

pub const POOLS: Kind = ("whereabouts.cni.cncf.io/v1alpha1", "IPPool", "ippools");
pub const RESERVATIONS: Kind = (
    POOLS.0,
    "OverlappingRangeIPReservation",
    "overlappingrangeipreservations",
);
const ADMISSION: &str = "admissionregistration.k8s.io/v1";
const POLICIES: Kind = (
    ADMISSION,
    "ValidatingAdmissionPolicy",
    "validatingadmissionpolicies",
);
const BINDINGS: Kind = (
    ADMISSION,
    "ValidatingAdmissionPolicyBinding",
    "validatingadmissionpolicybindings",
);
pub const KUBECONFIG: &str = "/etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig";

pub struct Whereabouts(World);

impl Deref for Whereabouts {
    type Target = World;

    fn deref(&self) -> &World {
        &self.0
    }
}

/// The NAD `blue` has the config `rail0`, as an existing one is written.
pub fn config(range: &str) -> Value {
    let ipam =
        json!({"type": "whereabouts", "range": range, "kubernetes": {"kubeconfig": KUBECONFIG}});
    json!({"cniVersion": "0.3.1", "name": "rail0", "type": "macvlan", "ipam": ipam})
}

pub fn entry(pod: &Pod) -> Value {
    json!({"id": pod.container_id, "podref": format!("default/{}", pod.name), "ifname": "net1"})
}

impl Whereabouts {
    pub fn create() -> Self {
        let world = World::create();
        [POOLS, RESERVATIONS]
            .into_iter()
            .for_each(|(version, kind, plural)| world.define(version, kind, plural));
        _ = fs::remove_dir_all("/etc/cni/net.d/whereabouts.d");
        world.cluster.install_kubeconfig(KUBECONFIG);
        fs::write(world.bin_dir().join("whereabouts"), "upstream's executable").unwrap();
        Self(world)
    }

    /// A pod of this node, whose network status has these addresses from a NAD.
    pub fn running(&self, name: &str, nad: &str, ips: &[&str]) -> Pod {
        let status = json!([
            {"name": "calico", "interface": "eth0", "ips": ["172.16.0.9"], "default": true},
            {"name": format!("default/{nad}"), "interface": "net1", "ips": ips}
        ]);
        self.register(
            Pod::named(name),
            NODE,
            &json!({"k8s.v1.cni.cncf.io/network-status": status.to_string()}),
        )
    }

    pub fn pool(&self, name: &str, range: &str, allocations: Value) -> Result<Value, String> {
        self.try_put(
            POOLS,
            name,
            json!({"spec": {"range": range, "allocations": allocations}}),
        )
    }

    pub fn reserve(&self, name: &str, pod: &str) -> Result<Value, String> {
        self.try_put(
            RESERVATIONS,
            name,
            json!({"spec": {"podref": format!("default/{pod}"), "ifname": "net1"}}),
        )
    }

    /// Holds Railyard's ADDs, and puts it in whereabouts' place on this node.
    pub fn switch(&self) {
        self.as_administrator("migrate hold railyard --settle 0s")
            .exits(0, &["Railyard's ADDs are held"]);
        self.on_node("install --upstream-names whereabouts")
            .exits(0, &[]);
    }

    pub fn call(&self, config: &Value, pod: &Pod) -> Invocation {
        self.plugin("whereabouts", config).pod(pod)
    }
}

impl Drop for Whereabouts {
    fn drop(&mut self) {
        [BINDINGS, POLICIES, POOLS, RESERVATIONS]
            .into_iter()
            .for_each(|kind| self.delete_all(kind));
        let as_an_add = json!({"metadata": {"annotations": {"railyard.cni/sandbox": ""}}});
        wait_until("the policy is lifted", || {
            self.try_put(LEASES, "probe", as_an_add.clone()).is_ok()
                && self.reserve("probe", "probe").is_ok()
        });
        self.delete_all(RESERVATIONS);
        _ = fs::remove_dir_all("/etc/cni/net.d/whereabouts.d");
    }
}
