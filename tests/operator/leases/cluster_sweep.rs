//! The work that one agent does for the whole cluster, and what idle agents ask of the API server.

use kube::ResourceExt;
use serde_json::json;
use support::operator::Agent;
use support::{Pod, sh, wait_until};

use super::world::{LEASES, NODES, PODS, World, holder, only, outcomes, wait_for_runs};
use crate::network;

fn finding(agent: &Agent, action: &str) -> Option<f64> {
    agent.metric(&format!(
        r#"railyard_sweep_findings{{sweep="cluster",action="{action}"}}"#
    ))
}

fn is_coordinator(agent: &Agent) -> bool {
    agent.metric("railyard_coordinator") == Some(1.0)
}

#[test]
fn a_crashed_nodes_address_goes_only_with_its_pod_the_taint_and_the_grace_and_its_late_del_is_harmless()
 {
    let (world, next) = (World::create(), Pod::create());
    let (pod, config) = (world.pod_on("a"), only("10.40.1.17"));
    world.ipam_on("a", &config, &pod).add().ok();
    let stays = |agent: &Agent, why: &str| {
        wait_for_runs(agent, "cluster-sweep", 2);
        assert_eq!(world.cluster.holders(), [holder(&pod)], "{why}");
    };

    let hasty = world.start_agent("--grace 0s");
    wait_until("the agent coordinates", || is_coordinator(&hasty));
    world.node("a", false);
    world.set_out_of_service("a", true);
    wait_until("the agent has seen the taint", || {
        finding(&hasty, "kept") == Some(1.0)
    });
    stays(&hasty, "its pod exists");
    world.set_out_of_service("a", false);
    world.delete(PODS, &pod.name);
    stays(&hasty, "its node is only NotReady");
    world.delete(NODES, "a");
    stays(&hasty, "its node is only deleted");
    drop(hasty);

    world.set_out_of_service("a", true);
    let _successor = world.register(Pod::named(&pod.name), "b", &json!({}));
    let waiting_agent = world.start_agent("--grace 1h");
    wait_until("the grace has begun", || {
        finding(&waiting_agent, "waiting") == Some(1.0)
    });
    stays(&waiting_agent, "the grace has not passed");
    drop(waiting_agent);
    let _agent = world.start_agent("--grace 500ms");
    wait_until("the address is free", || world.cluster.leases().is_empty());

    world.ipam_on("b", &config, &next).add().ok();
    let taken = world.cluster.leases();
    world.ipam_on("a", &config, &pod).del().ok();
    assert_eq!(
        (world.cluster.holders(), world.cluster.leases()),
        (vec![holder(&next)], taken)
    );
}

#[test]
fn the_command_waits_out_the_grace_itself() {
    let (world, pod) = (World::create(), Pod::create());
    world.ipam_on("a", &only("10.1.0.1"), &pod).add().ok();
    world.set_out_of_service("a", true);
    assert_eq!(
        world.outcomes("sweep --only cluster --dry-run", 0),
        ["waiting 10.1.0.1"]
    );
    assert_eq!(
        world.outcomes("sweep --only cluster --dry-run --grace 0s", 0),
        ["freed 10.1.0.1"]
    );
    assert_eq!(world.cluster.holders(), [holder(&pod)]);
    assert_eq!(
        outcomes(&world.on_node("sweep --grace 200ms -o json").json(0)),
        ["freed 10.1.0.1"]
    );
    assert_eq!(world.cluster.leases(), []);
}

