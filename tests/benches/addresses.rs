//! The IPAM against the lab's API server, 32 calls at once. Fails if a target is missed.
#![allow(clippy::unwrap_used, clippy::print_stdout, reason = "a benchmark prints its figures, or panics")]

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Instant;

use addresses::lease::{Holder, Lease, Slot, Tenant};
use addresses::set::above;
use addresses::store::{Location, Query, Store};
use sandbox::{Observer, Owner};
use serde_json::{Value, json};
use support::{Cluster, Invocation, Pod, in_parallel, kill, unique};
use tempfile::TempDir;

const AT_ONCE: usize = 32;
const RAIL_SIZE: u32 = 222;
const ROUNDS: u32 = 5;
const OTHER_LEASES: u128 = 10_000;
const ROOMY: &str = "10.64.0.0/12";

/// A namespace of Leases, and one node's folder.
struct Site {
    cluster: Cluster,
    folder: TempDir,
    sandbox: Pod,
}

impl Site {
    fn new() -> Self {
        Self { cluster: Cluster::create(), folder: tempfile::tempdir().unwrap(), sandbox: Pod::create() }
    }

    /// The calls of this many new pods.
    fn pods(&self, range: &str, count: u32) -> Vec<Invocation> {
        let config = json!({"cniVersion": "1.0.0", "name": "rail", "ipam": {
            "type": "ipam-whereabouts-rs", "range": range, "exclude": ["192.168.8.0/27", "192.168.8.32/32"],
            "dataDir": self.folder.path(), "timeout": 35,
            "kubernetes": {"kubeconfig": self.cluster.kubeconfig()},
        }});
        let call = Invocation::new("ipam-whereabouts-rs", &config).pod(&self.sandbox);
        let named = |name: String| {
            call.clone()
                .env("CNI_ARGS", format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={name}"))
                .env("CNI_CONTAINERID", name)
        };
        (0..count).map(|_| named(unique("worker-"))).collect()
    }

    /// Requests for Leases so far, as the server counts them. Its PUTs and watches are for its own Lease.
    fn requests(&self) -> f64 {
        let request = http::Request::get("/metrics").body(Vec::new()).unwrap();
        let metrics = self.cluster.block_on(self.cluster.client.request_text(request)).unwrap();
        let counters =
            metrics.lines().filter(|line| line.starts_with("apiserver_request_total{") && line.contains("\"leases\""));
        let ours = counters.filter(|line| !line.contains("\"PUT\"") && !line.contains("\"WATCH\""));
        ours.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
    }

    /// Fills the roomy range's first addresses with Leases of running pods' size.
    fn crowd(&self) {
        let netns = &self.sandbox.netns;
        let sandbox = Observer::new().unwrap().identify(&netns.open(), netns.path()).unwrap();
        let lease = |number: u128| {
            let (ifname, network) = ("net1".parse().unwrap(), "rail".parse().unwrap());
            let tenant = Tenant {
                owner: Owner { container_id: format!("{number:064x}").parse().unwrap(), ifname, network },
                pod: Some(cni::Pod {
                    namespace: "other".into(),
                    name: format!("worker-{number}"),
                    uid: Some(self.sandbox.uid.clone()),
                }),
                node: format!("node-{}", number / 8),
                machine_id: sandbox::machine_id(),
                sandbox: Some(sandbox.clone()),
            };
            Lease::new(
                Slot::new("", above("10.64.0.1".parse().unwrap(), number).unwrap()),
                Holder::Tenant(Box::new(tenant)),
            )
        };
        let location = Location::Kubeconfig(self.cluster.kubeconfig());
        in_parallel(16, 0..16, |first| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let store = location.open();
                for number in (first..OTHER_LEASES).step_by(16) {
                    store.create(&lease(number)).await.unwrap().unwrap();
                }
            });
        });
        assert_eq!(self.cluster.block_on(location.open().list(&Query::All)).unwrap().len() as u128, OTHER_LEASES);
    }
}

