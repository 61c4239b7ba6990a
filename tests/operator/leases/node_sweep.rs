//! The sweep of a node, once and by its agent.

use std::fs;

use k8s_openapi::api::events::v1::Event;
use kube::Api;
use kube::api::ListParams;
use serde_json::json;
use support::operator::{NODE, PLUGIN_KUBECONFIG, Run, railyard};
use support::{Netns, Pod, sh, wait_until};

use super::world::{LEASES, World, holder, only, outcomes, wait_for_runs};

fn sweep(world: &World, arguments: &str, status: i32) -> Vec<String> {
    outcomes(
        &world
            .on_node(&format!("sweep -o json {arguments}"))
            .json(status),
    )
}

fn records() -> usize {
    sh("find /var/lib/cni/railyard/ipam -type f")
        .lines()
        .count()
}

#[test]
fn a_sweep_frees_dead_sandboxes_and_unfinished_dels_and_nothing_else() {
    let (world, [live, dead, deleted, held, other]) =
        (World::create(), [(); 5].map(|()| Pod::create()));
    for (address, pod) in [
        ("10.1.0.1", &live),
        ("10.1.0.2", &dead),
        ("10.1.0.3", &deleted),
        ("10.1.0.4", &held),
    ] {
        world.ipam(&only(address), pod).add().ok();
    }
    world.node("other", true);
    world.ipam_on("other", &only("10.1.0.5"), &other).add().ok();
    let kubeconfig = fs::read(PLUGIN_KUBECONFIG).unwrap();
    fs::write(PLUGIN_KUBECONFIG, "cut short").unwrap();
    world
        .ipam(&only("10.1.0.3"), &deleted)
        .del()
        .refused(11, &[]);
    fs::write(PLUGIN_KUBECONFIG, kubeconfig).unwrap();
    [&dead, &other].into_iter().for_each(Pod::crash);
    let _process_inside = held.netns.open();
    held.netns.unmount();

    assert_eq!(
        sweep(&world, "--dry-run", 0),
        ["freed 10.1.0.2", "freed 10.1.0.3"]
    );
    assert_eq!((world.cluster.leases().len(), records()), (5, 4));
    assert_eq!(sweep(&world, "", 0), ["freed 10.1.0.2", "freed 10.1.0.3"]);
    let left: Vec<_> = world
        .cluster
        .leases()
        .into_iter()
        .filter_map(|lease| lease.metadata.name)
        .collect();
    assert_eq!(
        (left, records()),
        (
            ["10.1.0.1", "10.1.0.4", "10.1.0.5"]
                .map(String::from)
                .into(),
            2
        )
    );
    world.on_node("sweep").exits(0, &["Nothing to do."]);
}

#[test]
fn a_sweep_that_cannot_see_the_hosts_namespaces_frees_nothing_and_says_why() {
    let (world, live, dead) = (World::create(), Pod::create(), Pod::create());
    world.ipam(&only("10.1.0.1"), &live).add().ok();
    world.ipam(&only("10.1.0.2"), &dead).add().ok();
    dead.crash();
    // As in a pod without hostNetwork and without the host's mounts, which still reaches the API server.
    let container = Netns::new("container");
    let listener = container.enter(|| std::net::TcpListener::bind("127.0.0.1:6443").unwrap());
    std::thread::spawn(move || support::relay(&listener, "127.0.0.1:6443"));
    let script = r#"mount -t tmpfs none /run/netns; exec "$@""#;
    let wrapper = ["unshare", "--mount", "sh", "-ec", script, "sh"];
    let mut blind = support::wrapped(&wrapper, &world.node_command("sweep -o json"));

    let report = container.enter(|| Run::from_command(&mut blind)).json(3);
    assert_eq!(outcomes(&report), ["kept 10.1.0.1", "kept 10.1.0.2"]);
    assert!(
        report[0]["note"].as_str().unwrap().contains("hostNetwork"),
        "{report}"
    );
    assert_eq!((world.cluster.leases().len(), records()), (2, 2));
}

