//! The planner against a pod in memory, so that these tests need no root. `tests/routes` runs on the real kernel.

use std::collections::{BTreeMap, HashSet};

use ipnetwork::IpNetwork;
use model::{ErrorKind, IpConfig, subnet_of};
use netlink::{MAIN_TABLE, Protocol, Route, Rule};

use super::*;
use crate::change::RoutingChange;
use crate::observe::{RAIL_SYSCTLS, RulesAndRoutes};

const NET1: &str = "192.168.8.40/24 via 192.168.8.1";
const NET1_IPV6: &str = "fd00:8::40/64 via fd00:8::1";
const NET2: &str = "192.168.9.40/24 via 192.168.9.1";
const POD_TABLE: u32 = 32765;
const DEFAULT_SYSCTLS: [i32; 4] = [0; 4];
const NOTHING: [&str; 0] = [];

fn railyard() -> RoutingConfig {
    RoutingConfig {
        compat_mode: RoutingCompatMode::Railyard,
        table: None,
        gateways: Vec::new(),
        adds_source_hints: false,
        unbound: Unbound::Rail,
        remote_prefixes: Vec::new(),
        sysctls: Sysctls::Managed,
        pod_gateways: Vec::new(),
    }
}

fn upstream() -> RoutingConfig {
    RoutingConfig {
        compat_mode: RoutingCompatMode::Upstream,
        unbound: Unbound::Eth0,
        sysctls: Sysctls::Untouched,
        ..railyard()
    }
}

/// Reads `PREFIX` or `PREFIX via GATEWAY`.
fn parse(text: &str) -> (IpNetwork, Option<IpAddr>) {
    let mut parts = text.split(" via ");
    let prefix = parts.next().unwrap().parse().unwrap();
    (prefix, parts.next().map(|gateway| gateway.parse().unwrap()))
}

fn result(addresses: &[&str], routes: &[&str]) -> NetworkResult {
    let ips = addresses.iter().copied().map(parse);
    let routes = routes.iter().copied().map(parse);
    NetworkResult {
        ips: ips
            .map(|(address, gateway)| IpConfig {
                address,
                gateway,
                interface: None,
            })
            .collect(),
        routes: routes
            .map(|(destination, gateway)| model::Route::new(destination, gateway))
            .collect(),
        ..NetworkResult::default()
    }
}

fn request(name: &str, config: RoutingConfig, addresses: &[&str]) -> RoutingRequest {
    RoutingRequest::new(config, &result(addresses, &[]), &name.parse().unwrap()).unwrap()
}

fn sorted(lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines: Vec<String> = lines.collect();
    lines.sort();
    lines
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, text: &str) {
    let error = outcome.unwrap_err();
    assert!(format!("{error:#}").contains(text), "{error:#}");
    assert_eq!(ErrorKind::from_error(&error), kind, "{error:#}");
}

#[derive(Clone, Default)]
struct FakePod {
    links: BTreeMap<String, ObservedLink>,
    routing: RulesAndRoutes,
    sysctls: BTreeMap<(String, String), i32>,
}

impl FakePod {
    /// A pod on Calico, with the kernel's own rules.
    fn new() -> Self {
        let mut pod = Self::default();
        for (priority, table) in [(0, 255), (32766, MAIN_TABLE), (32767, 253)] {
            pod.add_foreign_rule(priority, table);
        }
        pod.add_link("eth0", &["10.244.0.5/32"]);
        pod.add_route("eth0", "169.254.1.1/32");
        pod.add_route("eth0", "0.0.0.0/0 via 169.254.1.1");
        pod
    }

    fn with_net1(addresses: &[&str]) -> Self {
        let mut pod = Self::new();
        pod.add_link("net1", addresses);
        pod
    }

