//! Who may free a device's address, and when: the cluster's sweep, `ip release`, `uninstall` and the node itself.

use std::fs;
use std::time::{Duration, SystemTime};

use addresses::node::FREE_AFTER;
use serde_json::{Value, json};
use support::operator::{NODE, PLUGIN_KUBECONFIG};
use support::{Pod, wait_until};

use super::confinement::confine;
use super::whereabouts::Whereabouts;
use super::world::{LEASES, NODES, PODS, World, holder, only, wait_for_runs};

const ADDRESS: &str = "10.1.0.1";
const MARK: &str = "railyard.cni/orphaned-since";
const RECORD: &str = "/var/lib/cni/railyard/ipam/devices/0000:3b:00.2.json";

pub fn reserving(address: &str) -> Value {
    let mut config = only(address);
    (config["deviceID"], config["ipam"]["reserve"]) = (json!("0000:3b:00.2"), json!("device"));
    config
}

fn mark(world: &World) -> Value {
    world.get(LEASES, ADDRESS)["metadata"]["annotations"][MARK].take()
}

fn age_mark(world: &World, age: Duration) {
    let mut lease = world.get(LEASES, ADDRESS);
    let then = humantime::format_rfc3339_seconds(SystemTime::now() - age);
    lease["metadata"]["annotations"][MARK] = json!(then.to_string());
    world.put(LEASES, ADDRESS, lease);
}

fn confirmed_until() -> u64 {
    let record: Value = serde_json::from_slice(&fs::read(RECORD).unwrap()).unwrap();
    record["device"]["confirmedUntil"].as_u64().unwrap()
}

#[test]
fn the_controller_frees_it_only_once_its_pod_is_gone_and_its_node_cannot_rely_on_it_whatever_the_grace()
 {
    let world = World::create();
    let controller = world.start_controller("--grace 0s --deleted-node-grace 0s");
    let stays = |why: &str| {
        wait_for_runs(&controller, "cluster-sweep", 2);
        assert_eq!(world.cluster.leases().len(), 1, "{why}");
    };
    for (node, is_deleted) in [("a", false), ("b", true)] {
        let pod = world.pod_on(node);
        world.node(node, false);
        world.ipam_on(node, &reserving(ADDRESS), &pod).add().ok();
        stays("its node is only NotReady");
        if is_deleted {
            world.delete(NODES, node);
        } else {
            world.set_out_of_service(node, true);
        }
        stays("its pod exists");
        assert_eq!(mark(&world), Value::Null);
        world.delete(PODS, &pod.name);
        wait_until("the Lease is marked", || !mark(&world).is_null());
        age_mark(&world, FREE_AFTER - Duration::from_mins(2));
        stays("its node may still rely on it");
        age_mark(&world, FREE_AFTER);
        wait_until("the address is free", || world.cluster.leases().is_empty());
    }
}

#[test]
fn ip_release_refuses_while_the_node_is_in_service_and_then_waits_for_as_long_as_the_node_answers()
{
    let (world, pod) = (World::create(), Pod::create());
    let call = world.ipam(&reserving(ADDRESS), &pod);
    call.add().ok();
    call.del().ok();
    let release = format!("ip release {ADDRESS} --yes");
    world.node(NODE, false);
    world
        .as_administrator(&release)
        .exits(3, &["its sandbox exists"]);
    world.on_node("sweep --only node").exits(0, &[]);
    for (is_ready, is_tainted) in [(true, false), (true, true), (false, false)] {
        world.node(NODE, is_ready);
        world.set_out_of_service(NODE, is_tainted);
        world
            .as_administrator(&release)
            .exits(3, &["may give it to a pod", "out-of-service"]);
    }
    world.set_out_of_service(NODE, true);
    assert_eq!(
        world.outcomes(&format!("ip release --node {NODE}"), 3),
        ["waiting 10.1.0.1"]
    );
    assert_eq!(mark(&world), Value::Null);
    world
        .as_administrator(&release)
        .exits(3, &["run this again"]);
    age_mark(&world, FREE_AFTER);
    world.on_node("sweep --only node").exits(0, &[]);
    assert_eq!(mark(&world), Value::Null, "the node has answered");

    assert_eq!(world.outcomes(&release, 3), ["waiting 10.1.0.1"]);
    age_mark(&world, FREE_AFTER);
    assert_eq!(world.outcomes(&release, 0), ["freed 10.1.0.1"]);
}

#[test]
fn once_the_node_is_registered_again_the_next_add_confirms_first() {
    let (world, [first, far]) = (World::create(), [(); 2].map(|()| Pod::create()));
    world.node(NODE, true);
    let agent = support::Daemon::start(
        world.node_command("agent --port 0 --interval 1h --no-device-plugin"),
    );
    agent.wait_until_ready();
    let call = world.ipam(&reserving(ADDRESS), &first);
    call.add().ok();
    call.del().ok();
    assert_ne!(confirmed_until(), 0);

    world.delete(LEASES, ADDRESS);
    world.ipam_on("other", &only(ADDRESS), &far).add().ok();
    world.node(NODE, true);
    wait_until("the confirmation has ended", || confirmed_until() == 0);
    call.add().refused(110, &["exhausted"]);
}

#[test]
fn a_confined_node_takes_notes_declines_and_gives_back_its_devices_addresses() {
    let (world, [first, second]) = (World::create(), [(); 2].map(|()| Pod::create()));
    let _confinement = confine(&world);
    let mut config = reserving(ADDRESS);
    config["ipam"]["range"] = json!("10.1.0.1-10.1.0.2/24");
    let declined = support::rig::address_in(&world.ipam(&config, &first).add().ok());
    let answer = json!([{"address": declined, "mac": "02:00:00:00:00:01"}]).to_string();
    world
        .ipam(&config, &first)
        .env("RAILYARD_DECLINED", answer)
        .add()
        .ok();
    world.ipam(&config, &first).del().ok();
    world.ipam(&config, &second).add().ok();
    world.on_node("sweep --only node").exits(0, &[]);
    assert_eq!(
        world.cluster.holders(),
        [holder(&second), "excluded".into()]
    );

    world.on_node("uninstall").exits(1, &[&second.name]);
    world.ipam(&config, &second).del().ok();
    world.on_node("uninstall").exits(0, &[]);
    assert_eq!(world.cluster.holders(), ["excluded"]);
    assert!(!fs::exists(PLUGIN_KUBECONFIG).unwrap());
}

#[test]
fn an_export_to_whereabouts_is_refused_while_a_device_keeps_an_address() {
    let (world, pod) = (Whereabouts::create(), Pod::create());
    world.ipam(&reserving(ADDRESS), &pod).add().ok();
    world
        .as_administrator("migrate export")
        .exits(1, &["devices keep 1 addresses", "remove ipam.reserve"]);
}
