//! `railyard ip`.

use serde_json::{Value, json};
use support::Pod;
use support::operator::{NODE, Run, railyard};

use super::world::{LEASES, NODES, PODS, World, holder, only};
use crate::network;

fn two_tors() -> Value {
    json!({"cniVersion": "1.0.0", "name": "rails", "ipam": {"type": "ipam-whereabouts-rs", "tors": [
        {"name": "tor-a", "range": "10.2.0.0/28", "gateway": "10.2.0.1", "nodes": ["a"]},
        {"name": "tor-b", "range": "fd00:2::/64", "nodes": ["b"]}
    ]}})
}

fn column(rows: &Value, key: &str) -> Vec<String> {
    let mut cells: Vec<String> = rows
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row[key].as_str().unwrap().into())
        .collect();
    cells.sort();
    cells
}

#[test]
fn list_shows_holders_by_range_node_or_pod_and_the_usage_of_each_tor() {
    let (world, [first, second, third]) = (World::create(), ["w-1", "w-2", "w-3"].map(Pod::named));
    for (name, config) in [
        ("rail0", two_tors()),
        ("rail1", two_tors()),
        ("bad", network("10.0.0.0/33")),
    ] {
        world.nad(name, &config);
    }
    world
        .as_administrator("ip exclude 10.2.0.12/31 --reason storage")
        .exits(0, &[]);
    for (node, pod) in [("a", &first), ("a", &second), ("b", &third)] {
        world.ipam_on(node, &two_tors(), pod).add().ok();
    }

    let list = |arguments: &str| {
        world
            .as_administrator(&format!("ip list -o json {arguments}"))
            .json(0)
    };
    let usage = json!({
        "space": "", "range": "10.2.0.0/28", "tor": "tor-a", "size": 13, "used": 2, "excluded": 2, "free": 9,
        "networks": ["default/rail0", "default/rail1"]
    });
    assert_eq!(list("--summary --tor tor-a"), json!({"ranges": [usage]}));
    let excluded = "excluded: storage".to_owned();
    for (filter, holders, tors) in [
        (
            "--node a",
            vec![holder(&first), holder(&second)],
            vec!["tor-a"],
        ),
        ("--pod w-3", vec![holder(&third)], vec!["tor-b"]),
        ("--pod default/w-1", vec![holder(&first)], vec!["tor-a"]),
        ("--range fd00::/16", vec![holder(&third)], vec!["tor-b"]),
        (
            "--range 10.2.0.12-10.2.0.13",
            vec![excluded.clone(), excluded],
            vec!["tor-a"],
        ),
        ("--space other", vec![], vec![]),
    ] {
        let report = list(filter);
        assert_eq!(column(&report["addresses"], "holder"), holders, "{filter}");
        assert_eq!(column(&report["ranges"], "tor"), tors, "{filter}");
    }
    let row = &list("--tor tor-b")["addresses"][0];
    assert_eq!(
        (&row["pod"]["uid"], &row["containerId"]),
        (&json!(third.uid), &json!(third.container_id))
    );
    let parts = [
        "HOLDER",
        "default/w-3/net1",
        "FREE",
        "18446744073709551613",
        "NAD default/bad",
        "10.0.0.0/33",
    ];
    world.as_administrator("ip list").exits(0, &parts);
    world
        .as_administrator("ip list --tor tor-c")
        .exits(1, &["tor-c", "--summary"]);
}

#[test]
fn an_exclusion_keeps_addresses_from_pods_until_it_is_undone_and_never_takes_a_pods() {
    let (world, first, second) = (World::create(), Pod::create(), Pod::create());
    let three = network("10.1.0.4-10.1.0.6/24");
    world.ipam(&only("10.1.0.5"), &first).add().ok();
    let first_time = [
        "excluded 10.1.0.4",
        "kept 10.1.0.5",
        "excluded 10.1.0.6",
        "excluded 10.1.0.7",
    ];
    assert_eq!(
        world.outcomes("ip exclude 10.1.0.4/30 --dry-run", 3),
        first_time
    );
    assert_eq!(world.cluster.holders(), [holder(&first)]);
    assert_eq!(world.outcomes("ip exclude 10.1.0.4/30", 3), first_time);
    assert_eq!(
        world.outcomes("ip exclude 10.1.0.4", 0),
        ["unchanged 10.1.0.4"]
    );
    world
        .ipam(&three, &second)
        .add()
        .refused(110, &["2 by exclusions"]);

    world
        .as_administrator("ip unexclude 10.1.0.0/24 --dry-run")
        .exits(0, &["freed (dry run)"]);
    assert_eq!(
        world.outcomes("ip unexclude 10.1.0.0/24 --space other", 0),
        [""; 0]
    );
    assert_eq!(
        world.outcomes("ip unexclude 10.0.0.0/8", 0),
        ["freed 10.1.0.4", "freed 10.1.0.6", "freed 10.1.0.7"]
    );
    assert_eq!(world.cluster.holders(), [holder(&first)]);
    world.ipam(&three, &second).add().ok();
}

