//! A pod that gives its default route to a rail. Multus removes `eth0`'s before the rails are added.

use serde_json::json;

use crate::guest::{Guest, POD_IPV4, POD_IPV6};

/// A pod whose `eth0` has these routes and no other.
fn without_default(routes: &str) -> Guest {
    let guest = Guest::new();
    guest.ip(&format!("route flush dev eth0\nroute del ::/0\n{routes}"));
    guest
}

#[test]
fn replies_from_eth0s_address_leave_by_eth0_whatever_made_its_routes() {
    for (routes, gateway) in [
        // Calico and Cilium; ptp; a bridge with flannel or OVN.
        ("route add 169.254.1.1 dev eth0", "169.254.1.1"),
        (
            "route add 10.244.0.1 dev eth0\nroute add 10.244.0.0/24 via 10.244.0.1",
            "10.244.0.1",
        ),
        (
            "route add 10.244.0.0/24 dev eth0\nroute add 10.244.0.0/16 via 10.244.0.254",
            "10.244.0.254",
        ),
    ] {
        let guest = without_default(routes);
        let (before, first) = (guest.marked(), guest.attach(&guest.usual_rail(), json!({})));
        guest.ip("route add default via 10.40.4.1 dev net1");
        let second = guest.attach(
            &guest.rail("net2", &["10.40.5.50/24 via 10.40.5.1"]),
            json!({}),
        );
        first.add().ok();
        let (reply, by_eth0) = (
            format!("10.9.9.9 from {POD_IPV4}"),
            format!("eth0 via {gateway} table 32765"),
        );
        guest.assert_ways(&[(&reply, &by_eth0), ("10.9.9.9", "net1 via 10.40.4.1")]);
        for call in [second, first] {
            call.run("CHECK").ok();
            call.del().ok();
        }
        assert_eq!(guest.marked(), before);
    }
}

#[test]
fn where_no_route_names_the_router_add_warns_unless_the_config_does() {
    let guest = without_default("route add 169.254.1.1 dev eth0");
    let port = guest.usual_rail();
    let log = guest.call(&port, json!({})).add().log;
    assert!(
        log.contains(POD_IPV6) && log.contains("podGateways") && !log.contains(POD_IPV4),
        "{log}"
    );

    assert_eq!(
        guest
            .call(&port, json!({"podGateways": ["fe80::1"]}))
            .add()
            .log,
        ""
    );
    guest.ip("route add default via fd40:4::1 dev net1");
    guest.assert_ways(&[(
        &format!("fd99::9 from {POD_IPV6}"),
        "eth0 via fe80::1 table 32765",
    )]);
}
