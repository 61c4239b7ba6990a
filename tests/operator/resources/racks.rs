//! What a node offers while its NADs, its PFs' addresses and its labels change.

use std::fs;

use serde_json::{Value, json};
use support::operator::{NODE, Run};
use support::tree::Tree;
use support::{Daemon, Findings, Pod, lab, sh, wait_until};

use super::two_rails;
use crate::leases::world::{NADS, NODES, World, wait_for_runs};

/// The examples, on a node whose PFs are in their ToRs.
pub fn example_node() -> (World, Tree) {
    let (world, (tree, _)) = (World::create(), two_rails());
    world.node(NODE, true);
    sh("ip address add 192.168.8.1/24 dev ens1; ip address add 192.168.9.1/24 dev ens2");
    tree.configure(lab::json_file("conf-examples/two-rails.devices.json"));
    apply_examples(&world, "", "");
    (world, tree)
}

pub fn apply_examples(world: &World, old: &str, new: &str) {
    let text = fs::read_to_string(lab::repository("conf-examples/two-rails.nad.yaml"))
        .unwrap()
        .replace(old, new);
    for nad in serde_saphyr::from_multiple::<Value>(&text).unwrap() {
        world.put(NADS, nad["metadata"]["name"].as_str().unwrap(), nad.clone());
    }
}

fn start_agent(world: &World, tree: &Tree) -> Daemon {
    tree.start_agent(world, "--interval 100ms")
}

/// The healthy VFs of each rail, once the agent has looked again.
fn healthy(agent: &Daemon) -> [Option<f64>; 2] {
    wait_for_runs(agent, "node-labels", 2);
    let runs = || agent.runs("device-plugin", "ok") + agent.runs("device-plugin", "failed");
    let before = runs();
    wait_until("the device plugin has looked again", || {
        runs() > before + 1.0
    });
    [0, 1].map(|rail| {
        agent.metric(&format!(
            r#"railyard_resource_devices{{resource="railyard.cni/rail{rail}",health="healthy"}}"#
        ))
    })
}

fn on_node(world: &World, tree: &Tree, arguments: &str) -> std::process::Command {
    tree.command(
        world
            .node_command(arguments)
            .arg("--data-dir")
            .arg(tree.data_dir()),
    )
}

