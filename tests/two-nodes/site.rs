//! The cluster: Helm's chart on the two VMs, and three light nodes beside each, so that a majority exists.

use std::fs;
use std::thread;

use serde_json::json;
use support::fabric::{LightNode, Switches, management_network, wait_for_ports};
use support::operator::Deployment;
use support::tree::Tree;
use support::{lab, sh};

use crate::machine::Machine;

pub const PORTS: usize = 16;

pub struct Site {
    /// `gpu-1` in the first rack, and `gpu-2` in the second.
    pub machines: [Machine; 2],
    _light_nodes: Vec<LightNode>,
    pub switches: Switches,
    pub deployment: Deployment,
}

impl Site {
    pub fn build() -> Self {
        management_network();
        let (deployment, switches) = (Deployment::of_helm(), Switches::build(2, 1500, 30));
        let machines =
            [1, 2].map(|number| Machine::start(number, &switches, usize::from(number) - 1));
        let monitoring = "monitoring.coreos.com/v1";
        deployment.define(monitoring, "PodMonitor", "podmonitors");
        deployment.define(monitoring, "PrometheusRule", "prometheusrules");
        deployment.define(
            "k8s.cni.cncf.io/v1",
            "NetworkAttachmentDefinition",
            "network-attachment-definitions",
        );
        apply_networks(&deployment, &switches);
        // A Soft-RoCE device exists only once its VF is in a pod.
        let rail = |name| json!({"resourceName": name, "selectors": {"rails": [name]}});
        let devices = json!({"resourcePrefix": "railyard.cni", "resourceList": [rail("rail0"), rail("rail1")]});
        sh(&format!(
            "helm install railyard {:?} -n railyard --create-namespace --set monitoring.enabled=true \
             --set-json 'devicePlugin.config={devices}'",
            lab::repository("deploy/chart")
        ));
        let mut site = Self {
            machines,
            _light_nodes: Vec::new(),
            switches,
            deployment,
        };
        eprintln!("waiting for the nodes");
        sh("for node in gpu-1 gpu-2; do
            kubectl wait --for create node/$node --timeout 10m; kubectl wait --for condition=Ready node/$node --timeout 10m; done
            kubectl -n railyard rollout status daemonset railyard --timeout 10m
            kubectl -n railyard rollout status deployment railyard-controller --timeout 10m");
        site._light_nodes = (1..=6)
            .map(|number| site.start_light_node(number))
            .collect();
        site.wait_for(&[]);
        support::wait_until("every port's switch is known", || {
            !site
                .deployment
                .as_administrator("fabric")
                .stdout
                .contains("unknown")
        });
        eprintln!(
            "{}",
            site.deployment.as_administrator("fabric").exits(0, &[])
        );
        site
    }

    /// Soft-RoCE has no counters of congestion, so these nodes' PFs get mlx5's.
    fn start_light_node(&self, number: u8) -> LightNode {
        let mut node = LightNode::create(
            &self.deployment,
            &self.switches,
            usize::from(number > 3),
            number,
        );
        fs::create_dir_all(
            node.tree
                .directory("0000:09:00.0")
                .join("infiniband/mlx5_pf"),
        )
        .unwrap();
        Tree::write(
            &node
                .tree
                .path("sys/class/infiniband/mlx5_pf/ports/1/hw_counters/np_cnp_sent"),
            "7",
        );
        node.start_agent("");
        node
    }

    #[track_caller]
    pub fn wait_for(&self, troubles: &[&str]) -> serde_json::Value {
        wait_for_ports(&self.deployment, PORTS, troubles)
    }
}

/// The example's NADs, with both racks' ToRs and with Soft-RoCE.
fn apply_networks(deployment: &Deployment, switches: &Switches) {
    for mut nad in lab::yaml_file("conf-examples/two-rails.nad.yaml") {
        let mut config: serde_json::Value =
            serde_json::from_str(nad["spec"]["config"].as_str().unwrap()).unwrap();
        config["plugins"][0]["rdma"] = json!({"soft": true});
        config["plugins"][0]["ipam"]["tors"] = json!(switches.tors());
        (nad["spec"]["config"], nad["metadata"]["namespace"]) =
            (json!(config.to_string()), json!("default"));
        deployment.apply_object(&nad);
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if thread::panicking() {
            let report = "kubectl get pods,events -A -o wide
                for pod in $(kubectl -n railyard get pods -o name | grep /railyard-); do
                kubectl -n railyard logs --tail 30 $pod; done";
            eprintln!("{}", sh(&format!("(set +e; {report}) 2>&1 || true")));
        }
    }
}