#[test]
fn the_file_store_is_swept_with_no_cluster() {
    let (world, dead, next) = (World::create(), Pod::create(), Pod::create());
    let mut config = only("10.1.0.1");
    config["ipam"]["datastore"] = "file".into();
    world.ipam(&config, &dead).add().ok();
    dead.crash();
    assert_eq!(
        outcomes(&Run::from_command(&mut railyard("sweep --no-cluster -o json")).json(0)),
        ["freed 10.1.0.1"]
    );
    world.ipam(&config, &next).add().ok();
}

#[test]
fn the_agent_frees_a_dead_sandboxs_address_and_recreates_a_live_ones_lease() {
    let (world, live, dead) = (World::create(), Pod::create(), Pod::create());
    let agent = world.start_agent("");
    let changes = |action| {
        agent.metric(&format!(
            r#"railyard_sweep_changes_total{{sweep="node",action="{action}"}}"#
        ))
    };
    let result = world.ipam(&only("10.1.0.1"), &live).add().ok();
    world.ipam(&only("10.1.0.2"), &dead).add().ok();
    wait_until("the agent counts both", || {
        agent.metric("railyard_node_addresses") == Some(2.0)
    });
    dead.crash();
    wait_until("the dead one is freed", || changes("freed") == Some(1.0));
    assert_eq!(world.cluster.holders(), [holder(&live)]);

    let before = world.get(LEASES, "10.1.0.1");
    world.delete(LEASES, "10.1.0.1");
    wait_until("the Lease is back", || changes("recreated") == Some(1.0));
    assert_eq!(
        world.get(LEASES, "10.1.0.1")["metadata"]["annotations"],
        before["metadata"]["annotations"]
    );
    world.ipam(&only("10.1.0.1"), &live).check(&result).ok();
    world.ipam(&only("10.1.0.1"), &live).del().ok();
    wait_for_runs(&agent, "node-sweep", 1);
    assert_eq!((world.cluster.leases(), records()), (vec![], 0));
}

#[test]
fn a_sweep_writes_a_live_pods_lost_record_again_so_that_its_add_and_its_repair_work() {
    let (world, pod, config) = (
        World::create(),
        Pod::create(),
        crate::network("10.1.0.0/24"),
    );
    let result = world.ipam(&config, &pod).add().ok();
    let address = support::rig::address_in(&result);
    for damage in ["rm", "truncate -s 9"] {
        sh(&format!("{damage} /var/lib/cni/railyard/ipam/attached/*"));
        assert_eq!(
            sweep(&world, "--dry-run", 0),
            [format!("recorded {address}")]
        );
        assert_eq!(sweep(&world, "", 0), [format!("recorded {address}")]);
        assert_eq!(
            (
                world.ipam(&config, &pod).add().ok(),
                world.cluster.leases().len()
            ),
            (result.clone(), 1)
        );
    }
    world.delete(LEASES, &address);
    assert_eq!(sweep(&world, "", 0), [format!("recreated {address}")]);
}

