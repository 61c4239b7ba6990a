//! A job's pods, 32 at once.

use std::collections::BTreeSet;

use support::measure::{Figure, Samples, percentile, timed};
use support::{Invocation, Reply, in_parallel};

use crate::comparison::{AS_ADMINISTRATOR, CONTENDERS, Comparison, RESERVED, SPIDERPOOL};
use crate::contender::{AT_ONCE, FLOOR, OURS, Site, WHEREABOUTS, turns};
use crate::server::Server;
use crate::{Bench, Outcome};

const ROUNDS: usize = 3;
const EXACT: &str = "Railyard, exact ranges";
const SPARSE: &str = "Railyard, roomy ranges";

struct Burst {
    per_second: f64,
    slowest_percent: f64,
    failures: usize,
    addresses: usize,
    duplicates: usize,
}

impl Burst {
    fn run(calls: &[Invocation]) -> Self {
        let (wall, outcomes) = timed(|| in_parallel(AT_ONCE, calls, |call| timed(|| call.add())));
        let (times, replies): (Vec<f64>, Vec<Reply>) = outcomes.into_iter().unzip();
        let given: Vec<&str> = replies
            .iter()
            .filter_map(|reply| reply.body["ips"][0]["address"].as_str())
            .collect();
        let failed = replies.iter().filter(|reply| !reply.succeeded);
        Self {
            per_second: 1e3 * calls.len() as f64 / wall,
            slowest_percent: percentile(&times, 99),
            failures: failed
                .inspect(|reply| eprintln!("an ADD failed: {} {}", reply.body, reply.log))
                .count(),
            addresses: given.len(),
            duplicates: given.len() - BTreeSet::from_iter(&given).len(),
        }
    }
}

pub fn against_the_others(bench: &Bench) -> Outcome {
    let server = Server::for_whereabouts();
    let comparison = Comparison::start(bench, &server);
    let mut rates = Samples::new("256 pods, 32 at once, ADDs a second");
    let mut tails = Samples::new("256 pods, 99th percentile, ms");
    // The quick ones take more turns, since a burst of theirs is short enough for one hiccup to decide it.
    let round = [&CONTENDERS[..], &[RESERVED, OURS, AS_ADMINISTRATOR, OURS]].concat();
    for (turn, contender) in turns(ROUNDS, &round).into_iter().enumerate() {
        let calls = comparison.calls(contender, 80 + turn, 256);
        let burst = server.enter(|| Burst::run(&calls));
        assert_eq!(
            (burst.failures, burst.duplicates),
            (0, 0),
            "failures and duplicates of {contender}"
        );
        assert!(
            contender == FLOOR || burst.addresses == 256,
            "{contender} gave no address to some"
        );
        rates.note(contender, burst.per_second);
        tails.note(contender, burst.slowest_percent);
    }
    let faster = |ours: &str, other: &str, target: f64| {
        Figure::at_least(
            &format!("256 pods of {ours}: times the rate of {other}"),
            rates.ratio(ours, other),
            target,
        )
    };
    let figures = vec![
        faster(OURS, WHEREABOUTS, 25.0),
        faster(OURS, SPIDERPOOL, 8.0),
        faster(RESERVED, WHEREABOUTS, 60.0),
        Figure::at_least(
            "256 pods: times lower than whereabouts at the 99th percentile",
            tails.ratio(WHEREABOUTS, OURS),
            25.0,
        ),
    ];
    (vec![rates, tails], figures)
}

pub fn into_exact_ranges(bench: &Bench) -> Outcome {
    let mut rates = Samples::new("1,024 pods on 2 rails, ADDs a second");
    let (mut failures, mut duplicates) = (0, 0);
    for pair in turns(ROUNDS, &[EXACT, SPARSE]).chunks(2) {
        let server = Server::start();
        let site = Site::new(bench, &server.kubeconfig);
        server.enter(|| site.warm_up(&[OURS]));
        for &kind in pair {
            let call = |number: usize| {
                let (pod, rail) = (number / 2, number % 2);
                let range = match kind {
                    EXACT => format!("10.4{rail}.0.1-10.4{rail}.4.0/21"),
                    _ => format!("10.5{rail}.0.0/16"),
                };
                site.call_on(&format!("node-{}", pod % 128), OURS, &range)
                    .ifname(&format!("net{}", rail + 1))
            };
            let calls = Vec::from_iter((0..2048).map(call));
            let burst = server.enter(|| Burst::run(&calls));
            rates.note(kind, burst.per_second);
            (failures, duplicates) = (
                failures + calls.len() - burst.addresses,
                duplicates + burst.duplicates,
            );
            if kind == EXACT && burst.failures == 0 {
                server
                    .enter(|| call(0).add())
                    .refused(110, &["all 1024 addresses"]);
            }
        }
    }
    let figures = vec![
        Figure::at_most("1,024 pods on 2 rails: failures", failures as f64, 0.0),
        Figure::at_most("1,024 pods on 2 rails: duplicates", duplicates as f64, 0.0),
        Figure::at_least(
            "1,024 pods on 2 rails: rate in exact ranges against roomy ones",
            rates.ratio(EXACT, SPARSE),
            0.7,
        ),
    ];
    (vec![rates], figures)
}
