//! From whereabouts to Railyard.

use std::fs;

use serde_json::{Value, json};
use support::operator::{NODE, PLUGIN_KUBECONFIG};
use support::{Pod, sh, wait_until};

use super::whereabouts::{KUBECONFIG, Whereabouts, config, entry};
use super::world::{LEASES, PODS, holder, outcomes};

const IMPORT: &str = "migrate import --settle 0s";

#[test]
fn the_two_never_allocate_at_once_and_an_imported_address_is_freed_by_its_pods_del() {
    let (world, config, new) = (Whereabouts::create(), config("10.3.0.0/30"), Pod::create());
    world.nad("blue", &config);
    let first = world.running("first", "blue", &["10.3.0.1"]);
    world
        .pool("10.3.0.0-30", "10.3.0.0/30", json!({"1": entry(&first)}))
        .unwrap();
    world
        .on_node("install --upstream-names whereabouts")
        .exits(1, &["railyard migrate hold railyard"]);
    world
        .as_administrator("migrate hold railyard --dry-run")
        .exits(0, &["(dry run)"]);
    world
        .as_administrator("migrate status")
        .exits(0, &["no migration has begun"]);

    world.switch();
    world.call(&config, &new).add().refused(
        11,
        &[
            "whereabouts allocates, and Railyard's ADDs are held",
            "wait",
        ],
    );
    // A node that has not been switched yet.
    let late = world.running("late", "blue", &["10.3.0.2"]);
    world
        .pool(
            "10.3.0.0-30",
            "10.3.0.0/30",
            json!({"1": entry(&first), "2": entry(&late)}),
        )
        .unwrap();
    let imported = ["imported 10.3.0.1", "imported 10.3.0.2"];
    assert_eq!(world.outcomes("migrate import --dry-run", 0), imported);
    assert_eq!(world.cluster.leases(), []);
    assert_eq!(world.outcomes(IMPORT, 0), imported);

    // A node that was forgotten can free an address, and can neither take one nor pass one to a new sandbox.
    world
        .pool("10.3.0.0-30", "10.3.0.0/30", json!({"1": entry(&first)}))
        .unwrap();
    for refused in [
        world.pool(
            "10.3.0.0-30",
            "10.3.0.0/30",
            json!({"1": entry(&first), "2": entry(&new)}),
        ),
        world.pool(
            "10.3.0.0-30",
            "10.3.0.0/30",
            json!({"1": entry(&Pod::named("first"))}),
        ),
        world.pool("10.4.0.0-30", "10.4.0.0/30", json!({"1": entry(&new)})),
        world.reserve("10.3.0.2", &new.name),
    ] {
        assert!(refused.unwrap_err().contains("whereabouts' ADDs are held"));
    }
    world.call(&config, &new).add().refused(110, &[]);
    world.call(&config, &first).del().ok();
    world.delete(PODS, "first");
    assert_eq!(
        world.call(&config, &new).add().ok()["ips"][0]["address"],
        "10.3.0.1/30"
    );

    let before = world.cluster.leases();
    assert_eq!(world.outcomes(IMPORT, 0), ["unchanged 10.3.0.2"]);
    assert_eq!(world.cluster.leases(), before);
    world
        .as_administrator("migrate hold railyard")
        .exits(1, &["Railyard allocates", "migrate export"]);

    // A node where whereabouts' installer has put its own kubeconfig back.
    fs::remove_file(KUBECONFIG).unwrap();
    let administrator = fs::read_to_string(world.cluster.kubeconfig()).unwrap();
    fs::write(
        KUBECONFIG,
        administrator.replace(&world.cluster.namespace, "default"),
    )
    .unwrap();
    world
        .call(&config, &Pod::create())
        .add()
        .refused(11, &["belong in namespace", "upstreamNames"]);
    let mut insisting = config.clone();
    insisting["ipam"]["kubernetes"]["namespace"] = json!("default");
    world.call(&insisting, &Pod::create()).add().refused(
        11,
        &["Policy", "belong in namespace", &world.cluster.namespace],
    );
}

#[test]
fn a_sandbox_is_identified_wherever_its_runtime_mounts_it() {
    let (world, state_dir) = (Whereabouts::create(), tempfile::tempdir().unwrap());
    world.nad("blue", &config("10.3.0.0/24"));
    let (pod, path) = (
        world.running("moved", "blue", &["10.3.0.1"]),
        state_dir.path().join("netns"),
    );
    pod.netns.sh("ip address add 10.3.0.1/24 dev lo");
    sh(&format!(
        "touch {1}; mount --bind {} {1}",
        pod.netns.path().display(),
        path.display()
    ));
    pod.netns.destroy();
    world.switch();
    world.outcomes(IMPORT, 0);
    assert_eq!(
        outcomes(&world.on_node("sweep -o json").json(0)),
        ["identified 10.3.0.1"]
    );
    sh(&format!("umount {}", path.display()));
    wait_until("a sweep frees it", || {
        world.on_node("sweep").stdout.contains("freed")
    });
}

