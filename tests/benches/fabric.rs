//! How soon the fabric's faults are named, what the probes cost, and `railyard fabric` on 5,000 nodes.
//!
//! An argument sets the minutes without a fault, by default 15. The benchmark fails if a target is missed.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark prints its figures, and panics on a fault"
)]

use std::collections::BTreeMap;
use std::fs;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::{Value, json};
use support::fabric::{Fabric, troubles};
use support::measure::{Figure, Samples, check_targets, peak_kib, timed};
use support::operator::Deployment;
use support::{Daemon, Process, sh, wait_until};

const RAILS: usize = 8;
/// The standard's default.
const LLDP_INTERVAL: u32 = 30;
const ROUNDS: usize = 3;
const NODES: usize = 5000;
const FABRIC_THREADS: [&str; 4] = ["lldp", "rail-probe", "port-report", "port-counters"];

fn seconds_until(fabric: &Fabric, trouble: &str, cause: impl FnOnce()) -> f64 {
    let is_named = || {
        let report =
            serde_json::from_str(&fabric.deployment.as_administrator("fabric -o json").stdout)
                .unwrap();
        troubles(&report).iter().any(|own| own.starts_with(trouble))
    };
    let wait = || {
        cause();
        wait_until(trouble, is_named);
    };
    timed(wait).0 / 1e3
}

fn faults(fabric: &Fabric) -> Vec<Figure> {
    let mut times = Samples::new("Seconds until a fault is named");
    let (switches, wrong, right) = (
        &fabric.switches,
        fabric.switches.leaf(0, 0),
        fabric.switches.leaf(0, 1),
    );
    for port in (1..).take(ROUNDS) {
        let (link, trouble) = (format!("swp{port}"), |state| {
            format!("node-{port} rail1 {state}")
        });
        let set = |change: &str| _ = right.netns.sh(&format!("ip link set {link} {change}"));
        times.note(
            "a small MTU",
            seconds_until(fabric, &trouble("small-mtu"), || set("mtu 1500")),
        );
        set("mtu 9000");
        fabric.wait_for(&[]);
        times.note(
            "a pulled cable",
            seconds_until(fabric, &trouble("no-carrier"), || set("down")),
        );
        let plug = || switches.plug(Some(&right.netns), &link, wrong, 9);
        times.note(
            "a wrong leaf",
            seconds_until(fabric, &trouble("miscabled"), plug),
        );
        wrong.netns.sh("ip link set swp9 down");
        sleep(Duration::from_secs(3));
        switches.plug(Some(&wrong.netns), "swp9", right, port);
        fabric.wait_for(&[]);
    }
    println!("{times}");
    let slowest = |fault| {
        Figure::at_most(
            &format!("Seconds until {fault} is named, at the slowest"),
            times.percentile(fault, 100),
            30.0,
        )
    };
    ["a pulled cable", "a wrong leaf", "a small MTU"]
        .map(slowest)
        .into()
}

