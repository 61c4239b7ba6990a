//! A pod's DELs while the API server is away. A runtime gives all of them one minute.

use serde_json::json;
use support::{Invocation, Pod, Reply, wait_until};

use crate::proxy::Fate::{self, Page, Pass, Stall, Throttle};
use crate::proxy::Proxy;
use crate::rig::Rig;

/// The requests and the reply of each DEL, in a runtime's order, for a pod of eight rails.
fn dels_under(fate: Fate) -> Vec<(usize, Reply)> {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let (proxy, call) = (
        Proxy::before(&rig),
        rig.call(&json!({"range": "10.40.0.0/24", "timeout": 35}), &pod),
    );
    let rails: Vec<Invocation> = (1..=8)
        .map(|number| call.clone().ifname(&format!("net{number}")))
        .collect();
    rails.iter().for_each(|rail| _ = rail.add().ok());
    proxy.script(&[fate]);
    proxy.take_seen();
    let del = |rail: &Invocation| {
        let reply = rail.del();
        reply.clone().refused(11, &["later call"]);
        (proxy.take_seen().len(), reply)
    };
    let dels = rails
        .iter()
        .rev()
        .chain(rails.iter().rev())
        .map(del)
        .collect();

    proxy.script(&[Pass]);
    wait_until("a repeated DEL has finished them all", || {
        rails[0].del().succeeded && rig.node_files().is_empty()
    });
    rig.assert_empty();
    dels
}

#[test]
fn only_the_first_rail_waits_3_s_for_a_silent_server() {
    let waited = |(_, reply): &(usize, Reply)| -> u32 {
        reply.body["msg"]
            .as_str()
            .unwrap()
            .split("no answer in ")
            .nth(1)
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    let waits: Vec<u32> = dels_under(Stall).iter().map(waited).collect();
    assert!(
        (501..=3000).contains(&waits[0]) && waits[1..].iter().all(|&wait| wait <= 500),
        "{waits:?}"
    );
}

#[test]
fn only_the_first_rail_asks_a_busy_or_broken_server_again() {
    for fate in [Throttle(1), Page(503)] {
        let requests: Vec<usize> = dels_under(fate)
            .into_iter()
            .map(|(requests, _)| requests)
            .collect();
        assert!(
            requests[0] > 1 && requests[1..].iter().all(|&count| count <= 1),
            "{fate:?}: {requests:?}"
        );
    }
}