#[test]
fn a_nad_that_names_another_kubeconfig_is_flagged_and_the_link_leads_to_the_one_that_was_written() {
    let (world, mut foreign, directory) = (
        Whereabouts::create(),
        config("10.3.0.0/24"),
        tempfile::tempdir().unwrap(),
    );
    foreign["ipam"]["kubernetes"]["kubeconfig"] =
        json!("/etc/kubernetes/cni/net.d/whereabouts.d/whereabouts.kubeconfig");
    world.nad("foreign", &foreign);
    world.nad("usual", &config("10.4.0.0/24"));
    assert_eq!(
        world.outcomes("migrate import --dry-run", 3),
        ["kept default/foreign"]
    );

    world.switch();
    let written = directory.path().join("x/railyard.kubeconfig");
    world
        .on_node(&format!(
            "install --upstream-names whereabouts --config-dir {}/x",
            directory.path().display()
        ))
        .exits(0, &[]);
    assert_eq!(
        fs::read_link(
            directory
                .path()
                .join("whereabouts.d/whereabouts.kubeconfig")
        )
        .unwrap(),
        written
    );
}

fn note_of<'a>(report: &'a Value, subject: &str) -> &'a str {
    let outcome = report
        .as_array()
        .unwrap()
        .iter()
        .find(|outcome| outcome["subject"] == subject);
    outcome.unwrap()["note"].as_str().unwrap()
}

#[test]
fn every_disagreement_is_reported_and_no_address_that_any_source_calls_taken_is_left_free() {
    let (world, config) = (Whereabouts::create(), config("10.3.0.0/24"));
    world.nad("blue", &config);
    let [
        agreed,
        unreserved,
        unpooled,
        one_duplicate,
        _other_duplicate,
    ] = [("a", 1), ("b", 2), ("c", 3), ("d", 4), ("e", 4)]
        .map(|(name, last)| world.running(name, "blue", &[&format!("10.3.0.{last}")]));
    let (starting, gone) = (world.pod_on(NODE), Pod::named("gone"));
    let allocations = json!({
        "1": entry(&agreed), "2": entry(&unreserved), "4": entry(&one_duplicate), "5": entry(&starting), "6": entry(&gone),
        "-7": entry(&gone)
    });
    world
        .pool("10.3.0.0-24", "10.3.0.0/24", allocations)
        .unwrap();
    for (name, pod) in [
        ("10.3.0.1", "a"),
        ("10.3.0.3", "c"),
        ("10.3.0.5", &starting.name),
        ("10.3.0.8", "gone"),
    ] {
        world.reserve(name, pod).unwrap();
    }
    unpooled.netns.sh("ip address add 10.3.0.3/24 dev lo");
    world.switch();

    let report = world.as_administrator(&format!("{IMPORT} -o json")).json(3);
    let expected = [
        (
            "kept 10.3.0.0-24[-7]",
            "not imported: it stands for no address of a range",
        ),
        ("imported 10.3.0.1", ""),
        ("imported 10.3.0.2", "no reservation"),
        (
            "imported 10.3.0.3",
            "in no pool; its DEL cannot find it, so its node's agent will free it",
        ),
        (
            "conflict 10.3.0.4",
            "replace these pods, then run `railyard ip unexclude`",
        ),
        ("imported 10.3.0.5", "not in the pod's network status"),
        ("excluded 10.3.0.6", "stale: --free-stale frees it"),
        ("excluded 10.3.0.8", "stale: --free-stale frees it"),
    ];
    assert_eq!(outcomes(&report), expected.map(|(outcome, _)| outcome));
    for (outcome, note) in expected {
        assert_eq!(
            note_of(&report, outcome.split_once(' ').unwrap().1),
            note,
            "{outcome}"
        );
    }
    assert_eq!(world.cluster.leases().len(), 7);
    world.call(&config, &starting).del().ok();
    world.delete(PODS, "b");
    let repeat = world.outcomes(&format!("{IMPORT} --free-stale"), 3);
    assert_eq!(
        repeat[repeat.len() - 3..],
        ["freed 10.3.0.2", "freed 10.3.0.6", "freed 10.3.0.8"]
    );

    let agent = world.start_agent("");
    let sandbox =
        || world.get(LEASES, "10.3.0.3")["metadata"]["annotations"]["railyard.cni/sandbox"].clone();
    wait_until("the agent has found the sandbox", || !sandbox().is_null());
    unpooled.crash();
    wait_until("the agent has freed it", || {
        world.cluster.holders() == [holder(&agreed), "excluded".into()]
    });
    assert!(
        agent
            .log()
            .contains("kept: 10.3.0.1 of default/a/net1: imported, and 0 sandboxes")
    );
}