/// The processor time of an agent's threads, in seconds: of those of the fabric, and of all.
fn processor_time(agent: &Daemon) -> [f64; 2] {
    let mut times = [0.0; 2];
    for thread in fs::read_dir(format!("/proc/{}/task", agent.id())).unwrap() {
        let read = |file| {
            fs::read_to_string(thread.as_ref().unwrap().path().join(file)).unwrap_or_default()
        };
        let seconds = read("schedstat")
            .split(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap_or(0.0)
            / 1e9;
        times[0] += if FABRIC_THREADS.contains(&read("comm").trim()) {
            seconds
        } else {
            0.0
        };
        times[1] += seconds;
    }
    times
}

fn at_rest(fabric: &Fabric) -> Vec<Figure> {
    const SECONDS: u32 = 120;
    // The last fault's events and labels.
    sleep(Duration::from_secs(10));
    let times = || {
        Vec::from_iter(
            fabric
                .nodes
                .iter()
                .map(|node| processor_time(node.agent.as_ref().unwrap())),
        )
    };
    let (writes, before) = (Fabric::writes(), times());
    sleep(Duration::from_secs(SECONDS.into()));
    let after = times();
    let most = |part: usize| {
        let percents = after
            .iter()
            .zip(&before)
            .map(|(after, before)| (after[part] - before[part]) * 100.0 / f64::from(SECONDS));
        percents.fold(0.0, f64::max)
    };
    let peak = peak_kib(fabric.nodes[7].agent.as_ref().unwrap().id());
    println!(
        "A whole agent takes at most {:.2}% of a core, and one has peaked at {peak} KiB.\n",
        most(1)
    );
    vec![
        Figure::at_most(
            "Percent of a core for LLDP and the probes of 8 rails, on the busiest node",
            most(0),
            0.5,
        ),
        Figure::at_most(
            "Writes to the API server in 2 minutes",
            Fabric::writes() - writes,
            0.0,
        ),
    ]
}

/// Eight processes spin, and one agent after another is down for up to 15 s.
fn false_alarms(fabric: &mut Fabric, minutes: u64) -> Figure {
    sh("kubectl delete events --all -n default");
    let _busy = [(); 8].map(|()| Process::contained("while :; do :; done"));
    let (end, mut random) = (
        Instant::now() + Duration::from_mins(minutes),
        fastrand::Rng::with_seed(19),
    );
    let (mut alarms, mut looks, mut restarts) = (0, 0, 0);
    let mut states: BTreeMap<String, u32> = BTreeMap::new();
    let mut watch = |fabric: &Fabric, seconds| {
        let end = Instant::now() + Duration::from_secs(seconds);
        while Instant::now() < end {
            let report: Value =
                serde_json::from_str(&fabric.deployment.as_administrator("fabric -o json").stdout)
                    .unwrap();
            if report["faults"] != 0 || troubles(&report).iter().any(|own| own.ends_with('*')) {
                println!("A false alarm: {:?}", troubles(&report));
                alarms += 1;
            }
            looks += 1;
            for port in report["ports"].as_array().unwrap() {
                *states
                    .entry(port["state"].as_str().unwrap().into())
                    .or_default() += 1;
            }
            sleep(Duration::from_secs(1));
        }
    };
    while Instant::now() < end {
        let node = random.usize(..fabric.nodes.len());
        fabric.nodes[node].agent = None;
        watch(fabric, random.u64(..=15));
        fabric.nodes[node].start_agent("");
        restarts += 1;
        watch(fabric, random.u64(..=10));
    }
    println!(
        "{restarts} restarts in {minutes} minutes. The ports' states in {looks} looks: {states:?}\n"
    );
    let events: u32 = sh("kubectl get events -n default -o name | wc -l")
        .parse()
        .unwrap();
    Figure::at_most(
        "False alarms: faults that were shown, and events",
        (alarms + events).into(),
        0.0,
    )
}

/// Racks of 32 nodes. A port passes its probes to the peers in `assignment`.
fn ports(number: usize, assignment: &Value) -> Value {
    let (rack, slot) = (number / 32, number % 32 + 1);
    let port = |rail| {
        let (pf, subnet) = (format!("ens{rail}f0np0"), format!("10.{rail}.{rack}"));
        let peers = assignment["peers"][&pf].as_array().into_iter().flatten();
        let endpoint = json!({
            "link": pf, "mac": format!("02:00:00:{rail:02x}:{rack:02x}:{slot:02x}"), "address": format!("{subnet}.{slot}"),
            "gateway": format!("{subnet}.254"), "segment": format!("tor-{rack}-{rail} {subnet}.0/24"),
            "network": format!("rail{rail} 10.{rail}.0.0/24"),
        });
        json!({
            "pf": pf, "rail": format!("rail{rail}"),
            "switch": {"name": format!("leaf-{rack}-{rail}.dc1"), "port": format!("Ethernet1/{slot}")},
            "hasCarrier": true, "hasDevices": true, "mtu": 9000, "endpoint": endpoint,
            "results": Value::from_iter(peers.map(|peer| (peer["id"].as_str().unwrap(), "ok"))),
        })
    };
    (0..RAILS).map(port).collect()
}

fn write_reports(deployment: &Deployment, api: &Api<ConfigMap>, assignments: Vec<(usize, Value)>) {
    let write = async |(number, assignment): (usize, Value)| {
        let node = format!("gpu-{number}");
        let name = format!("railyard-ports-{node}");
        let object = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"railyard.cni/ports": "true"}},
            "data": {"format": "1", "node": node, "ports": ports(number, &assignment).to_string()},
        });
        api.patch(
            &name,
            &PatchParams::apply("railyard-agent"),
            &Patch::Apply(object),
        )
        .await
        .unwrap();
    };
    deployment
        .cluster
        .block_on(stream::iter(assignments).for_each_concurrent(16, write));
}