    /// Adds a link, and the route that the kernel makes for each of its subnets.
    fn add_link(&mut self, name: &str, addresses: &[&str]) {
        let index = u32::try_from(self.links.len()).unwrap() + 1;
        let addresses = || addresses.iter().map(|text| parse(text).0);
        self.links.insert(
            name.into(),
            ObservedLink::with_addresses(index, addresses()),
        );
        let mut seen = HashSet::new();
        for address in
            addresses().filter(|address| address.prefix() != 32 && seen.insert(subnet_of(*address)))
        {
            self.routing.routes.push(Route {
                protocol: Protocol::KERNEL,
                source: address.is_ipv4().then_some(address.ip()),
                priority: address.is_ipv6().then_some(256),
                ..Route::new(subnet_of(address), index)
            });
        }
    }

    fn add_route(&mut self, link: &str, text: &str) {
        let (destination, gateway) = parse(text);
        self.routing.routes.push(Route {
            gateway,
            ..Route::new(destination, self.links[link].index)
        });
    }

    fn add_foreign_rule(&mut self, priority: u32, table: u32) {
        let is_ipv6 = false;
        self.routing.rules.push(Rule {
            protocol: Protocol::KERNEL,
            ..Rule::new(is_ipv6, priority, table)
        });
    }

    fn remove_eth0_default_route(&mut self) {
        self.routing
            .routes
            .retain(|route| !(route.table == MAIN_TABLE && route.is_default()));
    }

    fn sysctls_of(&self, link: &str) -> Vec<i32> {
        let value = |name: String| self.sysctls.get(&(link.into(), name)).copied().unwrap_or(0);
        RAIL_SYSCTLS
            .iter()
            .map(|(sysctl, _)| value(sysctl.to_string()))
            .collect()
    }

    fn observe(&self, name: &str, sysctls: Sysctls) -> ObservedPod {
        let mut observed = ObservedPod {
            name: name.into(),
            link: self.links.get(name).cloned(),
            pod_link: self.links.get("eth0").cloned(),
            routing: self.routing.clone(),
            ..ObservedPod::default()
        };
        if sysctls == Sysctls::Managed && observed.link.is_some() {
            observed.sysctls = self.sysctls_of(name);
            observed.arp_ignore_of_all = self.sysctls_of("all")[0];
        }
        observed
    }

    /// Panics at a change that adds what is there, or removes what is not.
    fn execute(&mut self, changes: &[RoutingChange]) {
        let RulesAndRoutes { rules, routes } = &mut self.routing;
        for change in changes {
            let position = |route: &Route| {
                routes
                    .iter()
                    .position(|other| other.identity() == route.identity())
            };
            match change {
                RoutingChange::AddRule(rule) => {
                    assert!(!rules.contains(rule), "{rule} is added twice");
                    rules.push(rule.clone());
                }
                RoutingChange::RemoveRule(rule) => {
                    _ = rules.remove(rules.iter().position(|other| other == rule).unwrap())
                }
                RoutingChange::AddRoute(route) => {
                    assert!(position(route).is_none(), "{route} is added twice");
                    routes.push(route.clone());
                }
                RoutingChange::RemoveRoute(route) => _ = routes.remove(position(route).unwrap()),
                RoutingChange::SetSysctl {
                    link, sysctl, to, ..
                } => _ = self.sysctls.insert((link.clone(), sysctl.to_string()), *to),
            }
        }
    }

    fn plan(&self, request: &RoutingRequest) -> Result<Vec<RoutingChange>> {
        plan::apply(
            request,
            &self.observe(request.ifname.as_str(), request.config.sysctls),
        )
    }

    /// Also asserts what must hold after any ADD: a repeated ADD changes nothing, and CHECK passes.
    #[track_caller]
    fn apply(&mut self, request: &RoutingRequest) {
        self.execute(&self.plan(request).unwrap());
        assert_eq!(self.plan(request).unwrap(), []);
        self.verify(request).unwrap();
    }

    fn verify(&self, request: &RoutingRequest) -> Result<()> {
        verify::compare(
            request,
            &self.observe(request.ifname.as_str(), request.config.sysctls),
        )
    }

