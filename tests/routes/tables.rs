//! What ADD makes of each kind of interface, result and config, as the kernel's lookups show it.

use serde_json::{Value, json};

use crate::guest::Guest;

#[test]
fn a_two_rail_pod_has_the_documented_rules_and_tables() {
    let guest = Guest::new();
    let net1 = guest.rail("net1", &["192.168.8.33/24 via 192.168.8.30"]);
    guest.attach(&net1, json!({"remotePrefixes": ["192.168.10.0/24"]}));
    guest.attach(&guest.rail("net2", &["192.168.9.33/24"]), json!({}));
    let printed = [
        guest.lines("-4 rule"),
        guest.lines("-4 route show table all"),
    ]
    .concat();
    let printed: Vec<&String> = printed
        .iter()
        .filter(|line| !line.contains("table local"))
        .collect();
    let page = std::fs::read_to_string(support::lab::repository("docs/network-config.md")).unwrap();
    let example = page
        .split("```")
        .find(|block| block.contains("$ ip rule"))
        .unwrap();
    let lines = example
        .lines()
        .skip(1)
        .filter(|line| !line.is_empty() && !line.starts_with('$'));
    let documented: Vec<String> = lines
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    assert_eq!(printed, documented.iter().collect::<Vec<_>>());
    assert_eq!(
        [guest.sysctls("net1"), guest.sysctls("eth0")],
        [[1, 2, 2, 1], [0, 0, 1, 0]]
    );
}

#[test]
fn no_keys_serve_at_every_version_with_or_without_eth0_and_a_gateway() {
    for version in [
        "0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0",
    ] {
        for guest in [Guest::new(), Guest::bare()] {
            let before = (guest.way("203.0.113.9"), guest.way("2001:db8::9"));
            for mut port in [
                guest.usual_rail(),
                guest.rail("net2", &["10.40.5.50/24", "fd40:5::50/64"]),
            ] {
                if version < "0.3" {
                    let family =
                        |ip: &Value| json!({"ip": ip["address"], "gateway": ip["gateway"]});
                    port.result = json!({"ip4": family(&port.result["ips"][0]), "ip6": family(&port.result["ips"][1])});
                }
                let result = guest.call(&port, json!({"cniVersion": version})).add().ok();
                let first = if version < "0.3" {
                    "/ip4/ip"
                } else {
                    "/ips/0/address"
                };
                assert_eq!(
                    (&result["cniVersion"], result.pointer(first)),
                    (&json!(version), port.result.pointer(first))
                );
            }
            guest.assert_ways(&[
                ("10.40.9.9 from 10.40.4.50", "net1 via 10.40.4.1 table 100"),
                ("fd40:9::9 oif net1", "net1 via fd40:4::1 table 101"),
                ("10.40.9.9 from 10.40.5.50", "unreachable"),
                ("fd40:5::9 from fd40:5::50", "net2 table 103"),
                ("10.40.5.9", "net2"),
                ("203.0.113.9", &before.0),
                ("2001:db8::9", &before.1),
            ]);
        }
    }
}

#[test]
fn an_address_that_an_old_result_cannot_hold_is_routed_too() {
    let guest = Guest::new();
    let mut port = guest.rail("net1", &["10.40.4.50/24", "10.40.4.51/24"]);
    port.result = json!({"ip4": {"ip": "10.40.4.50/24", "gateway": "10.40.4.1"}});
    guest.call(&port, json!({"cniVersion": "0.2.0"})).add().ok();
    assert_eq!(
        guest.way("10.40.9.9 from 10.40.4.51"),
        "net1 via 10.40.4.1 table 100"
    );
}