fn at_scale() -> Vec<Figure> {
    let deployment = Deployment::apply();
    let api = Api::namespaced(
        deployment.cluster.client.clone(),
        &deployment.cluster.namespace,
    );
    write_reports(
        &deployment,
        &api,
        (0..NODES).map(|number| (number, Value::Null)).collect(),
    );
    let controller = Daemon::start(deployment.controller_command(""));
    let (assigning, ()) = timed(|| {
        wait_until("every node has its peers", || {
            controller.runs("fabric", "ok") > 0.0
        })
    });
    let assignment = |report: ConfigMap| {
        let data = report.data.unwrap();
        (
            data["node"][4..].parse().unwrap(),
            serde_json::from_str(&data["assignment"]).unwrap(),
        )
    };
    let reports = deployment
        .cluster
        .block_on(api.list(&ListParams::default().labels("railyard.cni/ports")))
        .unwrap();
    write_reports(
        &deployment,
        &api,
        reports.into_iter().map(assignment).collect(),
    );
    let fine = || {
        controller
            .get("/metrics")
            .1
            .matches(r#"state="ok""#)
            .count()
    };
    wait_until("the controller has seen every port", || {
        fine() == NODES * RAILS
    });
    let mut times = Samples::new("5,000 nodes with 8 rails, ms");
    let kubectl = format!(
        "kubectl -n {} get configmaps -o json >/dev/null",
        deployment.cluster.namespace
    );
    for _ in 0..ROUNDS {
        let (time, run) = timed(|| deployment.as_administrator("fabric"));
        assert_eq!(
            run.exits(0, &["Faults: 0. Warnings: 0."])
                .matches(" Ethernet1/")
                .count(),
            NODES * RAILS
        );
        times.note("railyard fabric", time);
        times.note("kubectl get configmaps -o json", timed(|| sh(&kubectl)).0);
    }
    println!(
        "{times}\nThe controller gave all nodes their peers in {:.0} s.\n",
        assigning / 1e3
    );
    vec![
        Figure::at_most(
            "Seconds of `railyard fabric` for 5,000 nodes",
            times.median("railyard fabric") / 1e3,
            5.0,
        ),
        Figure::at_most(
            "The controller's peak resident memory for their ports, MiB",
            peak_kib(controller.id()) as f64 / 1024.0,
            256.0,
        ),
    ]
}

fn main() -> ExitCode {
    let minutes = std::env::args()
        .nth(1)
        .map_or(15, |text| text.parse().expect("a number of minutes"));
    let mut fabric = Fabric::cabled(RAILS, LLDP_INTERVAL);
    fabric.start_agents("");
    fabric.wait_for(&[]);
    wait_until("every switch is heard", || {
        !fabric
            .deployment
            .as_administrator("fabric")
            .stdout
            .contains("unknown")
    });
    let mut figures = faults(&fabric);
    figures.extend(at_rest(&fabric));
    figures.push(false_alarms(&mut fabric, minutes));
    drop(fabric);
    figures.extend(at_scale());
    check_targets(&figures)
}