    fn remove(&mut self, name: &str, addresses: &[IpAddr]) {
        self.execute(&plan::remove(
            addresses,
            &self.observe(name, Sysctls::Managed),
            &DEFAULT_SYSCTLS,
        ));
    }

    /// Railyard's rules, by priority.
    fn rules(&self) -> Vec<String> {
        let ours = self
            .routing
            .rules
            .iter()
            .filter(|rule| rule.protocol.is_ours());
        sorted(ours.map(|rule| format!("{}: {rule}", rule.priority)))
    }

    fn table(&self, table: u32) -> Vec<String> {
        let routes = self
            .routing
            .routes
            .iter()
            .filter(|route| route.table == table);
        sorted(routes.map(|route| route.to_string().split(" table").next().unwrap().to_owned()))
    }

    /// Every rule, route and changed sysctl, for comparing two pods.
    fn state(&self) -> Vec<String> {
        let rules = self.routing.rules.iter().map(|rule| format!("{rule:?}"));
        let routes = self
            .routing
            .routes
            .iter()
            .map(|route| format!("{:?}", route.identity()));
        let sysctls = self.sysctls.iter().filter(|(_, value)| **value != 0);
        sorted(
            rules
                .chain(routes)
                .chain(sysctls.map(|sysctl| format!("{sysctl:?}"))),
        )
    }
}

#[test]
fn a_rail_gets_a_table_and_rules_and_keeps_its_subnet_in_main() {
    let mut pod = FakePod::with_net1(&[NET1]);
    let main = pod.table(MAIN_TABLE);
    pod.apply(&request("net1", railyard(), &[NET1]));
    assert_eq!(
        pod.rules(),
        [
            "32760: from 192.168.8.40/32 lookup 100",
            "32762: from 0.0.0.0/0 oif net1 lookup 100",
            "32765: from 10.244.0.5/32 lookup 32765"
        ]
    );
    assert_eq!(
        pod.table(100),
        [
            "0.0.0.0/0 via 192.168.8.1",
            "192.168.8.0/24",
            "unreachable 0.0.0.0/0"
        ]
    );
    assert_eq!(
        pod.table(POD_TABLE),
        ["0.0.0.0/0 via 169.254.1.1", "169.254.1.1/32"]
    );
    assert_eq!(pod.table(MAIN_TABLE), main);
    assert_eq!(pod.sysctls_of("net1"), [1, 2, 2, 1]);
}

#[test]
fn a_table_without_a_gateway_ends_in_unreachable() {
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.apply(&request("net1", railyard(), &["192.168.8.40/24"]));
    assert_eq!(pod.table(100), ["192.168.8.0/24", "unreachable 0.0.0.0/0"]);
}

#[test]
fn each_family_has_its_own_table_and_rules() {
    let mut pod = FakePod::with_net1(&[NET1, NET1_IPV6]);
    pod.apply(&request("net1", railyard(), &[NET1, NET1_IPV6]));
    assert_eq!(
        pod.rules()[..4],
        [
            "32760: from 192.168.8.40/32 lookup 100",
            "32760: from fd00:8::40/128 lookup 101",
            "32762: from 0.0.0.0/0 oif net1 lookup 100",
            "32762: from ::/0 oif net1 lookup 101"
        ]
    );
    assert_eq!(
        pod.table(101),
        [
            "::/0 via fd00:8::1",
            "fd00:8::/64",
            "fe80::/64",
            "unreachable ::/0"
        ]
    );
}

#[test]
fn a_bound_sender_reaches_a_links_second_subnet_by_destination() {
    let mut pod = FakePod::with_net1(&[NET1, NET2]);
    pod.apply(&request("net1", railyard(), &[NET1, NET2]));
    assert_eq!(
        pod.rules()[2..4],
        [
            "32761: from 0.0.0.0/0 to 192.168.9.0/24 oif net1 lookup 101",
            "32762: from 0.0.0.0/0 oif net1 lookup 100"
        ]
    );
    assert_eq!(pod.table(101)[0], "0.0.0.0/0 via 192.168.9.1");
}

