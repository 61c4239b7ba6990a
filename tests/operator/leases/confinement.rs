//! A node's tokens change that node's Leases and no others.

use std::fs;

use serde_json::{Value, json};
use support::operator::{NODE, PLUGIN_KUBECONFIG};
use support::rig::address_in;
use support::{Confinement, Pod, sh, try_sh, wait_until};

use super::world::{LEASES, NODES, World, holder, only};

const NODE_KEY: &str = "railyard.cni/node";

/// Makes this machine the node [`NODE`] of a cluster that confines its nodes.
pub fn confine(world: &World) -> Confinement {
    world.node(NODE, true);
    let confinement = Confinement::apply(world);
    world.set_agent_token(&world.agent_token_on(NODE));
    world.on_node("install").exits(0, &[]);
    confinement
}

/// A Lease as the server has it, but naming this node or none.
fn for_node(world: &World, name: &str, node: Option<&str>) -> Value {
    let mut lease = world.get(LEASES, name);
    let annotations = lease["metadata"]["annotations"].as_object_mut().unwrap();
    annotations.remove(NODE_KEY);
    annotations.extend(node.map(|node| (NODE_KEY.into(), node.into())));
    lease
}

#[test]
fn neither_of_a_nodes_tokens_creates_changes_or_deletes_another_nodes_lease_or_an_exclusion() {
    let (world, [own, other, impostor]) = (World::create(), [(); 3].map(|()| Pod::create()));
    world.ipam_on("other", &only("10.1.0.2"), &other).add().ok();
    world.as_administrator("ip exclude 10.1.0.3").exits(0, &[]);
    let _confinement = confine(&world);
    world.ipam(&only("10.1.0.1"), &own).add().ok();
    let before = world.cluster.leases();

    let as_new = |mut lease: Value| {
        lease["metadata"] =
            json!({"name": "10.1.0.9", "annotations": lease["metadata"]["annotations"]});
        lease
    };
    let mut expiring = world.get(LEASES, "10.1.0.3");
    expiring["metadata"]["annotations"]["railyard.cni/expires"] = json!("1");
    let (not_own, other_name) = ("only its own Leases", "only under that name");
    let attempts = [
        ("delete", world.get(LEASES, "10.1.0.2"), not_own),
        ("delete", world.get(LEASES, "10.1.0.3"), not_own),
        ("replace", for_node(&world, "10.1.0.2", Some(NODE)), not_own),
        ("replace", for_node(&world, "10.1.0.3", Some(NODE)), not_own),
        ("replace", expiring, not_own),
        (
            "replace",
            for_node(&world, "10.1.0.1", Some("other")),
            other_name,
        ),
        ("replace", for_node(&world, "10.1.0.1", None), other_name),
        ("create", as_new(world.get(LEASES, "10.1.0.2")), other_name),
        ("create", as_new(world.get(LEASES, "10.1.0.3")), other_name),
    ];
    let file = world.bin_dir().join("lease.json");
    for kubeconfig in [world.agent_kubeconfig(), PLUGIN_KUBECONFIG.into()] {
        for (verb, lease, reason) in &attempts {
            fs::write(&file, lease.to_string()).unwrap();
            let refusal = try_sh(&format!(
                "kubectl --kubeconfig {kubeconfig:?} {verb} -f {file:?}"
            ))
            .unwrap_err();
            assert!(refusal.contains(reason), "{refusal}");
        }
    }
    world
        .ipam_on("other", &only("10.1.0.4"), &impostor)
        .add()
        .refused(11, &[other_name, "NODENAME"]);
    assert_eq!(world.cluster.leases(), before);

    world.ipam(&only("10.1.0.1"), &own).del().ok();
    assert_eq!(world.cluster.holders(), [holder(&other), "excluded".into()]);
}

#[test]
fn an_agent_gets_a_token_only_for_its_own_node() {
    let world = World::create();
    world.node("other", true);
    let _confinement = confine(&world);
    let token = |binding: &str| {
        try_sh(&format!(
            "kubectl --kubeconfig {:?} create token railyard-plugins {binding}",
            world.agent_kubeconfig()
        ))
    };
    token(&format!(
        "--bound-object-kind Node --bound-object-name {NODE}"
    ))
    .unwrap();
    for binding in ["", "--bound-object-kind Node --bound-object-name other"] {
        let refusal = token(binding).unwrap_err();
        assert!(refusal.contains("bound to its own Node"), "{refusal}");
    }
    world
        .on_node("install --node other")
        .exits(1, &["bound to its own Node"]);
}

#[test]
fn a_confined_node_declines_frees_recreates_and_excludes_and_survives_its_nodes_deletion() {
    let (world, live, dead, late) = (World::create(), Pod::create(), Pod::create(), Pod::create());
    let _confinement = confine(&world);
    sh(
        "ip link add confined up type veth peer name confined-tor; ip address add 10.1.7.1/30 dev confined",
    );
    world.nad(
        "near",
        &json!({"type": "macvlan", "master": "confined", "ipam": only("10.1.7.1")["ipam"]}),
    );
    world.on_node("sweep --only node").exits(0, &["excluded"]);
    sh("ip link delete confined");

    let config = crate::network("10.1.0.0/24");
    let first = address_in(&world.ipam(&config, &live).add().ok());
    let declined = json!([{"address": first, "mac": "02:00:00:00:00:01"}]).to_string();
    let second = address_in(
        &world
            .ipam(&config, &live)
            .env("RAILYARD_DECLINED", declined)
            .add()
            .ok(),
    );
    let expected = [holder(&live), "excluded".into(), "excluded".into()];
    assert_eq!(world.cluster.holders(), expected);

    world.ipam(&config, &dead).add().ok();
    dead.crash();
    world.delete(LEASES, &second);
    let _agent = world.start_agent("");
    wait_until("the agent has swept", || {
        world.cluster.holders() == expected
    });

    // The plugins' token dies with the Node, which the server notices when its cache of tokens expires.
    world.delete(NODES, NODE);
    world.node(NODE, true);
    let kubeconfig = || fs::read(PLUGIN_KUBECONFIG).unwrap();
    let old = kubeconfig();
    wait_until("the agent has replaced the token", || {
        _ = world.ipam(&config, &late).del();
        _ = world.ipam(&config, &late).add();
        kubeconfig() != old
    });
    world.ipam(&config, &late).add().ok();
    world.ipam(&config, &live).del().ok();
    wait_until("only the late pod holds an address", || {
        world.cluster.holders() == [holder(&late), "excluded".into(), "excluded".into()]
    });
}

#[test]
fn a_release_that_is_refused_under_an_earlier_name_keeps_no_lost_lease_from_being_put_back() {
    let (world, renamed, live) = (World::create(), Pod::create(), Pod::create());
    let earlier = world
        .ipam(&only("10.1.0.1"), &renamed)
        .env("NODENAME", "earlier");
    earlier.add().ok();
    let _confinement = confine(&world);
    world.ipam(&only("10.1.0.2"), &live).add().ok();
    earlier.del().refused(11, &["only its own Leases"]);
    world.delete(LEASES, "10.1.0.2");
    world
        .on_node("sweep --only node")
        .exits(3, &["recreated", "only its own Leases"]);
    assert_eq!(world.cluster.holders().len(), 2);
}
