//! ToRs that match by their switch's name, on PFs that have no address.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use support::dra::KubeletStandIn;
use support::fabric::{Fabric, LightNode};
use support::operator::Run;
use support::{Pod, lab, sh, sh_json, wait_until};

use crate::label;

const ODD_NAME: &str = r#"a"b\c {x=1}, $(d) ü"#;

/// What the IPAM answers to an ADD of the first VF of the node's `ens1`.
fn add(node: &LightNode, config: &Value) -> Value {
    let (pod, mut config) = (Pod::create(), config.clone());
    config["deviceID"] = json!(node.vfs[1][0]);
    let ipam = config["ipam"].as_object_mut().unwrap();
    ipam.extend([
        ("datastore".into(), json!("file")),
        ("dataDir".into(), json!(node.file("data"))),
    ]);
    // The node's /run is not the test's.
    let netns = node.file(&pod.name);
    sh(&format!(
        "touch {netns:?}; mount --bind {:?} {netns:?}",
        pod.netns.path()
    ));
    let mut plugin = Command::new(lab::executable("ipam-whereabouts-rs"));
    plugin.envs([
        ("CNI_COMMAND", "ADD"),
        ("CNI_CONTAINERID", &pod.container_id),
        ("CNI_IFNAME", "net1"),
        ("CNI_PATH", "/"),
    ]);
    let mut plugin = node.command(plugin.env("CNI_NETNS", &netns).env("NODENAME", &node.name));
    let mut process = plugin
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    write!(process.stdin.take().unwrap(), "{config}").unwrap();
    let answer = serde_json::from_slice(&process.wait_with_output().unwrap().stdout).unwrap();
    sh(&format!("umount {netns:?}"));
    answer
}

#[track_caller]
fn assert_gets(node: &LightNode, config: &Value, subnet: &str) {
    let answer = add(node, config);
    assert!(
        answer["ips"][0]["address"]
            .as_str()
            .is_some_and(|address| address.starts_with(subnet)),
        "{answer}"
    );
}

fn is_told_to_wait(node: &LightNode, config: &Value) -> bool {
    let answer = add(node, config);
    answer["code"] == 11
        && answer["msg"]
            .as_str()
            .unwrap()
            .contains("see that the switch sends LLDP")
}

fn cabled_without_addresses() -> (Fabric, Value) {
    let (fabric, devices) = (
        Fabric::cabled(2, 3),
        lab::json_file("conf-examples/two-rails.devices.json"),
    );
    for node in &fabric.nodes {
        node.netns
            .sh("ip address flush dev ens0; ip address flush dev ens1");
        node.tree.configure(&devices);
    }
    let mut tors = fabric.switches.tors();
    for (tor, leaf) in tors.iter_mut().zip(&fabric.switches.leaves) {
        tor["switches"] = json!([leaf.name.to_uppercase()]);
    }
    let config = fabric.set_ipam(&json!({"tors": tors}));
    (fabric, config)
}

#[test]
fn the_switch_chooses_the_range_only_while_it_is_heard_and_its_name_stays_text() {
    let (mut fabric, config) = cabled_without_addresses();
    assert!(is_told_to_wait(&fabric.nodes[0], &config));
    fabric.start_agents("");
    fabric.wait_for(&[]);
    assert_gets(&fabric.nodes[0], &config, "192.168.9.");
    assert_gets(&fabric.nodes[7], &config, "192.168.11.");
    fabric
        .with_exec("fabric test")
        .exits(0, &["48 of 48 pairs"]);
    wait_until("the Node has its ToR", || {
        label("node-8", "tor.railyard.cni/rail1") == "tor-d"
    });

    // With no agent to notice, only the link's own count of its carrier's changes can tell the plugin.
    fabric.nodes[0].agent = None;
    assert_gets(&fabric.nodes[0], &config, "192.168.9.");
    fabric.switches.leaves[1]
        .netns
        .sh("ip link set swp1 down; ip link set swp1 up");
    assert!(is_told_to_wait(&fabric.nodes[0], &config));
    let _kubelet = KubeletStandIn::start(
        &fabric.deployment,
        &fabric.nodes[0].tree.path("run/kubelet"),
    );
    fabric.nodes[0].start_agent("--dra");

    fabric.switches.leaves[3].stop_lldp();
    let node = &fabric.nodes[7];
    wait_until("the rail is unhealthy, and keeps its name", || {
        node.healthy("rail1") == 0
    });
    assert!(is_told_to_wait(node, &config) && node.healthy("rail0") == 4);
    Run::from_command(&mut node.railyard("resources"))
        .exits(3, &["no switch is heard on its PF ens1"]);

    fabric.switches.leaves[3].start_lldp(&format!("{ODD_NAME}\x1b[2J"), 3);
    let name = format!("{ODD_NAME}\u{fffd}[2J");
    wait_until("the new name is reported", || {
        fabric
            .deployment
            .as_administrator("fabric")
            .stdout
            .contains(&format!("{name} swp8"))
    });
    let refusal = add(&fabric.nodes[7], &config);
    assert!(
        refusal["code"] == 7 && refusal["msg"].as_str().unwrap().contains(&name),
        "{refusal}"
    );
    wait_until("the label is valid", || {
        label("node-8", "switch.railyard.cni/ens1")
            .as_str()
            .is_some_and(|value| value.starts_with("a_b_c"))
    });
    let in_metric = format!(
        "switch=\"{}\"",
        name.replace('\\', "\\\\").replace('"', "\\\"")
    );
    wait_until("the metric has the name", || {
        fabric.controller.get("/metrics").1.contains(&in_metric)
    });

    let group = label("node-2", "railyard.cni/leaf-group");
    wait_until(
        "node-1's devices have the labels' values as attributes",
        || {
            let slices = sh_json("kubectl get resourceslices -o json");
            let of_device = |slice: &Value| {
                let attributes = &slice["spec"]["devices"][0]["attributes"];
                (attributes["leafGroup"]["string"] == group)
                    .then(|| attributes["switch"]["string"].to_string())
            };
            let mut switches = Vec::from_iter(
                slices["items"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter_map(of_device),
            );
            switches.sort();
            switches == ["\"leaf-a\"", "\"leaf-b\""]
        },
    );
}

#[test]
fn the_nads_of_two_rails_may_give_their_tors_the_same_names() {
    let (mut fabric, config) = cabled_without_addresses();
    sh("kubectl delete network-attachment-definitions --all --all-namespaces");
    for rail in 0..2 {
        let (mut own, name) = (config.clone(), format!("rail{rail}"));
        let tors = own["ipam"]["tors"].as_array_mut().unwrap();
        tors.retain(|tor| tor["rail"] == name);
        for (rack, tor) in tors.iter_mut().enumerate() {
            tor["name"] = json!(format!("rack-{rack}"));
        }
        own["name"] = json!(name);
        let nad = json!({"metadata": {"name": name}, "spec": {"config": own.to_string()}});
        fabric.deployment.apply_nad(&nad);
    }
    fabric.start_agents("");
    fabric.wait_for(&[]);
    fabric
        .with_exec("fabric test")
        .exits(0, &["48 of 48 pairs"]);
}
