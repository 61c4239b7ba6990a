//! `railyard doctor` on NADs, a device config, Nodes and Leases that are each sound alone.

use std::fs;

use serde_json::{Value, json};
use support::operator::{NODE, railyard};
use support::{Findings, Pod, lab, sh};

use super::world::{NADS, NODES, PODS, World, holder};

const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";

/// The examples, on a node that offers their resources.
fn example_cluster() -> World {
    let world = World::create();
    apply_examples(&world, &[]);
    let config =
        fs::read_to_string(lab::repository("conf-examples/two-rails.devices.json")).unwrap();
    configure(&world, &config);
    let offer = |rail1: &str| json!({"railyard.cni/rail0": "4", "railyard.cni/rail1": rail1});
    world.put(
        NODES,
        NODE,
        json!({"status": {"capacity": offer("4"), "allocatable": offer("4")}}),
    );
    world
}

fn example_with(changes: &[(&str, &str)]) -> String {
    let text = fs::read_to_string(lab::repository("conf-examples/two-rails.nad.yaml")).unwrap();
    changes
        .iter()
        .fold(text, |text, (old, new)| text.replace(old, new))
}

fn apply_examples(world: &World, changes: &[(&str, &str)]) {
    for nad in serde_saphyr::from_multiple::<Value>(&example_with(changes)).unwrap() {
        world.put(NADS, nad["metadata"]["name"].as_str().unwrap(), nad.clone());
    }
}

fn configure(world: &World, config: &str) {
    let metadata = json!({"name": "railyard-devices", "namespace": world.cluster.namespace});
    world.apply_object(
        &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"devices.json": config}}),
    );
}

fn doctor(world: &World, arguments: &str) -> Findings {
    let mut command = railyard(&format!(
        "doctor {arguments} --node {NODE} -n {}",
        world.cluster.namespace
    ));
    Findings::from_command(command.env("KUBECONFIG", world.cluster.kubeconfig()))
}

/// As the agent of that node would publish it.
fn add_pf(world: &World, node: &str, address: &str) {
    let mut lease = fs::read_to_string(lab::repository(
        "crates/addresses/tests/fixtures/pf-exclusion-1.json",
    ))
    .unwrap();
    lease = lease
        .replace("192.168.8.1", address)
        .replace("gpu-17", node);
    world.put(
        super::world::LEASES,
        address,
        serde_json::from_str(&lease).unwrap(),
    );
}

