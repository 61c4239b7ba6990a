//! The manual's migration from the real whereabouts and back, while pods come and go.

use std::collections::VecDeque;
use std::fs;
use std::net::Ipv4Addr;

use serde_json::{Value, json};
use support::node::BIN_DIR;
use support::node::pods::RunningPod;
use support::rig::address_in;
use support::{Invocation, Pod, lab, manual, sh, wait_until};

use crate::neighbours::install_whereabouts;
use crate::site::{CHECKOUT, Site, apply, nad, type_in};

/// Whereabouts hands out the lowest free address, and so the same ones again and again.
const RANGE: &str = "10.77.0.0/28";
const SIZE: usize = 14;
const EXHAUSTED: u32 = 110;

fn network() -> Value {
    let ipam = json!({"type": "whereabouts", "range": RANGE});
    json!({"cniVersion": "0.3.1", "name": "legacy", "type": "macvlan", "master": "rail0", "ipam": ipam})
}

/// The range's addresses that the kernel has in some pod, sorted.
fn on_the_wire() -> Vec<Ipv4Addr> {
    let lines = sh(&format!(
        "ip -all netns exec ip -brief address show to {RANGE} 2>/dev/null || true"
    ));
    let mut addresses: Vec<Ipv4Addr> = lines
        .split([' ', '/'])
        .filter_map(|word| word.parse().ok())
        .collect();
    addresses.sort();
    addresses
}

/// The range's addresses that have Leases, sorted.
fn leased(site: &Site) -> Vec<Ipv4Addr> {
    let names = site
        .railyard
        .leases()
        .into_iter()
        .map(|lease| lease.metadata.name.unwrap());
    let mut addresses: Vec<Ipv4Addr> = names
        .filter(|name| name.starts_with("10.77."))
        .flat_map(|name| name.parse())
        .collect();
    addresses.sort();
    addresses
}

#[track_caller]
fn assert_no_duplicate() {
    // Namespaces are read one by one, so an address that changes hands meanwhile is seen twice, but only once.
    let has_duplicate = || on_the_wire().windows(2).any(|pair| pair[0] == pair[1]);
    assert!(!(has_duplicate() && has_duplicate()), "{:?}", on_the_wire());
}

/// With one, each of its calls would wait a minute or two. With no kubeconfig it fails at once.
#[track_caller]
fn assert_whereabouts_has_no_dead_token() {
    let kubeconfig = "/etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig";
    if fs::exists(kubeconfig).unwrap() {
        sh(&format!("kubectl --kubeconfig {kubeconfig} auth whoami"));
    }
}

fn the_rest_of_the_range_is_free_and_no_more() {
    let (mut taken, pod) = (on_the_wire(), Pod::create());
    let call =
        Invocation::for_program(format!("{BIN_DIR}/whereabouts").into(), &network()).pod(&pod);
    for number in taken.len()..SIZE {
        taken.push(
            address_in(&call.clone().ifname(&format!("net{number}")).add().ok())
                .parse()
                .unwrap(),
        );
    }
    call.ifname("last").add().refused(EXHAUSTED, &[RANGE]);
    taken.sort();
    assert_eq!(
        taken,
        Vec::from_iter((1..).take(SIZE).map(|host| Ipv4Addr::new(10, 77, 0, host)))
    );
}

#[test]
fn no_address_is_given_twice_or_lost_while_a_pod_comes_and_one_goes_at_each_step() {
    let site = Site::installed();
    // The way back needs NADs that whereabouts can read, and no address that a VF keeps.
    type_in("kubectl delete -f conf-examples/two-rails.nad.yaml");
    let manifest = install_whereabouts();
    fs::copy(lab::upstream("macvlan"), format!("{BIN_DIR}/macvlan")).unwrap();
    apply(&[nad("legacy", None, &network())]);
    let create = |name: &str| RunningPod::on_networks(&site.jobs, name, &["legacy"], &[]);
    let (stays, mut pods) = (
        create("stays"),
        VecDeque::from(["old-0", "old-1", "old-2", "old-3"].map(create)),
    );
    pods.iter()
        .chain([&stays])
        .for_each(RunningPod::wait_until_running);
    let first_address = stays.address("net1");
    assert_eq!((on_the_wire().len(), leased(&site)), (5, vec![]));

    let (steps, mut deleted) = (
        manual::commands("docs/migrate.md", "### To Railyard"),
        Vec::new(),
    );
    let (steps, [free_stale, _clean_up]) = steps.split_last_chunk().unwrap();
    for (number, step) in steps.iter().enumerate() {
        pods.push_back(create(&format!("new-{number}")));
        deleted.extend(pods.pop_front().inspect(RunningPod::delete));
        eprintln!("{}", type_in(step));
        assert_no_duplicate();
        assert_whereabouts_has_no_dead_token();
    }
    pods.iter().for_each(RunningPod::wait_until_running);
    drop(deleted);
    assert_no_duplicate();
    eprintln!("{}", type_in(free_stale));
    wait_until("each pod's address has a Lease, and no other", || {
        leased(&site) == on_the_wire()
    });
    assert_eq!(
        (on_the_wire().len(), stays.address("net1")),
        (5, first_address)
    );

    drop(stays);
    assert_eq!((leased(&site), on_the_wire().len()), (on_the_wire(), 4));
    the_rest_of_the_range_is_free_and_no_more();
    wait_until("the agent has swept that sandbox", || {
        leased(&site) == on_the_wire()
    });

    fs::write(
        format!("{CHECKOUT}/whereabouts.yaml"),
        json!({"apiVersion": "v1", "kind": "List", "items": manifest}).to_string(),
    )
    .unwrap();
    for (number, step) in manual::commands("docs/migrate.md", "### Back to whereabouts")
        .iter()
        .enumerate()
    {
        pods.push_back(create(&format!("back-{number}")));
        let deleted = pods.pop_front().inspect(RunningPod::delete);
        eprintln!("{}", type_in(step));
        assert_no_duplicate();
        assert_whereabouts_has_no_dead_token();
        std::mem::forget(deleted);
    }
    pods.iter().for_each(RunningPod::wait_until_running);
    wait_until("only these pods are left", || {
        on_the_wire().len() == pods.len()
    });
    assert_no_duplicate();
    assert!(
        fs::read(format!("{BIN_DIR}/whereabouts")).unwrap()
            == fs::read(lab::released("whereabouts")).unwrap()
    );
    pods.iter().for_each(RunningPod::delete);
}
