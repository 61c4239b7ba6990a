//! One call at a time, and where its time goes.

use serde_json::json;
use support::lab;
use support::measure::{Figure, Samples};
use support::rig::merged;

use crate::contender::{FLOOR, OURS, Site, WHEREABOUTS, time_of, turns};
use crate::server::Server;
use crate::{Bench, Outcome};

const ROUNDS: usize = 201;
const RANGE: &str = "10.80.0.0/22";

pub fn one_at_a_time(bench: &Bench) -> Outcome {
    let (server, contenders) = (Server::for_whereabouts(), [OURS, FLOOR, WHEREABOUTS]);
    let site = Site::new(bench, &server.kubeconfig);
    let mut verbs = ["ADD", "DEL"].map(|verb| {
        (
            verb,
            Samples::new(&format!("IPAM {verb}, one at a time, ms")),
        )
    });
    server.enter(|| {
        site.warm_up(&contenders);
        for contender in turns(ROUNDS, &contenders) {
            let call = site.call(contender, RANGE);
            verbs
                .iter_mut()
                .for_each(|(verb, times)| times.note(contender, time_of(&call, verb)));
        }
    });
    let figures = verbs.iter().flat_map(|(verb, times)| {
        [
            Figure::at_least(
                &format!("IPAM {verb}: times as fast as whereabouts"),
                times.ratio(WHEREABOUTS, OURS),
                4.5,
            ),
            Figure::at_most(
                &format!("IPAM {verb}: time against the floor"),
                times.ratio(OURS, FLOOR),
                1.15,
            ),
        ]
    });
    let figures = figures.collect();
    (verbs.map(|(_, times)| times).into(), figures)
}

/// Parts of an ADD, and what resuming the TLS session or claiming two addresses at once could save.
pub fn steps(bench: &Bench) -> Outcome {
    let server = Server::start();
    let site = Site::new(bench, &server.kubeconfig);
    let ours = |keys| {
        bench.call(
            &lab::executable("ipam-whereabouts-rs"),
            &merged(site.ipam(OURS, "node", "10.64.0.0/12"), &keys),
        )
    };
    let (mut processes, mut creates) = (
        Samples::new("A whole process, ms"),
        Samples::new("One create inside the floor with X25519, ms"),
    );
    server.enter(|| {
        site.warm_up(&[OURS, FLOOR]);
        for _ in 0..ROUNDS {
            let floor = || site.call(FLOOR, RANGE).env("X25519", "1");
            let calls = [
                ("Railyard, VERSION", ours(json!({})), "VERSION"),
                (
                    "Railyard, ADD on the file store",
                    ours(json!({"datastore": "file"})),
                    "ADD",
                ),
                ("Railyard, ADD", ours(json!({})), "ADD"),
                (
                    "Railyard, ADD of both families",
                    ours(json!({"ipRanges": [{"range": "fd40::/64"}]})),
                    "ADD",
                ),
                ("floor", site.call(FLOOR, RANGE), "ADD"),
                ("floor with X25519", floor(), "ADD"),
                ("floor with X25519, two in turn", floor(), "TWO_IN_TURN"),
                ("floor with X25519, two at once", floor(), "TWO_AT_ONCE"),
            ];
            calls
                .iter()
                .for_each(|(name, call, verb)| processes.note(name, time_of(call, verb)));
            let times = floor().run("HANDSHAKES").ok();
            for (key, name) in [
                ("first", "the process's first connection"),
                ("full", "a later one, full handshake"),
                ("resumed", "a later one, resumed session"),
                ("open", "a connection that is open"),
            ] {
                creates.note(name, times[key].as_f64().unwrap());
            }
        }
    });
    (vec![processes, creates], Vec::new())
}
