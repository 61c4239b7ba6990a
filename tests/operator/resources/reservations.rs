//! The agent takes the addresses of idle VFs ahead of their pods, and gives back those that no network allows.

use std::collections::BTreeMap;
use std::fs;

use kube::ResourceExt;
use serde_json::{Value, json};
use support::operator::NODE;
use support::rig::address_in;
use support::tree::Tree;
use support::{Daemon, Invocation, Pod, lab, wait_until};

use super::racks::{apply_examples, example_node};
use crate::leases::world::{NADS, World, wait_for_runs};

const RESERVE: &str = r#""reserve": "device","#;
const VF: &str = "0000:3b:01.0";

/// Applies the examples, with the agent's data directory and these further keys.
fn apply_with(world: &World, tree: &Tree, keys: &str) {
    let keys = format!(r#"{RESERVE} "dataDir": {:?}, {keys}"#, tree.data_dir());
    apply_examples(world, RESERVE, &keys);
}

/// The address of each device.
fn reserved(world: &World) -> Vec<(String, String)> {
    let leases = world.cluster.leases();
    let of_device = |lease: &k8s_openapi::api::coordination::v1::Lease| {
        Some((
            lease.annotations().get("railyard.cni/device")?.clone(),
            lease.name_any(),
        ))
    };
    let mut reserved = Vec::from_iter(leases.iter().filter_map(of_device));
    reserved.sort();
    reserved
}

fn address_of_vf(world: &World) -> Option<String> {
    BTreeMap::from_iter(reserved(world)).remove(VF)
}

/// The examples' node. A VF whose link is not on the host would count as being in a pod.
fn node_with_idle_vfs() -> (World, Tree) {
    let (world, tree) = example_node();
    for bus in ["3b", "d8"] {
        for vf in 0..4 {
            let link = format!("net/vf{bus}{vf}");
            fs::create_dir_all(tree.directory(&format!("0000:{bus}:01.{vf}")).join(link)).unwrap();
        }
    }
    (world, tree)
}

fn node_with_addresses() -> (World, Tree, Daemon) {
    let (world, tree) = node_with_idle_vfs();
    apply_with(&world, &tree, "");
    let agent = tree.start_agent(&world, "--interval 100ms");
    wait_until("each VF has its address", || reserved(&world).len() == 8);
    (world, tree, agent)
}

/// A call for the first VF. The plugin does not see the stand-in for sysfs, so the config names the ToR's range itself.
fn call(world: &World, tree: &Tree, pod: &Pod) -> Invocation {
    let mut config = crate::network("192.168.8.0/24");
    config["deviceID"] = json!(VF);
    (config["ipam"]["reserve"], config["ipam"]["dataDir"]) =
        (json!("device"), json!(tree.data_dir()));
    world.ipam(&config, pod)
}

fn listed(world: &World, address: &str) -> Value {
    let listing = world
        .as_administrator(&format!("ip list --range {address} -o json"))
        .json(0);
    listing["addresses"][0].clone()
}

#[test]
fn each_idle_vf_gets_an_address_of_its_tor_and_ip_list_follows_its_pods() {
    let (world, tree, agent) = node_with_addresses();
    let before = reserved(&world);
    for (device, address) in &before {
        let subnet = if device.starts_with("0000:3b") {
            "192.168.8."
        } else {
            "192.168.9."
        };
        assert!(address.starts_with(subnet), "{before:?}");
    }
    assert!(agent.runs("reservations", "ok") >= 4.0, "two VFs in a run");
    let address = address_of_vf(&world).unwrap();
    let row = listed(&world, &address);
    assert_eq!(
        json!([row["state"], row["device"], row["node"]]),
        json!(["reserved", VF, NODE])
    );

    for pod in [Pod::create(), Pod::create()] {
        assert_eq!(address_in(&call(&world, &tree, &pod).add().ok()), address);
        wait_until("ip list shows the pod", || {
            listed(&world, &address)["pod"]["name"] == *pod.name
        });
        world
            .as_administrator(&format!("ip list --pod {}", pod.name))
            .exits(0, &[&address]);
        call(&world, &tree, &pod).del().ok();
    }
    wait_until("ip list shows no pod", || {
        listed(&world, &address)["state"] == "reserved"
    });
    world.delete(crate::leases::world::LEASES, &address);
    wait_until("a Lease that has vanished is back", || {
        reserved(&world) == before
    });
}

#[test]
fn addresses_go_back_with_their_range_vf_tor_or_nad_but_not_with_a_mistake_or_under_a_pod() {
    let (world, tree, agent) = node_with_addresses();
    let (before, pod) = (reserved(&world), Pod::create());
    let stays = |expected: &[(String, String)]| {
        wait_for_runs(&agent, "reservations", 8);
        assert_eq!(reserved(&world), expected);
    };
    apply_with(&world, &tree, r#""gatway": 1,"#);
    stays(&before);

    let used = address_in(&call(&world, &tree, &pod).add().ok());
    let idle = &before[1].1;
    apply_with(
        &world,
        &tree,
        &format!(r#""exclude": ["{used}", "{idle}"],"#),
    );
    let has = |address: &str| reserved(&world).iter().any(|(_, held)| held == address);
    wait_until("the idle VF has another address", || {
        !has(idle) && reserved(&world).len() == 8
    });
    stays(&reserved(&world));
    assert!(has(&used));
    call(&world, &tree, &pod).del().ok();
    wait_until("so has the other, once its pod has ended", || {
        !has(&used) && reserved(&world).len() == 8
    });

    let pf = tree.directory("0000:3b:00.0");
    for path in [pf.join("virtfn3"), tree.directory("0000:3b:01.3")] {
        fs::remove_file(path).unwrap();
    }
    drop(agent);
    let _agent = tree.start_agent(&world, "--interval 100ms");
    wait_until("the VF's address is free", || reserved(&world).len() == 7);
    world.delete(NADS, "rail1");
    wait_until("the NAD's addresses are free", || {
        reserved(&world).len() == 3
    });
    apply_examples(&world, "192.168.", "192.169.");
    wait_until("the ToR's addresses are free", || {
        reserved(&world).is_empty()
    });
}

#[test]
fn an_operators_exclusion_takes_the_address_once_its_pod_has_ended() {
    let (world, tree, agent) = node_with_addresses();
    let pod = Pod::create();
    let address = address_in(&call(&world, &tree, &pod).add().ok());
    let exclude = format!("ip exclude {address} --reason printer");
    world
        .as_administrator(&exclude)
        .exits(3, &["once no pod uses it"]);
    world
        .as_administrator(&format!("ip unexclude {address}"))
        .exits(0, &["no longer to be excluded"]);
    assert_eq!(listed(&world, &address)["note"], Value::Null);
    world.as_administrator(&exclude).exits(3, &[]);
    wait_for_runs(&agent, "node-sweep", 2);
    assert_eq!(listed(&world, &address)["note"], "to be excluded");

    call(&world, &tree, &pod).del().ok();
    wait_until("the VF has another", || {
        address_of_vf(&world).is_some_and(|new| new != address)
    });
    world
        .as_administrator(&exclude)
        .exits(0, &["excluded: printer"]);
    let lease = world.get(crate::leases::world::LEASES, &address);
    assert_eq!(
        lease["metadata"]["annotations"]["railyard.cni/expires"],
        Value::Null
    );
}

#[test]
fn a_range_that_is_too_small_is_tried_once_and_check_and_doctor_name_it() {
    let (world, tree) = node_with_idle_vfs();
    let capacity = json!({"railyard.cni/rail0": "4", "railyard.cni/rail1": "4"});
    let labels = json!({"tor.railyard.cni/rail0": "tor-a", "tor.railyard.cni/rail1": "tor-b"});
    let node = json!({"metadata": {"labels": labels}, "status": {"capacity": capacity, "allocatable": capacity}});
    world.delete(crate::leases::world::NODES, NODE);
    for name in [NODE, "second"] {
        world.put(crate::leases::world::NODES, name, node.clone());
    }
    let example = fs::read_to_string(lab::repository("conf-examples/two-rails.nad.yaml")).unwrap();
    let file = world.bin_dir().join("rails.nad.yaml");
    for (last, status) in [(40, 0), (39, 3)] {
        let (old, new) = (
            r#""name": "tor-b","#,
            format!(r#""name": "tor-b", "range_end": "192.168.9.{last}","#),
        );
        apply_examples(&world, old, &new);
        fs::write(&file, example.replace(old, &new)).unwrap();
        for command in [
            format!("check {}", file.display()),
            "doctor --only cluster".into(),
        ] {
            let parts = ["ToR tor-b has 7 addresses for 8 VFs", "widen the range"];
            world
                .as_administrator(&command)
                .exits(status, if status == 0 { &[] } else { &parts });
        }
    }

    apply_with(
        &world,
        &tree,
        r#""exclude": ["192.168.9.35-192.168.9.254"],"#,
    );
    let agent = tree.start_agent(&world, "--interval 100ms");
    wait_until("the other VFs have theirs", || {
        reserved(&world).len() == 4 + 2
    });
    wait_for_runs(&agent, "reservations", 5);
    assert_eq!(
        agent.log().matches("looks full").count(),
        1,
        "{}",
        agent.log()
    );
}
