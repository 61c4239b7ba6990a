//! What the controller tells operators and agents, and what idle agents then ask of the API server.

use support::operator::NODE;
use support::{Daemon, Pod, sh, try_sh, wait_until};

use super::world::{LEASES, World, holder, only, wait_for_runs};
use crate::network;

/// All that service accounts have asked, by the API server's own count.
fn requests() -> f64 {
    let series =
        r#"^apiserver_flowcontrol_dispatched_requests_total{flow_schema="service-accounts""#;
    sh(&format!(
        "kubectl get --raw /metrics | grep '{series}' | cut -d ' ' -f 2"
    ))
    .parse()
    .unwrap()
}

#[test]
fn the_controller_counts_the_ranges_and_idle_agents_ask_for_one_lease_a_run() {
    let (world, pods) = (World::create(), [(); 6].map(|()| Pod::create()));
    let config = network("10.1.0.0/28");
    world.nad("rail0", &config);
    world.as_administrator("ip exclude 10.1.0.1").exits(0, &[]);
    let mut agents = Vec::new();
    for (node, pods) in ["a", "b", "c"].into_iter().zip(pods.chunks(2)) {
        world.node(node, true);
        for pod in pods {
            world.ipam_on(node, &config, pod).add().ok();
        }
        agents.push(world.agent_on(node, ""));
    }
    let controller = world.start_controller("");
    let usage = |daemon: &Daemon| {
        let labels = r#"range="10.1.0.0/28",space="",tor="",nads="default/rail0""#;
        ["used", "excluded", "free"].map(|state| {
            daemon.metric(&format!(
                r#"railyard_range_addresses{{{labels},state="{state}"}}"#
            ))
        })
    };
    wait_until("the controller has counted", || {
        usage(&controller) == [6.0, 1.0, 7.0].map(Some)
    });
    wait_until("every node has its index", || {
        world.indexed_nodes() == ["a", "b", "c"]
    });
    for agent in &agents {
        agent.wait_until_ready();
        wait_for_runs(agent, "node-sweep", 1);
        assert_eq!(usage(agent), [None; 3]);
    }

    let runs = || {
        agents
            .iter()
            .map(|agent| agent.runs("node-sweep", "ok"))
            .sum::<f64>()
    };
    let (runs_before, before) = (runs(), requests());
    wait_for_runs(&agents[2], "node-sweep", 8);
    let (asked, runs) = (requests() - before, runs() - runs_before);
    assert!(
        asked > 0.0 && asked <= runs + 4.0,
        "{asked} requests, for {runs} runs"
    );
}

#[test]
fn an_agent_that_the_index_tells_of_a_vanished_lease_puts_it_back_long_before_its_next_run() {
    let (world, pods) = (World::create(), [(); 2].map(|()| Pod::create()));
    let calls = [("10.1.0.1", &pods[0]), ("10.1.0.2", &pods[1])]
        .map(|(address, pod)| world.ipam(&only(address), pod));
    for call in &calls {
        call.add().ok();
    }
    // Two at once, as during a rollout.
    let _controllers = [(); 2].map(|()| world.start_controller(""));
    wait_until("the node has its index", || world.indexed_nodes() == [NODE]);
    let agent =
        Daemon::start(world.node_command("agent --port 0 --interval 1h --no-device-plugin"));
    wait_until("the agent has made a run", || {
        agent.runs("node-sweep", "ok") > 0.0
    });

    let holders = world.cluster.holders();
    for address in ["10.1.0.1", "10.1.0.2", "10.1.0.1"] {
        world.delete(LEASES, address);
        wait_until("the Lease is back", || world.cluster.holders() == holders);
    }
    world.delete_all(LEASES);
    wait_until("both are back", || world.cluster.holders() == holders);

    calls[0].del().ok();
    assert_eq!(world.cluster.holders(), [holder(&pods[1])]);
    calls[1].del().ok();
    wait_until("the index has gone", || world.indexed_nodes().is_empty());
    assert_eq!(world.cluster.leases(), []);
}

#[test]
fn the_controller_cannot_change_the_device_config() {
    let world = World::create();
    let kubeconfig = world.controller_kubeconfig();
    wait_until("the policy refuses it", || {
        try_sh(&format!(
            "kubectl --kubeconfig {kubeconfig:?} delete configmap railyard-devices --dry-run=server"
        ))
        .is_err_and(|refusal| refusal.contains("only the indexes"))
    });
}