#[test]
fn each_subnet_of_an_interface_has_its_own_table_and_gateway() {
    let guest = Guest::new();
    let ips = [
        "10.40.3.50/24",
        "10.40.4.50/24",
        "10.40.4.51/24 via 10.40.4.1",
        "10.40.5.50/24 via 10.40.5.1",
    ];
    guest.attach(
        &guest.route(
            guest.rail("rail0.100", &ips),
            &[("10.50.0.0/16", "10.40.5.2")],
        ),
        json!({}),
    );
    guest.assert_ways(&[
        ("10.40.9.9 from 10.40.3.50", "unreachable"),
        (
            "10.40.9.9 from 10.40.4.50",
            "rail0.100 via 10.40.4.1 table 101",
        ),
        (
            "10.40.9.9 from 10.40.4.51",
            "rail0.100 via 10.40.4.1 table 101",
        ),
        (
            "10.40.9.9 from 10.40.5.50 oif rail0.100",
            "rail0.100 via 10.40.5.1 table 102",
        ),
        ("10.40.5.9 from 10.40.3.50", "rail0.100 table 100"),
        (
            "10.50.0.9 from 10.40.4.50",
            "rail0.100 via 10.40.4.1 table 101",
        ),
        (
            "10.40.9.9 oif rail0.100",
            "rail0.100 via 10.40.4.1 table 101",
        ),
        (
            "10.50.0.9 oif rail0.100",
            "rail0.100 via 10.40.5.2 table 102",
        ),
    ]);
    assert_eq!(guest.sysctls("rail0.100"), [1, 2, 2, 1]);
}

#[test]
fn the_order_of_attachment_changes_only_the_table_numbers() {
    for order in [
        [1, 2, 3],
        [1, 3, 2],
        [2, 1, 3],
        [2, 3, 1],
        [3, 1, 2],
        [3, 2, 1],
    ] {
        let guest = Guest::new();
        let rail = |n| {
            guest.rail(
                &format!("net{n}"),
                &[&format!("10.40.{n}.50/24 via 10.40.{n}.1")],
            )
        };
        let ports =
            [1, 2, 3].map(|n| guest.route(rail(n), &[("0.0.0.0/0", &format!("10.40.{n}.1"))]));
        let calls = order.map(|n: usize| guest.attach(&ports[n - 1], json!({})));
        for ((n, table), call) in order.into_iter().zip(100..).zip(calls) {
            let way = format!("net{n} via 10.40.{n}.1 table {table}");
            let queries = [
                format!("10.9.9.9 from 10.40.{n}.50"),
                format!("10.9.9.9 oif net{n}"),
            ];
            guest.assert_ways(&[
                (&queries[0], &way),
                (&queries[1], &way),
                ("10.9.9.9", "eth0 via 169.254.1.1"),
            ]);
            call.run("CHECK").ok();
        }
    }
}

#[test]
fn a_gateway_comes_from_the_config_or_else_the_addresses_or_else_the_routes() {
    let assert_gateway = |ip: &str, routes: Value, keys: Value, gateway: &str| {
        let guest = Guest::new();
        let mut port = guest.rail("net1", &[ip]);
        port.result["routes"] = routes;
        guest.attach(&port, keys);
        let to = if ip.contains(':') {
            "fd40:9::9"
        } else {
            "10.40.9.9"
        };
        let query = format!("{to} from {}", ip.split('/').next().unwrap());
        guest.assert_ways(&[(&query, &format!("net1 via {gateway} table 100"))]);
    };
    let (plain, with_gateway) = ("10.40.4.50/24", "10.40.4.50/24 via 10.40.4.1");
    let routes = json!([{"dst": "10.50.0.0/16", "gw": "10.40.4.2"}, {"dst": "0.0.0.0/0", "gw": "10.40.4.3"}]);
    assert_gateway(plain, routes.clone(), json!({}), "10.40.4.3");
    assert_gateway(plain, json!([routes[0]]), json!({}), "10.40.4.2");
    assert_gateway(with_gateway, json!([routes[0]]), json!({}), "10.40.4.1");
    assert_gateway(
        with_gateway,
        json!([{"dst": "0.0.0.0/0"}]),
        json!({}),
        "10.40.4.1",
    );
    let every_rails = json!({"Gateways": ["10.40.5.9", " 10.40.4.9", "fd40:4::9"], "table": null});
    assert_gateway(with_gateway, routes, every_rails, "10.40.4.9");
    assert_gateway(
        "fd40:4::50/64",
        json!([]),
        json!({"gateways": ["fe80::9"]}),
        "fe80::9",
    );
}