#[test]
fn a_mistake_in_the_nads_takes_no_rail_off_the_node_even_if_the_agent_restarts_and_an_event_names_it()
 {
    let (world, tree) = example_node();
    let _controller = world.start_controller("");
    let mut agent = start_agent(&world, &tree);
    assert_eq!(healthy(&agent), [Some(4.0); 2]);
    for (old, new, named) in [
        (
            r#""gateway": "192.168.9"#,
            r#""gatway": "192.168.9"#,
            "gatway",
        ),
        ("ipam-whereabouts-rs", "ipam-wherabouts-rs", "ipam.type"),
        (r#""rail": "rail1","#, r#""rail": "rail1""#, "line"),
    ] {
        apply_examples(&world, old, new);
        wait_until("the NAD has its event", || {
            world
                .events("InvalidConfig", "rail1")
                .iter()
                .any(|message| message.contains(named))
        });
        assert_eq!(healthy(&agent), [Some(4.0); 2], "{new}");
    }
    drop(agent);
    agent = start_agent(&world, &tree);
    assert_eq!(healthy(&agent), [Some(4.0); 2]);
    assert_eq!(
        world.get(NODES, NODE)["metadata"]["labels"]["tor.railyard.cni/rail1"],
        "tor-b"
    );
    Run::from_command(&mut on_node(&world, &tree, "resources"))
        .exits(0, &["railyard.cni/rail1   4 of 4"]);
    world.delete_all(NADS);
    wait_until("the rails are gone", || healthy(&agent) == [None; 2]);
}

#[test]
fn a_new_rack_takes_one_edit_and_a_pf_in_no_resource_is_named() {
    let (world, tree) = example_node();
    let agent = start_agent(&world, &tree);
    sh("ip address add 192.168.10.1/24 dev ens1; ip address del 192.168.8.1/24 dev ens1");
    assert_eq!(healthy(&agent), [None, Some(4.0)]);
    Run::from_command(&mut on_node(&world, &tree, "resources"))
        .exits(0, &["ens1: its VFs are in no resource"]);

    apply_examples(
        &world,
        r#""tors": ["#,
        r#""tors": [{"name": "tor-c", "range": "192.168.10.0/24"},"#,
    );
    Run::from_command(&mut on_node(&world, &tree, "resources")).exits(
        3,
        &["ens1: its VFs are in no resource", "NAD default/rail0"],
    );
    Findings::from_command(&mut on_node(&world, &tree, "doctor"))
        .has("fault ens1 resource", &["tor-c", "its rail"]);
    apply_examples(
        &world,
        r#""tors": ["#,
        r#""tors": [{"name": "tor-c", "rail": "Rail0", "range": "192.168.10.0/24"},"#,
    );
    wait_until("both rails are whole", || healthy(&agent) == [Some(4.0); 2]);
}

#[test]
fn the_vfs_of_a_pf_that_has_lost_its_address_are_unhealthy_for_the_agent_and_the_command_alike() {
    let (world, tree) = example_node();
    let mut agent = start_agent(&world, &tree);
    assert_eq!(healthy(&agent), [Some(4.0); 2]);
    sh("ip address flush dev ens2; ip address add fd00:9::1/64 dev ens2");
    for _restart in 0..2 {
        assert_eq!(healthy(&agent), [Some(4.0), Some(0.0)]);
        let parts = [
            "railyard.cni/rail1   0 of 4",
            "ens2 has lost 192.168.9.1/24",
            "give the PF its address",
        ];
        Run::from_command(&mut on_node(&world, &tree, "resources")).exits(3, &parts);
        drop(agent);
        agent = start_agent(&world, &tree);
    }
    let mut config = lab::two_rails_without_reserve()["plugins"][0].take();
    (config["cniVersion"], config["name"], config["master"]) =
        (json!("1.0.0"), json!("rails"), json!("ens2"));
    world
        .ipam(&config, &Pod::create())
        .add()
        .refused(7, &["PF ens2", "Give the PF its address"]);

    // A ToR that knows the PF by its name needs none.
    apply_examples(
        &world,
        r#""rail": "rail1","#,
        r#""rail": "rail1", "pfs": ["ens2"],"#,
    );
    wait_until("both rails are whole", || healthy(&agent) == [Some(4.0); 2]);
}

#[test]
fn a_running_agent_forgets_a_pfs_lost_address_once_its_file_of_tors_is_deleted() {
    let (world, tree) = example_node();
    let agent = start_agent(&world, &tree);
    assert_eq!(healthy(&agent), [Some(4.0); 2]);
    sh("ip address flush dev ens2");
    assert_eq!(healthy(&agent), [Some(4.0), Some(0.0)]);
    wait_until("the PF has no ToR", || {
        _ = fs::remove_file(tree.data_dir().join("resources/tors.json"));
        healthy(&agent) == [Some(4.0), None]
    });
}

#[test]
fn pods_get_the_new_racks_subnet_as_soon_as_the_agent_sees_the_nodes_label_change() {
    let (world, pod) = (World::create(), Pod::create());
    let tor = |rack: u8| json!({"range": format!("10.{rack}.0.0/24"), "node_labels": {"rack": rack.to_string()}});
    let config = json!({"cniVersion": "1.0.0", "name": "a", "ipam": {"type": "ipam-whereabouts-rs", "tors": [tor(7), tor(8)]}});
    let rack_of = |ifname: &str| {
        support::rig::address_in(&world.ipam(&config, &pod).ifname(ifname).add().ok())[..4]
            .to_owned()
    };
    world.put(NODES, NODE, json!({"metadata": {"labels": {"rack": "7"}}}));
    let agent = Daemon::start(
        world.node_command("agent --port 0 --interval 1h --no-device-plugin --no-node-labels"),
    );
    wait_until("the agent has looked once", || {
        agent.runs("node-labels", "ok") == 1.0
    });
    assert_eq!(rack_of("net1"), "10.7");
    sh(&format!("kubectl label node {NODE} rack=8 --overwrite"));
    wait_until("the agent has looked again", || {
        agent.runs("node-labels", "ok") == 2.0
    });
    assert_eq!(rack_of("net2"), "10.8");
}
