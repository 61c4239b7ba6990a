//! The cluster's sweep, once and by the controller.

use kube::ResourceExt;
use serde_json::json;
use support::{Daemon, Pod, sh, wait_until};

use super::world::{LEASES, NODES, PODS, World, holder, only, outcomes, wait_for_runs};

fn finding(controller: &Daemon, action: &str) -> Option<f64> {
    controller.metric(&format!(
        r#"railyard_sweep_findings{{sweep="cluster",action="{action}"}}"#
    ))
}

#[test]
fn a_crashed_nodes_address_goes_only_with_its_pod_the_taint_and_the_grace_and_its_late_del_is_harmless()
 {
    let (world, next) = (World::create(), Pod::create());
    let (pod, config) = (world.pod_on("a"), only("10.40.1.17"));
    world.ipam_on("a", &config, &pod).add().ok();
    let stays = |controller: &Daemon, why: &str| {
        wait_for_runs(controller, "cluster-sweep", 2);
        assert_eq!(world.cluster.holders(), [holder(&pod)], "{why}");
    };

    let hasty = world.start_controller("--grace 0s");
    hasty.wait_until_ready();
    world.node("a", false);
    world.set_out_of_service("a", true);
    wait_until("the controller has seen the taint", || {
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
    let waiting_controller = world.start_controller("--grace 1h");
    wait_until("the grace has begun", || {
        finding(&waiting_controller, "waiting") == Some(1.0)
    });
    stays(&waiting_controller, "the grace has not passed");
    drop(waiting_controller);
    let controller = world.start_controller("--grace 500ms");
    wait_until("the address is free", || world.cluster.leases().is_empty());
    // It would mark the next Lease, since there is no Node b.
    drop(controller);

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
    let controller = world.start_controller("");
    ["a", "b"]
        .into_iter()
        .for_each(|node| world.delete(NODES, node));
    world.put(
        NODES,
        "a",
        json!({"status": {"nodeInfo": {"machineID": "another", "systemUUID": "another"}}}),
    );
    wait_until("the controller has seen it", || {
        finding(&controller, "waiting") == Some(1.0)
    });
    wait_for_runs(&controller, "cluster-sweep", 2);
    assert_eq!(marked(), 0, "their pods exist");

    [&replaced, &deleted]
        .into_iter()
        .for_each(|pod| world.delete(PODS, &pod.name));
    wait_until("both are marked and counted", || {
        marked() == 2 && finding(&controller, "waiting") == Some(2.0)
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

    // The hour is the Lease's, so another controller need not begin it again.
    drop(controller);
    for (address, minutes) in [("10.1.0.1", 61), ("10.1.0.2", 50)] {
        let mut lease = world.get(LEASES, address);
        lease["metadata"]["annotations"][mark] =
            json!(sh(&format!("date -u -d '{minutes} minutes ago' +%FT%TZ")));
        world.put(LEASES, address, lease);
    }
    let controller = world.start_controller("");
    wait_until("the older is freed", || {
        world.cluster.holders() == [holder(&deleted)]
    });
    wait_for_runs(&controller, "cluster-sweep", 2);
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