#[test]
fn two_addresses_of_a_subnet_share_a_table_except_in_upstream_mode() {
    let addresses = [NET1, "192.168.8.41/24 via 192.168.8.1"];
    for (config, table) in [(railyard(), 100), (upstream(), 101)] {
        let mut pod = FakePod::with_net1(&addresses);
        pod.apply(&request("net1", config, &addresses));
        assert_eq!(
            pod.rules()[1],
            format!("32760: from 192.168.8.41/32 lookup {table}")
        );
    }
}

#[test]
fn rails_are_independent_and_the_last_removal_frees_the_pod_network() {
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.add_link("net2", &[NET2]);
    let before = pod.state();
    let net2 = request("net2", railyard(), &[NET2]);
    pod.apply(&request("net1", railyard(), &[NET1]));
    pod.apply(&net2);
    pod.remove("net1", &[]);
    assert_eq!(
        pod.rules(),
        [
            "32756: from 192.168.9.40/32 lookup 101",
            "32758: from 0.0.0.0/0 oif net2 lookup 101",
            "32765: from 10.244.0.5/32 lookup 32765"
        ]
    );
    assert_eq!(pod.table(100), NOTHING);
    pod.verify(&net2).unwrap();
    pod.remove("net2", &[]);
    assert_eq!(pod.state(), before);
}

#[test]
fn tables_and_priorities_avoid_those_of_other_software() {
    for (config, table) in [(railyard(), 102), (upstream(), 101)] {
        let mut pod = FakePod::with_net1(&[NET1]);
        pod.add_foreign_rule(1000, 100);
        // Upstream does not see a table that has routes but no rule.
        pod.routing.routes.push(Route {
            table: 101,
            ..Route::new(parse("10.9.0.0/16").0, 1)
        });
        pod.apply(&request("net1", config, &[NET1]));
        assert!(
            pod.rules()
                .contains(&format!("996: from 192.168.8.40/32 lookup {table}")),
            "{:?}",
            pod.rules()
        );
    }
}

#[test]
fn upstream_mode_moves_the_routes_and_leaves_eth0_and_the_sysctls_alone() {
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.add_route("net1", "10.8.0.0/16 via 192.168.8.1");
    pod.apply(&request("net1", upstream(), &[NET1]));
    assert_eq!(
        pod.table(100),
        [
            "0.0.0.0/0 via 192.168.8.1",
            "10.8.0.0/16 via 192.168.8.1",
            "192.168.8.0/24"
        ]
    );
    assert_eq!(pod.table(MAIN_TABLE), FakePod::new().table(MAIN_TABLE));
    assert_eq!(pod.table(POD_TABLE), NOTHING);
    assert_eq!(pod.sysctls_of("net1"), DEFAULT_SYSCTLS);
}

#[test]
fn only_railyard_mode_adds_a_route_that_the_result_lists_and_the_link_lacks() {
    for (config, is_added) in [(railyard(), true), (upstream(), false)] {
        let result = result(&[NET1], &["10.8.0.0/16"]);
        let request = RoutingRequest::new(config, &result, &"net1".parse().unwrap()).unwrap();
        let mut pod = FakePod::with_net1(&[NET1]);
        pod.execute(&pod.plan(&request).unwrap());
        assert_eq!(
            pod.table(100)
                .contains(&"10.8.0.0/16 via 192.168.8.1".into()),
            is_added
        );
    }
}

#[test]
fn a_configured_table_gets_rules_and_no_routes() {
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.apply(&request(
        "net1",
        RoutingConfig {
            table: Some(5000),
            ..railyard()
        },
        &[NET1],
    ));
    assert_eq!(pod.rules()[0], "32760: from 192.168.8.40/32 lookup 5000");
    assert_eq!(pod.table(5000), NOTHING);
}

