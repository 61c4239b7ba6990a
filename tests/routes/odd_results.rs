//! Where a result is odd and the pod's real state is clear, ADD follows the pod.

use serde_json::json;
use support::lab;

use crate::guest::Guest;

#[test]
fn a_gateway_of_zeros_is_none_and_as_sbr_a_default_route_onto_the_link() {
    for (name, way) in [("cni-sbr", "unreachable"), ("sbr", "net1 table 100")] {
        let guest = Guest::new();
        let port = guest.rail("net1", &["10.9.0.5/24 via 0.0.0.0", "fd09::5/64 via ::"]);
        let call = guest.call_of(lab::executable(name), &port, json!({}));
        call.add().ok();
        call.run("CHECK").ok();
        guest.assert_ways(&[
            ("192.0.2.1 from 10.9.0.5", way),
            ("10.9.0.9 from 10.9.0.5", "net1 table 100"),
        ]);
        call.del().ok();
        assert_eq!(guest.marked(), [""; 0]);
    }
}

#[test]
fn a_gateway_that_cannot_be_one_gives_way_to_that_of_the_links_routes() {
    for odd in [
        "0.0.0.0",
        "10.40.5.1",
        "fd40:4::1",
        "10.40.4.50",
        "10.40.4.255",
    ] {
        let guest = Guest::new();
        let port = guest.rail("net1", &[&format!("10.40.4.50/24 via {odd}")]);
        guest.attach(
            &guest.route(port, &[("10.40.0.0/16", "10.40.4.2")]),
            json!({}),
        );
        guest.assert_ways(&[("192.0.2.1 from 10.40.4.50", "net1 via 10.40.4.2 table 100")]);
    }
}

#[test]
fn a_prefix_length_is_the_links() {
    let guest = Guest::new();
    let mut port = guest.rail("net1", &["10.40.4.50/24 via 10.40.4.1"]);
    port.result["ips"][0]["address"] = json!("10.40.4.50/8");
    guest.attach(&port, json!({}));
    guest.assert_ways(&[
        ("10.96.0.1", "eth0 via 169.254.1.1"),
        ("10.96.0.1 from 10.40.4.50", "net1 via 10.40.4.1 table 100"),
    ]);
}