#[test]
fn a_configured_gateway_overrides_a_default_route_that_the_link_has() {
    let guest = Guest::new();
    guest.attach(
        &guest.routed_rail(),
        json!({"gateways": ["10.40.4.9", "fd40:4::9"]}),
    );
    guest.assert_ways(&[
        ("10.9.9.9 from 10.40.4.50", "net1 via 10.40.4.9 table 100"),
        ("fd40:9::9 from fd40:4::50", "net1 via fd40:4::9 table 101"),
        ("10.40.6.9 from 10.40.4.50", "net1 via 10.40.4.2 table 100"),
    ]);
}

#[test]
fn a_gateway_outside_the_subnet_serves_if_a_route_leads_to_it() {
    for route in [
        "169.254.2.2 dev net1",
        "10.50.0.0/16 via 169.254.2.2 dev net1 onlink",
    ] {
        let guest = Guest::new();
        let port = guest.rail("net1", &["10.40.4.50/32 via 169.254.2.2"]);
        guest.ip(&format!("route add {route}"));
        guest.attach(&port, json!({}));
        assert_eq!(
            guest.way("10.9.9.9 from 10.40.4.50"),
            "net1 via 169.254.2.2 table 100"
        );
    }
}

#[test]
fn a_rails_default_route_leaves_main_only_if_eth0_has_one() {
    let guest = Guest::new();
    let defaults = |guest: &Guest| {
        [
            guest.lines("-4 route show default"),
            guest.lines("-6 route show default"),
        ]
    };
    let before = defaults(&guest);
    let mut port = guest.routed_rail();
    guest.ip("route del ::/0 via fd40:4::1\nroute append ::/0 via fd40:4::1 mtu 1400");
    port.result["routes"][3]["mtu"] = json!(1400);
    assert!(
        defaults(&guest)[1][0].contains("nexthop"),
        "IPv6 has joined the two, and shares the traffic out"
    );
    guest.attach(&port, json!({}));
    assert_eq!(defaults(&guest), before);
    assert!(
        guest
            .ip("route get fd40:9::9 from fd40:4::50")
            .contains("mtu 1400")
    );
    guest.assert_ways(&[
        ("10.40.6.9", "net1 via 10.40.4.2"),
        ("fd40:6::9", "net1 via fd40:4::2"),
    ]);

    let alone = Guest::bare();
    alone.attach(&alone.routed_rail(), json!({}));
    alone.assert_ways(&[
        ("10.9.9.9", "net1 via 10.40.4.1"),
        ("fd40:9::9", "net1 via fd40:4::1"),
    ]);
}

#[test]
fn eth0_itself_can_be_attached_before_or_after_a_rail() {
    for is_first in [true, false] {
        let guest = Guest::bare();
        let eth0 = || {
            guest.route(
                guest.rail("eth0", &["10.244.0.5/24"]),
                &[("0.0.0.0/0", "10.244.0.1")],
            )
        };
        let mut ports = [&eth0 as &dyn Fn() -> _, &|| {
            guest.rail("net1", &["10.40.4.50/24"])
        }];
        ports.rotate_left(usize::from(!is_first));
        let calls = ports.map(|port| guest.attach(&port(), json!({})));
        assert!(
            guest
                .way("10.40.4.2 from 10.244.0.5")
                .starts_with("eth0 via 10.244.0.1")
        );
        guest.assert_ways(&[("10.9.9.9", "eth0 via 10.244.0.1"), ("10.40.4.2", "net1")]);
        calls.into_iter().for_each(|call| _ = call.del().ok());
        assert_eq!(guest.marked(), [""; 0]);
    }
}