#[test]
fn the_configured_gateway_of_the_rails_subnet_overrides_the_results() {
    let gateways = ["192.168.9.30", "192.168.8.30"]
        .map(|ip| ip.parse().unwrap())
        .into();
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.apply(&request(
        "net1",
        RoutingConfig {
            gateways,
            ..railyard()
        },
        &[NET1],
    ));
    assert_eq!(pod.table(100)[0], "0.0.0.0/0 via 192.168.8.30");
}

#[test]
fn remote_prefixes_go_into_main_except_the_rails_own_subnet() {
    let remote_prefixes = vec![parse("192.168.8.0/24").0, parse("192.168.16.0/20").0];
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.apply(&request(
        "net1",
        RoutingConfig {
            remote_prefixes,
            ..railyard()
        },
        &[NET1],
    ));
    assert_eq!(
        pod.table(MAIN_TABLE)[2..],
        ["192.168.16.0/20 via 192.168.8.1", "192.168.8.0/24"]
    );
}

#[test]
fn a_rails_default_route_stays_in_main_only_if_eth0_has_none() {
    let rail_default = "0.0.0.0/0 via 192.168.8.1";
    let mut with_default = FakePod::with_net1(&[NET1]);
    let mut without_default = with_default.clone();
    without_default.remove_eth0_default_route();
    for (pod, stays) in [(&mut with_default, false), (&mut without_default, true)] {
        pod.add_route("net1", rail_default);
        pod.apply(&request("net1", railyard(), &[NET1]));
        assert_eq!(pod.table(MAIN_TABLE).contains(&rail_default.into()), stays);
        // Without a default route, eth0's router is the only host to which eth0 has a route.
        assert_eq!(pod.table(POD_TABLE)[0], "0.0.0.0/0 via 169.254.1.1");
    }
}

#[test]
fn an_unknown_router_of_eth0_is_a_warning_until_the_config_names_one() {
    let mut pod = FakePod::default();
    pod.add_link("eth0", &["10.244.0.5/24"]);
    pod.add_link("net1", &[NET1]);
    let observed = pod.observe("net1", Sysctls::Managed);
    assert!(
        plan::warnings(&observed, &railyard())[0]
            .contains("replies from 10.244.0.5 may leave by a rail")
    );
    assert_eq!(plan::warnings(&observed, &upstream()), NOTHING);

    let config = RoutingConfig {
        pod_gateways: vec!["10.244.0.1".parse().unwrap()],
        ..railyard()
    };
    assert_eq!(plan::warnings(&observed, &config), NOTHING);
    pod.apply(&request("net1", config, &[NET1]));
    assert_eq!(
        pod.table(POD_TABLE),
        ["0.0.0.0/0 via 10.244.0.1", "10.244.0.0/24"]
    );
}

#[test]
fn a_killed_call_can_be_finished_or_undone_after_any_change() {
    let hinted = RoutingConfig {
        adds_source_hints: true,
        ..upstream()
    };
    for config in [railyard(), upstream(), hinted] {
        let mut before = FakePod::with_net1(&[NET1, NET1_IPV6]);
        before.add_route("net1", "10.8.0.0/16 via 192.168.8.1");
        let request = request("net1", config, &[NET1, NET1_IPV6]);
        let changes = before.plan(&request).unwrap();
        let mut complete = before.clone();
        complete.execute(&changes);
        for done in 0..=changes.len() {
            let mut pod = before.clone();
            pod.execute(&changes[..done]);
            let (mut finished, mut rolled_back) = (pod.clone(), pod.clone());
            finished.apply(&request);
            assert_eq!(finished.state(), complete.state(), "ADD after {done}");
            rolled_back.execute(&Vec::from_iter(
                changes[..done].iter().rev().map(RoutingChange::inverse),
            ));
            assert_eq!(rolled_back.state(), before.state(), "undo after {done}");
            pod.remove("net1", &[]);
            assert_eq!(pod.state(), before.state(), "DEL after {done}");
        }
    }
}

