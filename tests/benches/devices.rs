//! ADD and DEL of `cni-sriov-rdma` against iproute2 making the same kernel changes, in the lab's VM.
//!
//! No one `ip` can change two namespaces, so the floor runs one on the host and one in the pod. The start of an `ip`
//! that does nothing is measured too, and taken off, which leaves the cost of one `ip -batch` and one `rdma -batch`.
#![allow(clippy::unwrap_used, clippy::print_stdout, reason = "a benchmark panics on failure, and prints its figures")]

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::time::Instant;

use serde_json::json;
use support::host::Vf;
use support::rig::{Rig, link_in, scale};
use support::{Invocation, Pod, in_parallel, kill, wait_until};

#[derive(Default)]
struct Samples(BTreeMap<&'static str, Vec<f64>>);

impl Samples {
    fn note(&mut self, name: &'static str, milliseconds: f64) {
        self.0.entry(name).or_default().push(milliseconds);
    }

    fn quartiles(&self, name: &str) -> [f64; 3] {
        let mut sorted = self.0[name].clone();
        sorted.sort_by(f64::total_cmp);
        [1, 2, 3].map(|quarter| sorted[sorted.len() * quarter / 4])
    }

    fn compare(&self, ours: &str, floor: &str, target: &str) {
        println!("{ours} / {floor}: {:.2} ({target})", self.quartiles(ours)[1] / self.quartiles(floor)[1]);
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let outcome = work();
    (start.elapsed().as_secs_f64() * 1e3, outcome)
}

fn batch(program: &str, lines: &str) -> f64 {
    fs::write("/run/batch", lines).unwrap();
    let (time, status) = timed(|| Command::new(program).args(["-b", "/run/batch"]).status().unwrap());
    assert!(status.success(), "{program}: {lines}");
    time
}

fn call(rig: &Rig, vf: &Vf, pod: &Pod, host: usize) -> Invocation {
    let ipam = json!({"type": "static", "addresses": [{"address": format!("10.40.4.{host}/24")}]});
    rig.call(vf, pod, &json!({"cniVersion": "1.0.0", "vlan": 240, "ipam": ipam, "logLevel": "debug"}))
}

/// What the plugin says that it waited for carrier and GIDs.
fn waits_in(log: &str) -> f64 {
    let microseconds = |line: &str| line.split_once("waited ")?.1.split_once(" us")?.0.parse::<f64>().ok();
    log.lines().filter_map(microseconds).sum::<f64>() / 1e3
}

fn plugin_round(samples: &mut Samples, call: &Invocation, [add, del, waits]: [&'static str; 3]) {
    let (time, reply) = timed(|| call.add());
    samples.note(add, time - waits_in(&reply.log));
    samples.note(waits, waits_in(&reply.log));
    reply.ok();
    samples.note(del, timed(|| call.del().ok()).0);
}

fn floor_round(samples: &mut Samples, vf: &Vf, pod: &Pod, home: &str) {
    let (Vf { pf, index, name, .. }, netns, device) = (vf, pod.netns.name(), vf.rdma_device().unwrap());
    let in_pod = |program, lines: &str| pod.netns.enter(|| batch(program, lines));
    let add = batch("rdma", &format!("dev set {device} netns {netns}\n"))
        + batch("ip", &format!("link set {pf} vf {index} vlan 240\nlink set {name} netns {netns} name net1 up\n"))
        + in_pod("ip", "address add 10.40.4.50/24 dev net1\n");
    samples.note("floor ADD", add - batch("ip", ""));
    wait_until("the link has carrier", || link_in(pod, "net1").unwrap().has_carrier);
    let del = in_pod("ip", &format!("link set net1 netns {home} name {name}\n"))
        + in_pod("rdma", &format!("dev set {device} netns {home}\n"))
        + batch("ip", &format!("link set {pf} vf {index} vlan 0\n"));
    samples.note("floor DEL", del - batch("ip", ""));
}

/// The plugin's own peak, read just before it exits.
fn peak_kib(call: &Invocation, verb: &str) -> u64 {
    let mut peak = 0;
    kill::trace(call, verb, |step| {
        let processes = fs::read_dir("/proc").unwrap().flatten().take_while(|_| step == "exit");
        for status in processes.filter_map(|process| fs::read_to_string(process.path().join("status")).ok()) {
            if let Some((_, rest)) = status.split_once("VmHWM:").filter(|_| status.contains("cni-sriov-rdma")) {
                peak = peak.max(rest.split_whitespace().next().unwrap().parse().unwrap());
            }
        }
        false
    });
    peak
}

fn main() {
    let (rig, vfs, pods) = (Rig::start(), Vf::all(), [(); 8].map(|()| Pod::create()));
    support::sh("ip netns attach home 1");
    let calls: Vec<Invocation> = (0..8).map(|place| call(&rig, &vfs[place], &pods[place], 50 + place)).collect();
    let without_ipam = calls[0].clone().with("ipam", json!({}));
    let rounds = scale("RAILYARD_ROUNDS", 21);
    let mut samples = Samples::default();
    for round in 0..=rounds {
        // The first round reads the executables from the host.
        let samples = if round == 0 { &mut Samples::default() } else { &mut samples };
        plugin_round(samples, &calls[0], ["ADD", "DEL", "waits"]);
        floor_round(samples, &vfs[0], &pods[0], "home");
        plugin_round(samples, &without_ipam, ["ADD, no IPAM", "DEL, no IPAM", "waits, no IPAM"]);
    }
    for _ in 0..rounds.div_ceil(4) {
        for (width, add, del) in [(1, "8 ADDs in turn", "8 DELs in turn"), (8, "8 ADDs at once", "8 DELs at once")] {
            samples.note(add, timed(|| in_parallel(width, &calls, |call| call.add().ok())).0);
            samples.note(del, timed(|| in_parallel(width, &calls, |call| call.del().ok())).0);
        }
    }
    println!("{:<16}{:>10}{:>20}", "", "median ms", "quartiles");
    for name in samples.0.keys() {
        let [low, median, high] = samples.quartiles(name);
        println!("{name:<16}{median:>10.1}{:>20}", format!("{low:.1} to {high:.1}"));
    }
    samples.compare("ADD", "floor ADD", "at most 1.3");
    samples.compare("DEL", "floor DEL", "at most 1.3");
    samples.compare("8 ADDs at once", "8 ADDs in turn", "at most 1");
    samples.compare("8 DELs at once", "8 DELs in turn", "at most 1");
    println!(
        "peak resident KiB: ADD {}, DEL {} (at most 8192)",
        peak_kib(&calls[0], "ADD"),
        peak_kib(&calls[0], "DEL")
    );
    rig.assert_clean("after the benchmark");
}
