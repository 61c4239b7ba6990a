//! A real restore of etcd, under an API server that keeps running and under one that starts anew.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::json;
use support::operator::{NODE, PLUGIN_KUBECONFIG};
use support::{Daemon, Pod, SpareServer, sh, try_sh, wait_until};

use super::world::{World, only};

/// An etcd for the Leases alone, so that the rest of the lab keeps its state.
struct Etcd(Child);

impl Etcd {
    const URL: &str = "http://127.0.0.1:2479";

    fn start(directory: &Path) -> Self {
        let mut etcd = Command::new("etcd");
        etcd.args([
            "--listen-client-urls",
            Self::URL,
            "--advertise-client-urls",
            Self::URL,
        ]);
        etcd.args(["--listen-peer-urls", "http://127.0.0.1:2480", "--data-dir"])
            .arg(directory.join("live"));
        Self(etcd.stderr(Stdio::null()).spawn().unwrap())
    }

    fn restart_after(&mut self, directory: &Path, script: &str) {
        self.stop();
        sh(&format!("cd {directory:?}; {script}"));
        *self = Self::start(directory);
    }

    fn stop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.stop();
    }
}

fn recreated(agent: &Daemon) -> f64 {
    agent
        .metric(r#"railyard_sweep_changes_total{sweep="node",action="recreated"}"#)
        .unwrap_or_default()
}

#[test]
fn the_agent_makes_the_lost_leases_again_whatever_the_servers_cache_says_and_does_not_wait_for_its_next_run()
 {
    let (world, directory, pods) = (
        World::create(),
        tempfile::tempdir().unwrap(),
        [(); 3].map(|()| Pod::create()),
    );
    let mut etcd = Etcd::start(directory.path());
    let mut server = SpareServer::start(&[format!(
        "--etcd-servers-overrides=coordination.k8s.io/leases#{}",
        Etcd::URL
    )]);
    let controller_kubeconfig = world.controller_kubeconfig();
    for kubeconfig in [
        world.agent_kubeconfig(),
        controller_kubeconfig.clone(),
        PLUGIN_KUBECONFIG.into(),
    ] {
        fs::write(
            &kubeconfig,
            fs::read_to_string(&kubeconfig)
                .unwrap()
                .replace(":6443", ":6444"),
        )
        .unwrap();
    }
    server.wait_until_ready();
    let exists = |name: &str| {
        let (kubeconfig, namespace) = (world.agent_kubeconfig(), &world.cluster.namespace);
        try_sh(&format!("kubectl --kubeconfig {kubeconfig:?} -n {namespace} get lease {name} --request-timeout 5s"))
            .is_ok()
    };
    world.ipam(&only("10.1.0.1"), &pods[0]).add().ok();
    etcd.restart_after(directory.path(), "cp -r live backup");
    wait_until("etcd is back", || exists("10.1.0.1"));
    world.ipam(&only("10.1.0.2"), &pods[1]).add().ok();
    world.ipam(&only("10.1.0.3"), &pods[2]).add().ok();
    let restore = "rm -r live; cp -r backup live";
    let has_read_all = |agent: &Daemon| agent.metric("railyard_node_addresses") == Some(3.0);

    let start_controller =
        || world.start_controller(&format!("--kubeconfig {}", controller_kubeconfig.display()));
    let controller = start_controller();
    wait_until("the node has its index", || world.indexed_nodes() == [NODE]);
    let agent = world.start_agent("--no-device-plugin");
    wait_until("the agent has read them", || has_read_all(&agent));
    etcd.restart_after(directory.path(), restore);
    wait_until("the agent has made both again", || recreated(&agent) == 2.0);
    assert!(exists("10.1.0.2") && exists("10.1.0.3"));
    drop((agent, controller));

    server.restart();
    server.wait_until_ready();
    let agent =
        Daemon::start(world.node_command("agent --port 0 --interval 1h --no-device-plugin"));
    wait_until("the agent has made a run", || {
        has_read_all(&agent) && agent.runs("node-sweep", "ok") == 1.0
    });
    server.stop();
    etcd.restart_after(directory.path(), restore);
    server.restart();
    wait_until(
        "the agent has made both again, long before its next run",
        || recreated(&agent) == 2.0,
    );
    let _controller = start_controller();
    sh(&format!(
        "kubectl -s https://127.0.0.1:6444 -n {} delete lease 10.1.0.1",
        world.cluster.namespace
    ));
    wait_until("it has made a deleted one again", || {
        recreated(&agent) == 3.0
    });
}

#[test]
fn the_runbook_for_a_restore_names_the_newer_of_two_pods_with_one_address() {
    let world = World::create();
    let (old, new) = (world.pod_on(NODE), world.pod_on("other"));
    world.node("other", true);
    world.ipam(&only("10.1.0.1"), &old).add().ok();
    world.delete_all(super::world::LEASES);
    world.ipam_on("other", &only("10.1.0.1"), &new).add().ok();
    world.put(super::world::NODES, NODE, json!({}));
    let _agent = world.start_agent("");
    let printed = || world.follow_runbook("## etcd is restored", 0).unwrap();
    wait_until("the runbook shows the pod to replace", || {
        printed().contains(&format!("pod/{}", new.name))
    });
    assert!(!printed().contains(&format!("pod/{} ", old.name)));
}