#[test]
fn a_deleted_nodes_addresses_are_marked_at_once_kept_if_it_returns_and_freed_after_an_hour() {
    let (world, mark) = (World::create(), "railyard.cni/orphaned-since");
    let [replaced, deleted] = [("a", "10.1.0.1"), ("b", "10.1.0.2")].map(|(node, address)| {
        let pod = world.pod_on(node);
        world.node(node, true);
        world.ipam_on(node, &only(address), &pod).add().ok();
        world.see_from_afar(address);
        pod
    });
    let marked = || {
        world
            .cluster
            .leases()
            .iter()
            .filter(|lease| lease.annotations().contains_key(mark))
            .count()
    };
    let agent = world.start_agent("");
    ["a", "b"]
        .into_iter()
        .for_each(|node| world.delete(NODES, node));
    world.put(
        NODES,
        "a",
        json!({"status": {"nodeInfo": {"machineID": "another", "systemUUID": "another"}}}),
    );
    wait_until("the agent has seen it", || {
        finding(&agent, "waiting") == Some(1.0)
    });
    wait_for_runs(&agent, "cluster-sweep", 2);
    assert_eq!(marked(), 0, "their pods exist");

    [&replaced, &deleted]
        .into_iter()
        .for_each(|pod| world.delete(PODS, &pod.name));
    wait_until("both are marked and counted", || {
        marked() == 2 && finding(&agent, "waiting") == Some(2.0)
    });
    world
        .as_administrator("ip list")
        .exits(0, &[&format!("{} (its node is gone)", holder(&deleted))]);
    world
        .as_administrator("doctor --only cluster")
        .exits(0, &["2 addresses are held for nodes that are gone: a, b"]);
    assert_eq!(
        world.outcomes("sweep --only cluster", 0),
        ["waiting 10.1.0.1", "waiting 10.1.0.2"]
    );
    world.node("b", false);
    wait_until("the mark has gone", || marked() == 1);
    world.delete(NODES, "b");
    wait_until("the mark is back", || marked() == 2);

    // The hour is the Lease's, so another agent need not begin it again.
    drop(agent);
    for (address, minutes) in [("10.1.0.1", 61), ("10.1.0.2", 50)] {
        let mut lease = world.get(LEASES, address);
        lease["metadata"]["annotations"][mark] =
            json!(sh(&format!("date -u -d '{minutes} minutes ago' +%FT%TZ")));
        world.put(LEASES, address, lease);
    }
    let agent = world.start_agent("");
    wait_until("the older is freed", || {
        world.cluster.holders() == [holder(&deleted)]
    });
    wait_for_runs(&agent, "cluster-sweep", 2);
    assert_eq!(world.cluster.holders(), [holder(&deleted)]);
}

#[test]
fn the_runbook_for_a_removed_node_frees_its_addresses_and_no_others() {
    let world = World::create();
    let [removed, stays] =
        [("gpu-17", "10.1.0.1"), ("gpu-18", "10.1.0.2")].map(|(node, address)| {
            let pod = world.pod_on(node);
            world.node(node, node != "gpu-17");
            world.ipam_on(node, &only(address), &pod).add().ok();
            world.see_from_afar(address);
            pod
        });
    assert!(
        world
            .follow_runbook("## A node is removed", 0)
            .unwrap()
            .contains(&holder(&removed))
    );
    world.follow_runbook("## A node is removed", 1).unwrap();
    assert_eq!(
        (world.cluster.holders(), world.get(NODES, "gpu-17")),
        (vec![holder(&stays)], json!(null))
    );
}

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
fn one_agent_counts_the_ranges_idle_ones_ask_for_one_lease_a_run_and_another_takes_over() {
    let (world, pods) = (World::create(), [(); 3].map(|()| Pod::create()));
    let config = network("10.1.0.0/28");
    world.nad("rail0", &config);
    world.as_administrator("ip exclude 10.1.0.1").exits(0, &[]);
    let mut agents = Vec::new();
    for (node, pod) in ["a", "b", "c"].into_iter().zip(&pods) {
        world.node(node, true);
        world.ipam_on(node, &config, pod).add().ok();
        agents.push(world.agent_on(node, ""));
        agents.last().unwrap().wait_until_ready();
    }
    let usage = |agent: &Agent| {
        let labels = r#"range="10.1.0.0/28",space="",tor="",nads="default/rail0""#;
        ["used", "excluded", "free"].map(|state| {
            agent.metric(&format!(
                r#"railyard_range_addresses{{{labels},state="{state}"}}"#
            ))
        })
    };
    let counted = [3.0, 1.0, 10.0].map(Some);
    wait_until("the first agent has counted", || {
        usage(&agents[0]) == counted
    });
    assert_eq!(
        agents.iter().map(is_coordinator).collect::<Vec<_>>(),
        [true, false, false]
    );
    assert_eq!(usage(&agents[1]), [None; 3]);

    let due = || {
        agents[0].runs("election", "ok")
            + agents
                .iter()
                .map(|agent| agent.runs("node-sweep", "ok"))
                .sum::<f64>()
    };
    let (due_before, before) = (due(), requests());
    wait_for_runs(&agents[2], "node-sweep", 8);
    let (asked, due) = (requests() - before, due() - due_before);
    assert!(
        asked > 0.0 && asked <= due + 4.0,
        "{asked} requests, for {due} renewals and runs"
    );

    agents.remove(0);
    wait_until("one other agent has taken over", || {
        agents
            .iter()
            .filter(|agent| usage(agent) == counted)
            .count()
            == 1
    });
}
