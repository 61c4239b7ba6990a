//! A job's pods, 32 at once.

use std::collections::BTreeSet;

use support::measure::{Figure, Samples, percentile, timed};
use support::{Invocation, Reply, in_parallel};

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

pub fn against_whereabouts(bench: &Bench) -> Outcome {
    let (server, contenders) = (Server::for_whereabouts(), [OURS, FLOOR, WHEREABOUTS]);
    let site = Site::new(bench, &server.kubeconfig);
    let mut rates = Samples::new("256 pods, 32 at once, ADDs a second");
    let mut tails = Samples::new("256 pods, 99th percentile, ms");
    server.enter(|| {
        site.warm_up(&contenders);
        // The quick ones take more turns, since a burst of theirs is short enough for one hiccup to decide it.
        for (turn, contender) in turns(
            ROUNDS,
            &[OURS, FLOOR, WHEREABOUTS, OURS, FLOOR, OURS, FLOOR],
        )
        .into_iter()
        .enumerate()
        {
            let range = format!("10.{}.0.0/22", 80 + turn);
            let burst = Burst::run(&Vec::from_iter(
                (0..256).map(|_| site.call(contender, &range)),
            ));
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
    });
    let figures = vec![
        Figure::at_least(
            "256 pods: times whereabouts' rate",
            rates.ratio(OURS, WHEREABOUTS),
            15.0,
        ),
        Figure::at_least(
            "256 pods: times lower at the 99th percentile",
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
            0.5,
        ),
    ];
    (vec![rates], figures)
}