#[test]
fn the_address_of_a_networks_master_is_kept_from_the_pods_of_other_nodes() {
    let (world, pod) = (World::create(), Pod::create());
    sh("ip link add uplink up type veth peer name uplink-tor; ip address add 10.1.7.1/30 dev uplink
        ip address add 10.1.8.1/30 dev uplink-tor");
    let ipam = json!({"type": "ipam-whereabouts-rs", "pf_subnet": {"ipv4": {}}});
    world.nad(
        "near",
        &json!({"type": "macvlan", "master": "uplink", "ipam": ipam}),
    );
    world.nad(
        "far",
        &json!({"type": "macvlan", "master": "uplink-tor", "ipam": only("10.1.0.1")["ipam"]}),
    );
    let first = sweep(&world, "", 0);
    sh("ip address del 10.1.7.1/30 dev uplink");
    let refusal = world.ipam_on("other", &only("10.1.7.1"), &pod).add();
    sh("ip address add 10.1.7.2/30 dev uplink");
    let second = sweep(&world, "", 0);
    // Another machine has the address now, and the exclusion would go with the deleted Node.
    assert_eq!(
        world.outcomes("sweep --only cluster", 0),
        ["waiting 10.1.7.2"]
    );
    assert_eq!(
        sweep(&world, "--only node --node heir", 0),
        ["excluded 10.1.7.2"]
    );
    assert!(
        !world
            .get(LEASES, "10.1.7.2")
            .to_string()
            .contains("orphaned-since\":\"2")
    );
    sh("ip link delete uplink");
    assert_eq!(
        (first, second),
        (
            vec!["excluded 10.1.7.1".into()],
            ["excluded 10.1.7.2", "freed 10.1.7.1"]
                .map(String::from)
                .into()
        )
    );
    refusal.refused(110, &["1 by exclusions"]);
}

#[test]
fn the_agent_tells_a_pod_of_an_address_that_it_has_declined_and_the_controller_lifts_the_exclusion_in_time()
 {
    let (world, config) = (World::create(), crate::network("10.1.0.0/24"));
    let (_agent, controller) = (world.start_agent(""), world.start_controller(""));
    let pod = world.pod_on(NODE);
    let address = support::rig::address_in(&world.ipam(&config, &pod).add().ok());
    let declined = json!([{"address": address, "mac": "02:00:00:00:00:01"}]).to_string();
    world
        .ipam(&config, &pod)
        .env("RAILYARD_DECLINED", declined)
        .add()
        .ok();
    wait_until("the pod is told", || {
        world
            .events("AddressDeclined", &pod.name)
            .iter()
            .any(|entry| entry.contains(&address))
    });
    wait_for_runs(&controller, "cluster-sweep", 2);
    world
        .as_administrator("ip list")
        .exits(0, &["excluded: 02:00:00:00:00:01 answers for it"]);
    let mut exclusion = world.get(LEASES, &address);
    exclusion["metadata"]["annotations"]["railyard.cni/expires"] = json!("1");
    world.put(LEASES, &address, exclusion);
    wait_until("the exclusion is lifted", || {
        world.cluster.holders() == [holder(&pod)]
    });
}

#[test]
fn a_vanished_lease_that_another_has_taken_raises_a_metric_and_an_event_on_the_newer_pod_until_it_is_free()
 {
    let world = World::create();
    let (pod, other_pod) = (world.pod_on(NODE), world.pod_on("other"));
    world.node("other", true);
    world.ipam(&only("10.1.0.1"), &pod).add().ok();
    world.delete(LEASES, "10.1.0.1");
    world
        .ipam_on("other", &only("10.1.0.1"), &other_pod)
        .add()
        .ok();
    world.on_node("sweep").exits(
        3,
        &[
            "conflict",
            &holder(&other_pod),
            "it is the newer: replace it",
        ],
    );

    let agent = world.start_agent("");
    let conflicts = || agent.metric(r#"railyard_sweep_findings{sweep="node",action="conflict"}"#);
    wait_for_runs(&agent, "node-sweep", 5);
    let events: Api<Event> = Api::namespaced(world.cluster.client.clone(), "default");
    let about_pod = ListParams::default().fields(&format!("regarding.uid={}", other_pod.uid));
    let events = json!(
        world
            .cluster
            .block_on(events.list(&about_pod))
            .unwrap()
            .items
    );
    assert_eq!(
        (conflicts(), &events[0]["reason"], &events[1]),
        (Some(1.0), &json!("AddressConflict"), &json!(null))
    );
    assert!(
        events[0]["note"]
            .as_str()
            .unwrap()
            .contains(&holder(&other_pod))
            && events[0]["series"].is_null()
    );
    assert_eq!(
        (
            world.cluster.holders(),
            world.events("AddressConflict", &pod.name)
        ),
        (vec![holder(&other_pod)], vec![])
    );

    world
        .ipam_on("other", &only("10.1.0.1"), &other_pod)
        .del()
        .ok();
    wait_until("the pod has its Lease again", || {
        world.cluster.holders() == [holder(&pod)] && conflicts() == Some(0.0)
    });
}

#[test]
fn a_sweep_under_another_nodes_name_is_refused() {
    let world = World::create();
    let status = serde_json::json!({"nodeInfo": {"bootID": "another"}});
    world.put(
        super::world::NODES,
        "elsewhere",
        serde_json::json!({"status": status}),
    );
    world
        .on_node("sweep --node elsewhere")
        .exits(1, &["another boot ID"]);
}