#[test]
fn one_list_of_remote_prefixes_serves_every_rack_and_rails_that_share_it() {
    let guest = Guest::new();
    let keys =
        json!({"remotePrefixes": ["10.40.4.0/24", "10.40.6.1/24", "10.40.6.0/24", "fd40::/16"]});
    let net1 = guest.attach(&guest.usual_rail(), keys.clone());
    guest.attach(
        &guest.rail(
            "net2",
            &["10.40.4.51/24 via 10.40.4.1", "fd40:4::51/64 via fd40:4::1"],
        ),
        keys,
    );
    guest.assert_ways(&[
        ("10.40.4.9", "net1"),
        ("10.40.6.9", "net1 via 10.40.4.1"),
        ("fd40:6::9", "net1 via fd40:4::1"),
    ]);
    net1.del().ok();
    guest.assert_ways(&[
        ("10.40.6.9", "net2 via 10.40.4.1"),
        ("fd40:6::9", "net2 via fd40:4::1"),
    ]);
}

#[test]
fn other_peoples_tables_are_left_to_them_and_their_rules_come_later() {
    let guest = Guest::new();
    let port = guest.usual_rail();
    guest.ip(
        "rule add fwmark 7 lookup 100\nroute add blackhole 10.1.0.0/16 table 101\nroute add blackhole default table 32765
         rule add priority 50 to 10.9.0.0/16 lookup 32765",
    );
    guest.attach(&port, json!({}));
    guest.assert_ways(&[
        ("10.9.9.9 from 10.40.4.50", "net1 via 10.40.4.1 table 102"),
        (
            "10.40.4.2 from 10.244.0.5",
            "eth0 via 169.254.1.1 table 32766",
        ),
    ]);
}

#[test]
fn every_attribute_of_a_route_survives_the_move_and_the_way_back() {
    let guest = Guest::new();
    let port = guest.usual_rail();
    guest.ip(
        "route add 10.51.0.0/16 via 10.40.4.2 metric 7 src 10.40.4.50 mtu lock 1400 advmss 1300 initcwnd 20 initrwnd 30
         route add 10.52.0.0/16 via 10.40.4.2 window 9000 rtt 20ms rto_min 5ms hoplimit 9 quickack 1 congctl reno features ecn
         route add 10.53.0.0/16 tos 0x10 via 10.40.4.2
         route add 10.54.0.0/16 via 10.99.0.1 dev net1 onlink
         route add 10.55.0.0/16 dev net1 scope site
         route add 10.56.0.0/16 via inet6 fe80::2 dev net1
         route add 10.57.0.0/16 nexthop via 10.40.4.2 weight 2 nexthop via 10.40.4.3 weight 5
         nexthop add id 8 via 10.40.4.4 dev net1
         route add 10.58.0.0/16 nhid 8
         route add fd51::/32 via fd40:4::2 metric 7 src fd40:4::50 mtu 1400 hoplimit 9 pref high
         route add fd52::/32 nexthop via fd40:4::2 weight 2 nexthop via fd40:4::3 weight 5
         route add fd53::/32 via fe80::2 dev net1",
    );
    let listed = |ipv4: &str, ipv6: &str| {
        let lines = [
            format!("-4 route show table {ipv4} root 10.48.0.0/12"),
            format!("-6 route show table {ipv6} root fd50::/12"),
        ];
        lines
            .map(|command| guest.lines(&command))
            .concat()
            .join("\n")
            .replace(" proto 211", "")
    };
    let (routes, before) = (listed("main", "main"), guest.state());
    assert_eq!(routes.lines().count(), 11);
    let call = guest.attach(&port, json!({"unbound": "eth0"}));
    assert_eq!(
        (listed("100", "101"), listed("main", "main")),
        (routes, String::new())
    );
    call.del().ok();
    assert_eq!(guest.state(), before);

    guest.ip("route add fd54::/32 via fd40:4::2 expires 5000");
    guest.attach(&port, json!({"unbound": "eth0"}));
    let moved = guest
        .pod
        .netns
        .json("ip -6 -j route show table 101 fd54::/32");
    assert!(
        (4000..=5000).contains(&moved[0]["expires"].as_u64().unwrap()),
        "{moved}"
    );
}
