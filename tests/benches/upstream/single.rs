//! One call at a time, and where its time goes.

use serde_json::json;
use support::lab;
use support::measure::{Figure, Samples};
use support::rig::merged;

use crate::comparison::{AS_ADMINISTRATOR, CONTENDERS, Comparison, RESERVED, SPIDERPOOL};
use crate::contender::{FLOOR, OURS, Site, WHEREABOUTS, time_of, turns};
use crate::server::Server;
use crate::{Bench, Outcome};

const ROUNDS: usize = 201;
const RANGE: &str = "10.80.0.0/22";

pub fn one_at_a_time(bench: &Bench) -> Outcome {
    let server = Server::for_whereabouts();
    let comparison = Comparison::start(bench, &server);
    let mut calls = CONTENDERS.map(|contender| comparison.calls(contender, 80, ROUNDS));
    let mut verbs = ["ADD", "DEL"].map(|verb| {
        (
            verb,
            Samples::new(&format!("IPAM {verb}, one at a time, ms")),
        )
    });
    server.enter(|| {
        for (index, contender) in turns(ROUNDS, &Vec::from_iter(CONTENDERS.into_iter().enumerate()))
        {
            let call = calls[index].pop().unwrap();
            verbs
                .iter_mut()
                .for_each(|(verb, times)| times.note(contender, time_of(&call, verb)));
        }
    });
    let [(_, add), (_, del)] = &verbs;
    let faster = |verb: &str, times: &Samples, ours: &str, other: &str, target: f64| {
        Figure::at_least(
            &format!("IPAM {verb} of {ours}: times as fast as {other}"),
            times.ratio(other, ours),
            target,
        )
    };
    let mut figures = vec![
        faster("ADD", add, OURS, WHEREABOUTS, 6.0),
        faster("ADD", add, OURS, SPIDERPOOL, 4.0),
        faster("ADD", add, RESERVED, WHEREABOUTS, 15.0),
        faster("ADD", add, RESERVED, SPIDERPOOL, 10.0),
        faster("DEL", del, OURS, WHEREABOUTS, 4.5),
    ];
    for (verb, times) in &verbs {
        let what = format!("IPAM {verb}: time against the floor");
        figures.push(Figure::at_most(
            &what,
            times.ratio(AS_ADMINISTRATOR, FLOOR),
            1.15,
        ));
    }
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