#[test]
fn each_mismatch_is_found_and_names_the_object_to_edit() {
    let world = example_cluster();
    let whole = || doctor(&world, "--only cluster");
    add_pf(&world, "gpu-1", "192.168.8.1");
    whole()
        .only(&[])
        .has("ok cluster whole", &["2 NADs, 1 Nodes and 1 Leases"]);

    add_pf(&world, "gpu-2", "192.168.10.1");
    whole().only(&["warning default/rail0 tor"]).has(
        "warning default/rail0 tor",
        &["rail0 of gpu-2", "add its ToR"],
    );
    apply_examples(
        &world,
        &[(
            r#""tors": ["#,
            r#""tors": [{"name": "tor-c", "range": "192.168.10.0/24"},"#,
        )],
    );
    let remedy = "give tor-c its rail in NAD default/rail0";
    whole()
        .only(&["fault default/rail0 resource"])
        .has("fault default/rail0 resource", &["rail0 of gpu-2", remedy]);
    world.delete(super::world::LEASES, "192.168.10.1");

    apply_examples(&world, &[("railyard.cni/rail1", "railyard.cni/rial1")]);
    whole()
        .only(&["fault default/rail1 resource"])
        .has("fault default/rail1 resource", &["rial1", "annotation"]);
    apply_examples(&world, &[(r#""rail": "rail1""#, r#""rail": "rail2""#)]);
    whole()
        .has("warning device config selectors", &["selects rail1"])
        .has("warning default/rail0 resource", &["tor-b"]);
    apply_examples(
        &world,
        &[(r#""gateway": "192.168.9"#, r#""gatway": "192.168.9"#)],
    );
    whole().has("fault default/rail1 config", &["gatway"]);

    apply_examples(&world, &[]);
    world.delete(NODES, NODE);
    let status = json!({"capacity": {"railyard.cni/rail0": "4"}, "allocatable": {"railyard.cni/rail0": "0"}});
    world.put(NODES, NODE, json!({"status": status}));
    whole()
        .only(&[
            "fault device config resource",
            "warning railyard.cni/rail0 health",
        ])
        .has("warning railyard.cni/rail0 health", &[NODE]);
    configure(&world, "{");
    whole().has("fault device config config", &["devicePlugin.config"]);
}

#[test]
fn a_pod_that_has_nothing_of_railyards_is_told_which_object_is_at_fault_if_any_is() {
    let world = example_cluster();
    let examine = |annotations: Value, resource: &str, phase: &str| {
        let container =
            json!({"name": "main", "image": "none", "resources": {"limits": {resource: "1"}}});
        let spec = json!({"nodeName": NODE, "containers": [container]});
        world.put(
            PODS,
            "one",
            json!({"metadata": {"annotations": annotations}, "spec": spec}),
        );
        sh(&format!(
            r#"kubectl -n default patch pod one --subresource status -p '{{"status": {{"phase": "{phase}"}}}}'"#
        ));
        let findings = doctor(&world, "default/one");
        world.delete(PODS, "one");
        findings
    };
    let waiting =
        |networks: &str| examine(json!({NETWORKS: networks}), "railyard.cni/rail0", "Pending");
    waiting("rail0@net1")
        .only(&["fault pod sandbox"])
        .has("fault pod sandbox", &["Multus"]);
    waiting("rail9")
        .only(&["fault pod networks"])
        .has("fault pod networks", &["no NAD default/rail9"]);
    waiting(r#"[{"name": "rail1"}]"#)
        .only(&["fault pod resource"])
        .has("fault pod resource", &["railyard.cni/rail1"]);
    apply_examples(&world, &[("railyard.cni/rail0", "railyard.cni/rial0")]);
    waiting("rail0").only(&["fault default/rail0 resource"]);
    apply_examples(&world, &[("cni-sriov-rdma", "cni-sriov-rmda")]);
    waiting("default/rail0")
        .only(&["fault default/rail0 config"])
        .has(
            "fault default/rail0 config",
            &["did you mean cni-sriov-rdma"],
        );

    let status = json!([{"name": "pods", "default": true}, {"name": "default/rail0", "ips": ["192.168.8.40"]}]);
    let annotations =
        json!({NETWORKS: "rail0", "k8s.v1.cni.cncf.io/network-status": status.to_string()});
    examine(annotations, "railyard.cni/rail0", "Running")
        .only(&[])
        .has("note pod sandbox", &["default/rail0", "migration"]);
}

#[test]
fn the_runbook_for_a_smaller_range_names_the_holders_outside_it_until_they_end() {
    let (world, inside, outside) = (example_cluster(), Pod::create(), Pod::create());
    let call = |address: &str, pod: &Pod| world.ipam(&super::world::only(address), pod);
    call("192.168.8.100", &inside).add().ok();
    call("192.168.8.197", &outside).add().ok();
    let smaller = example_with(&[(
        r#""192.168.8.0/24","#,
        r#""192.168.8.0/24", "range_end": "192.168.8.127","#,
    )]);
    fs::create_dir(world.bin_dir().join("conf-examples")).unwrap();
    fs::write(
        world.bin_dir().join("conf-examples/two-rails.nad.yaml"),
        smaller,
    )
    .unwrap();

    let named = format!("192.168.8.197 ({})", holder(&outside));
    let printed = world.follow_runbook("## A smaller range", 0).unwrap();
    assert!(
        printed.contains(&named) && !printed.contains("192.168.8.100 ("),
        "{printed}"
    );
    let printed = world.follow_runbook("## A smaller range", 1).unwrap();
    assert_eq!(
        printed.matches("(outside its network's ranges)").count(),
        1,
        "{printed}"
    );
    doctor(&world, "--only cluster")
        .only(&["warning default/rail0 holders"])
        .has("warning default/rail0 holders", &[&named]);

    apply_examples(&world, &[("192.168.8.0/24", "192.168.8.0/25")]);
    doctor(&world, "--only cluster").has("warning default/rail0 holders", &[&named]);
    call("192.168.8.197", &outside).del().ok();
    doctor(&world, "--only cluster").only(&[]);
}