#[test]
fn removal_works_after_the_link_has_gone() {
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.apply(&request("net1", railyard(), &[NET1]));
    let index = pod.links.remove("net1").unwrap().index;
    pod.routing.routes.retain(|route| route.link != Some(index));
    pod.sysctls.clear();
    pod.remove("net1", &[]);
    assert_eq!(pod.state(), FakePod::new().state());
}

#[test]
fn a_late_removal_leaves_a_newer_pods_interface_alone() {
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.apply(&request("net1", railyard(), &[NET1]));
    let routed = pod.state();
    pod.remove("net1", &["192.168.8.99".parse().unwrap()]);
    assert_eq!(pod.state(), routed);
}

#[test]
fn removal_keeps_a_sysctl_that_someone_else_changed() {
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.apply(&request("net1", railyard(), &[NET1]));
    pod.sysctls.insert(("net1".into(), "rp_filter".into()), 1);
    pod.remove("net1", &[]);
    assert_eq!(pod.sysctls_of("net1"), [0, 0, 1, 0]);
}

#[test]
fn verify_names_damage_but_accepts_a_route_that_a_later_plugin_added() {
    let request = request("net1", railyard(), &[NET1]);
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.apply(&request);
    pod.add_route("net1", "10.8.0.0/16 via 192.168.8.1");
    pod.verify(&request).unwrap();

    pod.routing.rules.retain(|rule| rule.priority != 32760);
    pod.routing
        .routes
        .retain(|route| route.table != 100 || route.gateway.is_none());
    pod.sysctls.clear();
    for damage in [
        "the rule from 192.168.8.40/32 lookup 100 is missing",
        "the route 0.0.0.0/0 via 192.168.8.1 table 100 is missing",
        "arp_ignore of net1 is 0, not 1",
    ] {
        assert_fails(pod.verify(&request), ErrorKind::Damaged, damage);
    }
}

#[test]
fn a_link_that_is_missing_or_down_or_lacks_the_address_is_refused() {
    let request = request("net1", railyard(), &[NET1]);
    assert_fails(
        FakePod::new().plan(&request),
        ErrorKind::BadEnvironment,
        "no such link",
    );
    assert_fails(
        FakePod::with_net1(&[NET2]).plan(&request),
        ErrorKind::InvalidConfig,
        "but net1 does not",
    );
    let mut pod = FakePod::with_net1(&[NET1]);
    pod.links.get_mut("net1").unwrap().is_up = false;
    assert_fails(pod.plan(&request), ErrorKind::InvalidConfig, "net1 is down");
}

#[test]
fn a_dry_run_refuses_what_add_would() {
    dry_run(railyard(), &result(&[NET1], &[])).unwrap();
    let remote = RoutingConfig {
        remote_prefixes: vec![parse("10.8.0.0/16").0],
        ..railyard()
    };
    let refusals: [(RoutingConfig, &[&str], &str); 6] = [
        (railyard(), &[], "has no address for net1"),
        (railyard(), &[NET1; 1025], "use at most 1024"),
        (
            railyard(),
            &["192.168.8.40/24 via 192.168.9.1"],
            "outside net1's subnet",
        ),
        (
            upstream(),
            &["192.168.8.40/24 via 192.168.8.40"],
            "net1's own address",
        ),
        (
            railyard(),
            &["192.168.8.40/24 via 192.168.8.255"],
            "broadcast address",
        ),
        (remote, &["192.168.8.40/24"], "has no gateway"),
    ];
    for (config, addresses, message) in refusals {
        assert_fails(
            dry_run(config, &result(addresses, &[])),
            ErrorKind::InvalidConfig,
            message,
        );
    }
}
