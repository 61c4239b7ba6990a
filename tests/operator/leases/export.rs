//! From Railyard back to whereabouts.

use serde_json::json;
use support::operator::NODE;

use super::whereabouts::{POOLS, RESERVATIONS, Whereabouts, config, entry};
use super::world::{LEASES, PODS, holder};

const EXPORT: &str = "migrate export --settle 0s";

#[test]
fn a_lease_whose_pod_is_gone_is_not_exported_and_its_old_entry_goes() {
    let (world, four) = (Whereabouts::create(), config("10.3.0.0/30"));
    world.nad("blue", &four);
    let old = world.running("old", "blue", &["10.3.0.1"]);
    world
        .pool("10.3.0.0-30", "10.3.0.0/30", json!({"1": entry(&old)}))
        .unwrap();
    world.switch();
    world
        .as_administrator("migrate import --settle 0s")
        .exits(0, &[]);
    let new = world.pod_on(NODE);
    world.call(&four, &new).add().ok();
    [&old, &new]
        .into_iter()
        .for_each(|pod| world.delete(PODS, &pod.name));
    assert_eq!(
        world.outcomes(EXPORT, 0),
        ["unchanged 10.3.0.1", "unchanged 10.3.0.2"]
    );
    assert_eq!(
        world.get(POOLS, "10.3.0.0-30")["spec"]["allocations"],
        json!({})
    );
    assert!(world.get(RESERVATIONS, "10.3.0.2").is_null());
}

#[test]
fn a_static_pods_lease_is_exported_though_its_mirror_has_another_uid() {
    let (world, four) = (Whereabouts::create(), config("10.3.0.1-10.3.0.1/24"));
    world.nad("blue", &four);
    world
        .as_administrator("migrate hold whereabouts --settle 0s")
        .exits(0, &[]);
    let mirror = world.register(
        support::Pod::create(),
        NODE,
        &json!({"kubernetes.io/config.mirror": "hash"}),
    );
    world
        .ipam(
            &four,
            &support::Pod {
                uid: "hash".into(),
                ..mirror
            },
        )
        .add()
        .ok();
    assert_eq!(
        world.outcomes(&format!("{EXPORT} --whereabouts-namespace default"), 0),
        ["exported 10.3.0.1"]
    );
}

#[test]
fn going_back_leaves_whereabouts_exactly_the_present_addresses_and_a_second_migration_works() {
    let (world, four) = (Whereabouts::create(), config("10.3.0.0/30"));
    let mut six = config("fd00:3::7-fd00:3::7/64");
    (six["name"], six["ipam"]["network_name"]) = ("six".into(), "blue".into());
    world.nad("blue", &four);
    world.nad("six", &six);
    let (old, ended) = (
        world.running("old", "blue", &["10.3.0.1"]),
        world.running("ended", "blue", &["10.3.0.2"]),
    );
    world
        .pool(
            "10.3.0.0-30",
            "10.3.0.0/30",
            json!({"1": entry(&old), "2": entry(&ended)}),
        )
        .unwrap();
    world.reserve("10.3.0.2", "ended").unwrap();
    world.switch();
    world
        .as_administrator("migrate import --settle 0s")
        .exits(0, &[]);
    world.call(&four, &ended).del().ok();
    world.delete(PODS, "ended");
    let (new, held) = (world.pod_on(NODE), world.pod_on(NODE));
    world.call(&six, &new).add().ok();
    world.as_administrator("ip exclude 10.3.0.2").exits(0, &[]);

    let before = world.get(POOLS, "10.3.0.0-30");
    world
        .as_administrator("migrate export --dry-run")
        .exits(3, &["10.3.0.2", "add it to `exclude`"]);
    assert_eq!(world.get(POOLS, "10.3.0.0-30"), before);
    world
        .as_administrator("ip unexclude 10.3.0.2")
        .exits(0, &[]);
    // An export that stops halfway leaves both held, and is run again.
    world
        .as_administrator(&format!("{EXPORT} --whereabouts-namespace missing"))
        .exits(1, &["run this command again"]);
    assert_eq!(
        world.as_administrator("migrate status -o json").json(0),
        json!({"allocator": "railyard", "isPaused": true})
    );
    world
        .call(&four, &held)
        .add()
        .refused(11, &["until `railyard migrate export` has ended"]);
    assert!(world.reserve("10.3.0.3", &held.name).is_err());
    assert_eq!(
        world.outcomes(EXPORT, 0),
        ["exported 10.3.0.1", "exported fd00:3::7"]
    );

    assert_eq!(
        world.get(POOLS, "10.3.0.0-30")["spec"]["allocations"],
        json!({"1": entry(&old)})
    );
    let pool = json!({"range": "fd00:3::/64", "allocations": {"7": entry(&new)}});
    assert_eq!(world.get(POOLS, "blue-fd00-3---64")["spec"], pool);
    let reserved = |name| world.get(RESERVATIONS, name)["spec"]["podref"].clone();
    let podrefs = [
        json!("default/old"),
        json!(null),
        entry(&new)["podref"].clone(),
    ];
    assert_eq!(
        ["10.3.0.1", "10.3.0.2", "blue-fd00-3--7"].map(reserved),
        podrefs
    );
    world
        .call(&four, &held)
        .add()
        .refused(11, &["Railyard's ADDs are held"]);

    // Whereabouts passes an address on. A repeated export must not undo that, and the next import must follow it.
    world.delete(PODS, "old");
    let successor = world.running("heir", "blue", &["10.3.0.1"]);
    let passed_on = world
        .pool(
            "10.3.0.0-30",
            "10.3.0.0/30",
            json!({"1": entry(&successor)}),
        )
        .unwrap();
    world.reserve("10.3.0.1", "heir").unwrap();
    assert_eq!(
        (world.outcomes(EXPORT, 0), world.get(POOLS, "10.3.0.0-30")),
        (vec![], passed_on)
    );
    assert_eq!(
        world.outcomes("migrate import --settle 0s", 0),
        ["imported 10.3.0.1", "unchanged fd00:3::7"]
    );
    assert_eq!(
        world.get(LEASES, "10.3.0.1")["spec"]["holderIdentity"],
        holder(&successor)
    );
}
