//! The planners, from a config's JSON and a made-up node. No test here needs root.

use std::net::IpAddr;

use anyhow::Result;
use model::{Config, ErrorKind};
use serde_json::{Value, json};

use super::{AddressPlan, ObservedNode, ObservedPf, Pool};
use crate::config::{AddressRequest, Addressing, CompatMode, IpamSection};

fn addressing(mut ipam: Value) -> Addressing {
    // An empty flat file hides any that this machine has.
    let flat_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&flat_file, "{}").unwrap();
    ipam["configuration_path"] = json!(flat_file.path());
    let config = Config::parse(json!({"ipam": ipam}).to_string().as_bytes(), "the test").unwrap();
    let section = IpamSection::read(&config, CompatMode::Railyard).unwrap();
    section.addressing().unwrap()
}

/// Node `gpu-1`, and VF 2 of its PF `rail0`.
fn node(pf_addresses: &[&str]) -> ObservedNode {
    let pf = ObservedPf {
        names: vec!["rail0".into()],
        addresses: pf_addresses
            .iter()
            .map(|text| text.parse().unwrap())
            .collect(),
        vf_index: Some(2),
        switches: Vec::new(),
    };
    ObservedNode {
        node: "gpu-1".into(),
        addresses: pf.addresses.iter().map(|own| own.ip()).collect(),
        pf: Some(pf),
        labels: [("rack".into(), "7".into())].into(),
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn usable(pool: &Pool) -> Vec<String> {
    pool.usable
        .spans()
        .iter()
        .map(ToString::to_string)
        .collect()
}

fn chosen_tors(addressing: &Addressing, node: &ObservedNode) -> Vec<String> {
    let pools = addressing.pools(node).unwrap();
    pools.into_iter().filter_map(|pool| pool.tor).collect()
}

fn plan(addressing: &Addressing, node: &ObservedNode, requested: &[&str]) -> Result<AddressPlan> {
    let request = AddressRequest {
        addresses: serde_json::from_value(json!(requested))?,
        ..AddressRequest::default()
    };
    addressing.plan(addressing.pools(node)?, &request, node)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, part: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(ErrorKind::from_error(&error), ErrorKind::InvalidConfig);
    assert!(format!("{error:#}").contains(part), "{error:#}");
}

#[test]
fn the_pfs_addresses_choose_one_tor_for_each_family() {
    let config = addressing(json!({"tors": [
        {"name": "a", "range": "10.0.1.0/24"},
        {"name": "b", "range": "10.0.2.0/24"},
        {"name": "c", "range": "fd00:3::/64"},
    ]}));
    assert_eq!(chosen_tors(&config, &node(&["10.0.2.1/24"])), ["b"]);
    let dual_stack = node(&["10.0.1.1/24", "fd00:3::1/64"]);
    assert_eq!(chosen_tors(&config, &dual_stack), ["a", "c"]);

    let in_two = node(&["10.0.1.1/24", "10.0.2.1/24"]);
    assert_refused(config.pools(&in_two), "more than one ToR matches");
    assert_refused(
        config.pools(&node(&["10.0.9.1/24"])),
        "Add one to ipam.tors",
    );
    assert_refused(config.pools(&node(&[])), "Give the PF its address");
    assert_refused(config.pools(&ObservedNode::default()), "both missing");
}

#[test]
fn a_tor_matches_only_if_all_its_conditions_hold() {
    let config = addressing(json!({"tors": [
        {"name": "a", "range": "10.0.1.0/24", "pfs": ["rail1"], "nodes": ["gpu-1"]},
        {"name": "b", "range": "10.0.2.0/24", "pfs": ["rail0"], "nodes": ["gpu-2"]},
        {"name": "c", "range": "10.0.3.0/24", "nodes": ["GPU-1"], "node_labels": {"rack": "7"}},
        {"name": "d", "range": "10.0.4.0/24", "nodes": ["gpu-1"], "node_labels": {"rack": "8"}},
    ]}));
    let mut node = node(&[]);
    assert!(config.needs_labels(&node));
    assert_eq!(chosen_tors(&config, &node), ["c"]);

    node.node = "gpu-2".into();
    assert!(!config.needs_labels(&node));
    assert_eq!(chosen_tors(&config, &node), ["b"]);
}

#[test]
fn a_tor_of_a_switch_matches_only_what_is_heard_and_an_unheard_switch_is_awaited() {
    let config = addressing(json!({"tors": [
        {"name": "a", "range": "10.0.1.0/24", "switches": ["Leaf-A", "leaf-a2 "]},
        {"name": "b", "range": "10.0.2.0/24", "switches": ["leaf-b"]},
        {"name": "by-address", "range": "10.0.3.0/24"},
    ]}));
    let on = |addresses: &[&str], switches: &[&str]| {
        let mut node = node(addresses);
        node.pf.as_mut().unwrap().switches = switches.iter().map(|name| name.to_string()).collect();
        node
    };
    assert_eq!(
        chosen_tors(&config, &on(&[], &["leaf-a", "leaf-a2"])),
        ["a"]
    );
    assert_eq!(
        chosen_tors(&config, &on(&["10.0.3.2/24"], &[])),
        ["by-address"]
    );
    assert_refused(config.pools(&on(&[], &["leaf-z"])), "switches: leaf-z");
    assert_refused(
        config.pools(&on(&[], &["leaf-a", "leaf-b"])),
        "Correct its cable",
    );
    let unheard = config.pools(&on(&[], &[])).unwrap_err();
    assert_eq!(ErrorKind::from_error(&unheard), ErrorKind::TryLater);

    let dual_stack = addressing(
        json!({"tors": [{"range": "10.0.3.0/24"}, {"range": "fd00::/64", "switches": ["leaf-a"]}]}),
    );
    assert!(dual_stack.awaits_switch(&on(&["10.0.3.2/24"], &[])));
}

#[test]
fn a_pool_lacks_exclusions_routers_static_addresses_and_the_hosts_own() {
    let config = addressing(json!({
        "range": "10.0.1.0/24",
        "range_end": "10.0.1.100",
        "exclude": ["10.0.1.16/28"],
        "gateway": "10.0.1.1",
        "routes": [{"dst": "10.9.0.0/16", "gw": "10.0.1.40"}],
        "addresses": [{"address": "10.0.1.50/24"}],
    }));
    let pools = config.pools(&node(&["10.0.1.2/24"])).unwrap();
    let expected = [
        "10.0.1.3-10.0.1.15",
        "10.0.1.32-10.0.1.39",
        "10.0.1.41-10.0.1.49",
        "10.0.1.51-10.0.1.100",
    ];
    assert_eq!(usable(&pools[0]), expected);
    assert_eq!(pools[0].gateway, Some(ip("10.0.1.1")));
}

#[test]
fn pf_subnet_counts_offsets_from_both_ends_of_the_pfs_subnet() {
    let config = addressing(json!({"pf_subnet": {"ipv4": {
        "range_start": 33, "range_end": -3, "exclude": ["40..49"], "gateway": "pf",
    }}}));
    let pools = config.pools(&node(&["10.0.5.7/24", "fd00::7/64"])).unwrap();
    assert_eq!(
        usable(&pools[0]),
        ["10.0.5.33-10.0.5.39", "10.0.5.50-10.0.5.253"]
    );
    assert_eq!(pools[0].gateway, Some(ip("10.0.5.7")));

    assert_refused(
        config.pools(&node(&["10.0.5.7/28"])),
        "use a smaller offset",
    );
    assert_refused(config.pools(&node(&["fd00::7/64"])), "has no address for");
}

#[test]
fn a_pf_in_several_subnets_needs_within() {
    let node = node(&["10.0.5.7/24", "10.1.5.7/24"]);
    let any = addressing(json!({"pf_subnet": {"ipv4": {}}}));
    assert_refused(any.pools(&node), "several subnets");
    let narrowed = addressing(json!({"pf_subnet": {"ipv4": {"within": "10.1.0.0/16"}}}));
    assert_eq!(
        narrowed.pools(&node).unwrap()[0].subnet.to_string(),
        "10.1.5.0/24"
    );
}

#[test]
fn a_vfs_block_is_counted_across_the_pfs_subnets() {
    let config = addressing(json!({"pf_subnet": {"ipv4": {"vf_prefix": 30, "first_block": 1}}}));
    let block = |addresses| {
        config
            .pools(&node(addresses))
            .map(|pools| pools[0].subnet.to_string())
    };
    assert_eq!(block(&["10.0.5.1/24"]).unwrap(), "10.0.5.12/30");
    assert_eq!(
        block(&["10.0.6.1/29", "10.0.5.1/29"]).unwrap(),
        "10.0.6.4/30"
    );
    assert_refused(block(&["10.0.5.1/29"]), "no such block for VF 2");
}

#[test]
fn a_pod_may_request_one_usable_address_of_each_pool() {
    let config = addressing(json!({"range": "10.0.1.0/24", "exclude": ["10.0.1.9"]}));
    let request = |addresses| plan(&config, &node(&[]), addresses);
    let wants = request(&["10.0.1.5", "10.0.1.5/24"]).unwrap().wants;
    assert_eq!(wants[0].requested, Some(ip("10.0.1.5")));

    assert_refused(request(&["10.0.1.5", "10.0.1.6"]), "is a second one");
    assert_refused(request(&["10.0.1.9"]), "is excluded from");
    assert_refused(request(&["10.0.2.5/24"]), "allow_unmanaged_ips");
}

#[test]
fn a_request_is_kept_from_the_other_pools_of_the_same_subnet() {
    let range = json!({"range": "10.0.1.0/29"});
    let config = addressing(json!({"ipRanges": [range, range]}));
    let wants = plan(&config, &node(&[]), &["10.0.1.1"]).unwrap().wants;
    assert_eq!(usable(&wants[0].pool), ["10.0.1.1-10.0.1.6"]);
    assert_eq!(usable(&wants[1].pool), ["10.0.1.2-10.0.1.6"]);
}

#[test]
fn a_pod_gets_a_route_to_the_other_racks_of_its_own_rail_only() {
    let config = addressing(json!({"tors": [
        {"rail": "0", "range": "10.0.1.0/24", "gateway": "10.0.1.254"},
        {"rail": "0", "range": "10.0.2.0/24"},
        {"rail": "1", "range": "10.1.1.0/24"},
    ]}));
    let plan = plan(&config, &node(&["10.0.1.1/24"]), &[]).unwrap();
    let result = plan.result(&[ip("10.0.1.5")]).unwrap();
    assert_eq!(result.ips[0].address.to_string(), "10.0.1.5/24");
    assert_eq!(
        json!(result.routes),
        json!([{"dst": "10.0.2.0/24", "gw": "10.0.1.254"}])
    );
}
