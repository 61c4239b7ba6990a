//! A fabric of several nodes: two racks of leaves under a spine, and a management network to the API server.

mod node;
mod switches;

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::process::Command;
use std::sync::Once;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub use self::node::LightNode;
pub use self::switches::{Leaf, Switches};
use crate::operator::{Deployment, Run};
use crate::{Confinement, Daemon, ExecStandIn, relay, sh, try_sh};

/// Makes the bridge `mgmt`, on which nodes find the API server at 10.0.2.2, and pods at the `kubernetes` Service.
pub fn management_network() {
    static MADE: Once = Once::new();
    MADE.call_once(|| {
        sh("ip link add mgmt address 02:00:00:00:ff:02 up type bridge; sysctl -q net.ipv4.ip_forward=1
            ip address add 10.0.2.2/24 dev mgmt; ip address add 10.96.0.1/32 dev lo");
        for address in ["10.0.2.2:6443", "10.96.0.1:443"] {
            let listener = TcpListener::bind(address).unwrap();
            thread::spawn(move || relay(&listener, "127.0.0.1:6443"));
        }
    });
}

/// Waits until `railyard fabric` has this many ports, and only these that are not fine, each as `NODE RAIL STATE`.
/// A star follows the state of a withheld port. Returns the report.
#[track_caller]
pub fn wait_for_ports(deployment: &Deployment, count: usize, expected: &[&str]) -> Value {
    let deadline = Instant::now() + Duration::from_secs(150);
    loop {
        let run = deployment.as_administrator("fabric -o json");
        let report: Value = serde_json::from_str(&run.stdout).unwrap_or_default();
        let found = report["ports"].as_array().map(Vec::len);
        if found == Some(count) && troubles(&report) == expected {
            assert_eq!(run.status, if report["faults"] == 0 { 0 } else { 3 });
            return report;
        }
        assert!(
            Instant::now() < deadline,
            "{found:?} ports with {:#?}, and not {expected:#?}\n{}",
            troubles(&report),
            run.stderr
        );
        thread::sleep(Duration::from_millis(500));
    }
}

/// The ports of a report of `railyard fabric` that are not fine, as [`wait_for_ports`] spells them.
pub fn troubles(report: &Value) -> Vec<String> {
    let ports = report["ports"].as_array().into_iter().flatten();
    let troubled = ports.filter(|port| port["state"] != "ok" || port["withheld"] == true);
    Vec::from_iter(troubled.map(|port| {
        let star = if port["withheld"] == true { "*" } else { "" };
        ["node", "rail", "state"]
            .map(|key| port[key].as_str().unwrap())
            .join(" ")
            + star
    }))
}

/// The chart's objects, a controller, and the light nodes `node-1` to `node-4` in one rack and four more in the other.
pub struct Fabric {
    /// `node-1` is the first.
    pub nodes: Vec<LightNode>,
    /// The controller.
    pub controller: Daemon,
    /// The switches.
    pub switches: Switches,
    _confinement: Confinement,
    /// The chart's objects.
    pub deployment: Deployment,
}

impl Fabric {
    /// Everything but the agents, with an MTU of 9000 and one NAD that has every leaf's ToR.
    pub fn cabled(rails: usize, lldp_interval: u32) -> Self {
        management_network();
        let (deployment, switches) = (
            Deployment::apply(),
            Switches::build(rails, 9000, lldp_interval),
        );
        let create =
            |number: u8| LightNode::create(&deployment, &switches, usize::from(number > 4), number);
        let fabric = Self {
            nodes: (1..=8).map(create).collect(),
            controller: Daemon::start(deployment.controller_command("")),
            _confinement: Confinement::apply(&deployment),
            switches,
            deployment,
        };
        fabric.set_ipam(&json!({"tors": fabric.switches.tors()}));
        fabric
    }

    /// Two rails, on which every port passes its probes.
    pub fn healthy() -> Self {
        let mut fabric = Self::cabled(2, 3);
        fabric.start_agents("");
        fabric.wait_for(&[]);
        fabric
    }

    /// Replaces the NAD, and returns its config.
    pub fn set_ipam(&self, ipam: &Value) -> Value {
        let mut config =
            json!({"cniVersion": "1.0.0", "name": "rails", "type": "cni-sriov-rdma", "ipam": ipam});
        config["ipam"]["type"] = json!("ipam-whereabouts-rs");
        self.deployment.apply_nad(
            &json!({"metadata": {"name": "rails"}, "spec": {"config": config.to_string()}}),
        );
        config
    }

    /// Starts or restarts every agent.
    pub fn start_agents(&mut self, arguments: &str) {
        self.nodes
            .iter_mut()
            .for_each(|node| node.start_agent(arguments));
    }

    /// [`wait_for_ports`], for every node's ports.
    #[track_caller]
    pub fn wait_for(&self, expected: &[&str]) -> Value {
        wait_for_ports(
            &self.deployment,
            self.nodes.len() * self.switches.rails,
            expected,
        )
    }

    /// Runs a command that asks the agents.
    pub fn with_exec(&self, arguments: &str) -> Run {
        let parts = |node: &LightNode| {
            let command = node.railyard("on-node");
            (
                format!("agent-{}", node.name),
                Vec::from_iter(command.get_args().map(ToOwned::to_owned)),
            )
        };
        let arguments_by_pod = BTreeMap::from_iter(self.nodes.iter().map(parts));
        let exec = ExecStandIn::start(&self.deployment, move |pod| {
            let mut command = Command::new("nsenter");
            command.args(&arguments_by_pod[pod]);
            command
        });
        Run::from_command(&mut exec.railyard(arguments))
    }

    /// How many requests to change anything in the cluster, of the kinds that agents and the controller could send.
    pub fn writes() -> f64 {
        let metrics = sh("kubectl get --raw /metrics");
        let is_write = |line: &&str| {
            let has_any = |label: &str, values: &[&str]| {
                values
                    .iter()
                    .any(|value| line.contains(&format!("{label}=\"{value}\"")))
            };
            line.starts_with("apiserver_request_total{")
                && has_any(
                    "resource",
                    &["configmaps", "events", "nodes", "resourceslices"],
                )
                && has_any("verb", &["POST", "PUT", "PATCH", "APPLY", "DELETE"])
        };
        metrics
            .lines()
            .filter(is_write)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        _ = try_sh(
            "kubectl delete network-attachment-definitions --all --all-namespaces; kubectl delete events --all -n default",
        );
    }
}
