//! The IPAM's requests and memory against the lab's API server, 32 calls at once. Fails if a target is missed.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark prints its figures, or panics"
)]

use std::collections::BTreeSet;
use std::process::ExitCode;

use addresses::store::Location;
use serde_json::{Value, json};
use support::measure::{Figure, check_targets};
use support::{Cluster, Invocation, Pod, crowd, in_parallel, kill, unique};
use tempfile::TempDir;

const AT_ONCE: usize = 32;
const RAIL_SIZE: u32 = 222;
const ROUNDS: u32 = 5;
const OTHER_LEASES: u32 = 10_000;

/// A namespace of Leases, and one node's directory.
struct Site {
    cluster: Cluster,
    directory: TempDir,
    sandbox: Pod,
}

impl Site {
    fn new() -> Self {
        Self {
            cluster: Cluster::create(),
            directory: tempfile::tempdir().unwrap(),
            sandbox: Pod::create(),
        }
    }

    /// The calls of this many new pods.
    fn pods(&self, range: &str, count: u32) -> Vec<Invocation> {
        let config = json!({"cniVersion": "1.0.0", "name": "rail", "ipam": {
            "type": "ipam-whereabouts-rs", "range": range, "exclude": ["192.168.8.0/27", "192.168.8.32/32"],
            "dataDir": self.directory.path(), "timeout": 35,
            "kubernetes": {"kubeconfig": self.cluster.kubeconfig()},
        }});
        let call = Invocation::new("ipam-whereabouts-rs", &config).pod(&self.sandbox);
        let named = |name: String| {
            call.clone()
                .env(
                    "CNI_ARGS",
                    format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={name}"),
                )
                .env("CNI_CONTAINERID", name)
        };
        (0..count).map(|_| named(unique("worker-"))).collect()
    }

    /// Requests for Leases so far, as the server counts them. The server's PUTs and watches are for its own Lease.
    fn requests(&self) -> f64 {
        let request = http::Request::get("/metrics").body(Vec::new()).unwrap();
        let metrics = self
            .cluster
            .block_on(self.cluster.client.request_text(request))
            .unwrap();
        let counters = metrics.lines().filter(|line| {
            line.starts_with("apiserver_request_total{") && line.contains("\"leases\"")
        });
        let ours = counters.filter(|line| !line.contains("\"PUT\"") && !line.contains("\"WATCH\""));
        ours.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
            .sum()
    }
}

fn run(calls: &[Invocation], verb: &str) -> Vec<Value> {
    in_parallel(AT_ONCE, calls, |call| call.run(verb).ok())
}

fn fill_a_rail(site: &Site) -> Vec<Figure> {
    let (mut half, mut whole, mut del) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let pods = site.pods("192.168.8.0/24", RAIL_SIZE);
        let (early, late) = pods.split_at(pods.len() / 2);
        let start = site.requests();
        let mut results = run(early, "ADD");
        half.push((site.requests() - start) / f64::from(RAIL_SIZE / 2));
        results.extend(run(late, "ADD"));
        whole.push((site.requests() - start) / f64::from(RAIL_SIZE));
        let given = BTreeSet::from_iter(
            results
                .iter()
                .map(|result| result["ips"][0]["address"].as_str().unwrap().to_owned()),
        );
        assert_eq!(
            given,
            (33..=254)
                .map(|last| format!("192.168.8.{last}/24"))
                .collect()
        );
        let refusal = site.pods("192.168.8.0/24", 1)[0].add();
        if round == 0 {
            println!("222 of 222 given; the 223rd: {}", refusal.body["msg"]);
        }
        refusal.refused(
            110,
            &[
                "exhausted",
                "192.168.8.0/24",
                "all 222 addresses",
                "222 by pods",
            ],
        );
        let start = site.requests();
        run(&pods, "DEL");
        del.push((site.requests() - start) / f64::from(RAIL_SIZE));
    }
    let targets = [
        ("ADD, filling half", half, 1.6),
        ("ADD, filling all", whole, 3.0),
        ("DEL", del, 1.0),
    ];
    let to_figure = |(what, rounds, most): (&str, Vec<f64>, f64)| {
        Figure::at_most(
            &format!("Requests per {what}"),
            rounds.iter().sum::<f64>() / f64::from(ROUNDS),
            most,
        )
    };
    targets.map(to_figure).into()
}

fn memory_among_many(site: &Site) -> [Figure; 2] {
    crowd::fill(
        &Location::Kubeconfig(site.cluster.kubeconfig()),
        OTHER_LEASES,
        &site.sandbox,
    );
    [
        ("a roomy range", crowd::RANGE, 10),
        ("a /27 until it is full", "192.168.9.0/27", 30),
    ]
    .map(|(what, range, pods)| {
        let peak = site
            .pods(range, pods)
            .iter()
            .map(|call| kill::peak_memory(call, "ADD"))
            .max()
            .unwrap();
        Figure::at_most(
            &format!("Peak resident MiB of an ADD among 10,000 Leases, into {what}"),
            peak as f64 / 1024.0,
            16.0,
        )
    })
}

fn main() -> ExitCode {
    let site = Site::new();
    let mut figures = fill_a_rail(&site);
    figures.extend(memory_among_many(&site));
    check_targets(&figures)
}