#[test]
fn address_spaces_ipv6_and_node_slices_are_imported_under_the_names_that_adds_and_dels_use() {
    let world = Whereabouts::create();
    let (mut six, mut sliced) = (config("fd00:3::/64"), config("10.3.0.0/16"));
    (six["ipam"]["network_name"], sliced["ipam"]["network_name"]) = ("a".into(), "rack-1".into());
    sliced["ipam"]["node_slice_size"] = "/24".into();
    // Multus names this one after its NAD.
    world.nad(
        "rail0",
        &json!({"cniVersion": "0.3.1", "plugins": [{"type": "macvlan", "ipam": six["ipam"]}]}),
    );
    world.nad("sliced", &sliced);
    let (first, second) = (
        world.running("first", "rail0", &["fd00:3::100"]),
        world.pod_on(NODE),
    );
    world
        .pool(
            "a-fd00-3---64",
            "fd00:3::/64",
            json!({"256": entry(&first)}),
        )
        .unwrap();
    world.reserve("a-fd00-3--100", "first").unwrap();
    world
        .pool(
            "rack-1-lab-10.3.7.0-24",
            "10.3.7.0/24",
            json!({"9": entry(&second)}),
        )
        .unwrap();
    world.switch();
    world
        .as_administrator(IMPORT)
        .exits(0, &["2 addresses: 2 written, 0 need attention"]);

    let names: Vec<_> = world
        .cluster
        .leases()
        .into_iter()
        .filter_map(|lease| lease.metadata.name)
        .collect();
    assert_eq!(names, ["a.fd00-3-0-0-0-0-0-100", "rack-1.10.3.7.9"]);
    world.call(&six, &first).del().ok();
    world.call(&sliced, &second).del().ok();
    assert_eq!(world.cluster.leases(), []);

    // A record that names whereabouts' kubeconfig is repaired like any other.
    assert_eq!(
        fs::canonicalize(KUBECONFIG).unwrap().to_str(),
        Some(PLUGIN_KUBECONFIG)
    );
    world.call(&sliced, &second).add().ok();
    world.delete_all(LEASES);
    world.on_node("sweep").exits(0, &["recreated"]);
}

#[test]
fn an_operators_mistake_lets_neither_ipam_give_out_the_others_addresses() {
    let world = Whereabouts::create();
    world.reserve("10.3.0.1", "worker").unwrap();
    world
        .as_administrator("migrate hold whereabouts --settle 0s")
        .exits(1, &["hold railyard"]);
    for step in ["hold railyard", "import", "export"] {
        let mut command =
            support::operator::railyard(&format!("migrate {step} --settle 0s -n kube-system"));
        support::operator::Run::from_command(command.env("KUBECONFIG", world.cluster.kubeconfig()))
            .exits(1, &["railyard-plugins"]);
    }
    world
        .as_administrator("migrate status")
        .exits(0, &["no migration has begun"]);
}

#[test]
fn a_repeated_import_frees_a_restarted_pods_old_address_and_spares_a_lease_that_two_pods_report() {
    let (world, config) = (Whereabouts::create(), config("10.3.0.2-10.3.0.2/24"));
    world.nad("blue", &config);
    let restarted = world.running("restarted", "blue", &["10.3.0.9"]);
    let entries = json!({"1": entry(&Pod::named("restarted")), "9": entry(&restarted)});
    world.pool("10.3.0.0-24", "10.3.0.0/24", entries).unwrap();
    world.switch();
    world
        .as_administrator("migrate import --settle 0s")
        .exits(0, &[]);
    let rightful = world.running("rightful", "blue", &["10.3.0.2"]);
    world.call(&config, &rightful).add().ok();
    let _outdated = world.running("outdated", "blue", &["10.3.0.2"]);

    world
        .as_administrator("migrate import --free-stale")
        .exits(3, &["10.3.0.1", "default/outdated"]);
    assert_eq!(
        world.cluster.holders(),
        [holder(&restarted), holder(&rightful)]
    );
}

#[test]
fn the_sweep_frees_an_imported_lease_that_has_no_sandbox_once_its_pod_is_gone() {
    let world = Whereabouts::create();
    world.nad("blue", &config("10.3.0.0/30"));
    let [waiting, ending] = [("waiting", "10.3.0.1"), ("ending", "10.3.0.2")]
        .map(|(name, ip)| world.running(name, "blue", &[ip]));
    world
        .pool(
            "10.3.0.0-30",
            "10.3.0.0/30",
            json!({"1": entry(&waiting), "2": entry(&ending)}),
        )
        .unwrap();
    world.switch();
    world
        .as_administrator("migrate import --settle 0s")
        .exits(0, &[]);
    [&waiting, &ending].into_iter().for_each(Pod::crash);
    world.delete(PODS, "ending");
    let _successor = world.register(Pod::named("ending"), NODE, &json!({}));
    world
        .on_node("sweep --only node")
        .exits(3, &["its pod has ended"]);
    assert_eq!(world.cluster.holders(), [holder(&waiting)]);
}