#[test]
fn bad_input_is_named_and_changes_nothing() {
    let world = World::create();
    world
        .as_administrator("ip exclude 10.1.0.300")
        .exits(2, &["10.1.0.300", "CIDR"]);
    world
        .as_administrator("ip exclude fd00::/64")
        .exits(1, &["more than 1024", "ipam.exclude"]);
    world.as_administrator("ip release").exits(2, &["ADDRESS"]);
    world
        .as_administrator("ip release 10.1.0.1 --node a")
        .exits(2, &["--node"]);
    Run::from_command(&mut railyard("ip list")).exits(1, &["KUBECONFIG"]);
    let mut named = network("10.1.0.0/24");
    named["ipam"]["network_name"] = "Blue".into();
    world.nad("blue", &named);
    world
        .as_administrator("ip exclude 10.1.0.9 --dry-run")
        .exits(0, &["did you mean --space \"Blue\""]);
    assert_eq!(world.cluster.leases(), []);
}

#[test]
fn release_shows_what_it_would_free_and_refuses_what_is_provably_alive() {
    let world = World::create();
    let [running, deleted] = ["10.1.0.1", "10.1.0.2"].map(|address| {
        let pod = world.pod_on("far");
        world.ipam_on("far", &only(address), &pod).add().ok();
        world.see_from_afar(address);
        pod
    });
    world.node("far", true);
    world.delete(PODS, &deleted.name);
    let _successor = world.register(Pod::named(&deleted.name), "far", &json!({}));
    let here = world.pod_on(NODE);
    world.ipam(&only("10.1.0.3"), &here).add().ok();

    // The deleted pod's sandbox may live on, as after a delete by force.
    world
        .as_administrator("ip release 10.1.0.2 --yes")
        .exits(3, &["far is Ready", "`railyard sweep` there"]);
    assert_eq!(
        world.outcomes("ip release --node far --yes", 3),
        ["kept 10.1.0.1", "kept 10.1.0.2"]
    );

    world.delete(NODES, "far");
    let another = json!({"machineID": "another", "systemUUID": "another"});
    world.put(
        NODES,
        "far",
        json!({"status": {"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": another}}),
    );
    world
        .as_administrator("ip release --node far")
        .exits(3, &["freed (dry run)", "which is Ready", "--yes"]);
    assert_eq!(
        world.outcomes("ip release 10.1.0.2 --yes --dry-run", 0),
        ["freed 10.1.0.2"]
    );
    assert_eq!(world.cluster.leases().len(), 3);
    assert_eq!(
        world.outcomes("ip release --node far --yes", 3),
        ["kept 10.1.0.1", "freed 10.1.0.2"]
    );
    assert!(world.cluster.holders().contains(&holder(&running)));
    world.node("far", false);
    assert_eq!(
        world.outcomes("ip release --node far --yes", 0),
        ["freed 10.1.0.1"]
    );

    world
        .as_administrator("ip release 10.1.0.3 --yes")
        .exits(3, &["its sandbox exists"]);
    here.crash();
    assert_eq!(
        world.outcomes("ip release 10.1.0.3 --yes", 0),
        ["freed 10.1.0.3"]
    );
    world.put(
        LEASES,
        "10.1.0.4",
        json!({"spec": {"holderIdentity": "made by hand"}}),
    );
    assert_eq!(
        world.outcomes("ip release 10.1.0.4 --yes", 0),
        ["freed 10.1.0.4"]
    );
    assert_eq!(world.cluster.leases(), []);
}