/// Each call's milliseconds and result.
fn run(calls: &[Invocation], verb: &str, width: usize) -> (Vec<f64>, Vec<Value>) {
    let timed = |call: &Invocation| {
        let start = Instant::now();
        let result = call.run(verb).ok();
        (start.elapsed().as_secs_f64() * 1e3, result)
    };
    in_parallel(width, calls, timed).into_iter().unzip()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn judge(what: &str, figure: f64, most: f64) -> bool {
    println!("{what:<72} {figure:>7.2}  at most {most:<4} {}", if figure <= most { "met" } else { "MISSED" });
    figure <= most
}

fn fill_a_rail(site: &Site) -> Vec<bool> {
    let (mut half, mut whole, mut del) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let pods = site.pods("192.168.8.0/24", RAIL_SIZE);
        let (early, late) = pods.split_at(pods.len() / 2);
        let start = site.requests();
        let mut results = run(early, "ADD", AT_ONCE).1;
        half.push((site.requests() - start) / f64::from(RAIL_SIZE / 2));
        results.extend(run(late, "ADD", AT_ONCE).1);
        whole.push((site.requests() - start) / f64::from(RAIL_SIZE));
        let given =
            BTreeSet::from_iter(results.iter().map(|result| result["ips"][0]["address"].as_str().unwrap().to_owned()));
        assert_eq!(given, (33..=254).map(|last| format!("192.168.8.{last}/24")).collect());
        let refusal = site.pods("192.168.8.0/24", 1)[0].add();
        if round == 0 {
            println!("222 of 222 given; the 223rd: {}", refusal.body["msg"]);
        }
        refusal.refused(110, &["exhausted", "192.168.8.0/24", "all 222 addresses", "222 by pods"]);
        let start = site.requests();
        run(&pods, "DEL", AT_ONCE);
        del.push((site.requests() - start) / f64::from(RAIL_SIZE));
    }
    let targets = [("ADD, filling half", half, 1.6), ("ADD, filling all", whole, 3.0), ("DEL", del, 1.0)];
    let judged = |(what, rounds, most): (&str, Vec<f64>, f64)| {
        judge(
            &format!("Requests per {what}: mean of {rounds:.2?}"),
            rounds.iter().sum::<f64>() / f64::from(ROUNDS),
            most,
        )
    };
    targets.map(judged).into()
}

/// The two namespaces take turns, so that whatever else the machine does falls on both.
fn add_among_many(empty: &Site, crowded: &Site) -> Vec<bool> {
    let mut met = Vec::new();
    for (width, pods) in [(1, 16), (AT_ONCE, 64)] {
        let mut times = [Vec::new(), Vec::new()];
        for turn in 0..16_usize {
            // Empty, crowded, crowded, empty, and so on.
            let side = turn.div_ceil(2) % 2;
            let calls = [empty, crowded][side].pods(ROOMY, pods);
            times[side].extend(run(&calls, "ADD", width).0);
            run(&calls, "DEL", AT_ONCE);
        }
        let [none, many] = times.map(median);
        met.push(judge(
            &format!("Median ADD, {width} at once: {many:.1} ms among 10,000 Leases / {none:.1} ms among none"),
            many / none,
            1.2,
        ));
    }
    let mebibytes = |call: &Invocation| f64::from(u32::try_from(kill::peak_memory(call, "ADD")).unwrap()) / 1024.0;
    let peak = |range, pods| crowded.pods(range, pods).iter().map(mebibytes).fold(0.0, f64::max);
    met.push(judge("Peak MiB of an ADD among 10,000 Leases, into a roomy range", peak(ROOMY, 10), 16.0));
    met.push(judge("The same, into a /27 until it is full", peak("192.168.9.0/27", 30), 16.0));
    met
}

fn main() -> ExitCode {
    let (empty, crowded) = (Site::new(), Site::new());
    let mut met = fill_a_rail(&empty);
    crowded.crowd();
    met.extend(add_among_many(&empty, &crowded));
    if met.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
