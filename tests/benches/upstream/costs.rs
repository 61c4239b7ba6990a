//! What calls and Leases cost the API server and etcd, by their own metrics.

use addresses::store::{Location, Query, Store};
use support::measure::Samples;
use support::{crowd, in_parallel};

use crate::contender::{AT_ONCE, OURS, Site};
use crate::server::Server;
use crate::{Bench, Outcome};

const ROUNDS: usize = 3;
const PODS: u32 = 512;

const LEASES: u32 = 20_000;
const API_SERVER: &str = "kubectl get --raw /metrics";
const ETCD: &str = "curl --silent http://127.0.0.1:2379/metrics";

struct Meter<'a> {
    server: &'a Server,
    /// Each with its source, its metric, and the factor to its unit.
    tables: [(Samples, &'static str, &'static str, f64); 4],
}

impl<'a> Meter<'a> {
    fn new(server: &'a Server) -> Self {
        let tables = [
            (
                Samples::new("The API server's CPU, ms each"),
                API_SERVER,
                "process_cpu_seconds_total",
                1e3,
            ),
            (
                Samples::new("etcd's CPU, ms each"),
                ETCD,
                "process_cpu_seconds_total",
                1e3,
            ),
            (
                Samples::new("Bytes to etcd, each"),
                ETCD,
                "etcd_network_client_grpc_received_bytes_total",
                1.0,
            ),
            (
                Samples::new("Bytes from etcd, each"),
                ETCD,
                "etcd_network_client_grpc_sent_bytes_total",
                1.0,
            ),
        ];
        Self { server, tables }
    }

    fn read(&self, source: &str, metric: &str) -> f64 {
        self.server
            .sh(&format!("{source} | sed -n 's/^{metric} //p'"))
            .lines()
            .map(|line| line.parse::<f64>().unwrap())
            .reduce(f64::max)
            .expect(metric)
    }

    /// Notes the cost of each of the `count` things that `work` does.
    fn note(&mut self, name: &str, count: u32, work: impl FnOnce()) {
        let read = |meter: &Self| {
            meter
                .tables
                .each_ref()
                .map(|(_, source, metric, _)| meter.read(source, metric))
        };
        let before = read(self);
        work();
        let after = read(self);
        for (position, (samples, .., factor)) in self.tables.iter_mut().enumerate() {
            samples.note(
                name,
                (after[position] - before[position]) * *factor / f64::from(count),
            );
        }
    }

    fn bursts(&mut self, site: &Site) {
        for _ in 0..ROUNDS {
            let calls = Vec::from_iter((0..PODS).map(|_| site.call(OURS, crowd::RANGE)));
            for verb in ["ADD", "DEL"] {
                let burst = || _ = in_parallel(AT_ONCE, &calls, |call| call.run(verb).ok());
                self.note(verb, PODS, burst);
            }
        }
    }
}

pub fn to_the_control_plane(bench: &Bench) -> Outcome {
    let server = Server::start();
    let (site, mut meter) = (Site::new(bench, &server.kubeconfig), Meter::new(&server));
    let (location, mut stored) = (
        Location::Kubeconfig(server.kubeconfig.clone()),
        Samples::new("Bytes for each Lease"),
    );
    server.enter(|| {
        let runtime = support::runtime();
        site.warm_up(&[OURS]);
        let sizes = [
            (
                "etcd's database",
                ETCD,
                "etcd_mvcc_db_total_size_in_use_in_bytes",
            ),
            (
                "the API server's resident memory",
                API_SERVER,
                "process_resident_memory_bytes",
            ),
        ];
        let before = sizes.map(|(_, source, metric)| meter.read(source, metric));
        crowd::fill(&location, LEASES, &bench.sandbox);
        for ((name, source, metric), before) in sizes.into_iter().zip(before) {
            stored.note(
                name,
                (meter.read(source, metric) - before) / f64::from(LEASES),
            );
        }

        meter.bursts(&site);

        let (store, span) = (location.open(), "10.64.1.0/24".parse().unwrap());
        for _ in 0..ROUNDS {
            let cached_list = || {
                assert_eq!(
                    runtime.block_on(store.list_cached("", span)).unwrap().len(),
                    256
                )
            };
            meter.note("cached list of a /24 among 20,000", 50, || {
                (0..50).for_each(|_| cached_list())
            });
            let within = Query::Within(String::new(), span);
            let list = || assert_eq!(runtime.block_on(store.list(&within)).unwrap().len(), 256);
            meter.note("list of a /24 among 20,000", 5, || {
                (0..5).for_each(|_| list())
            });
        }
    });
    (
        meter
            .tables
            .into_iter()
            .map(|(samples, ..)| samples)
            .chain([stored])
            .collect(),
        Vec::new(),
    )
}
