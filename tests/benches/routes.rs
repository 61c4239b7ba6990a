//! ADD of `cni-sbr` beside upstream's `sbr`, from a pod's first interface to its sixteenth.
//!
//! Each round gives every plugin a fresh pod with a Calico-like `eth0`, and the plugins take turns at each interface.
//! A time is that of the whole process. RAILYARD_ROUNDS sets the rounds, RAILYARD_UPSTREAM_SBR another upstream.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark prints its figures, and panics on failure"
)]

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::json;
use support::measure::{percentile, timed};
use support::{Invocation, Pod, lab, sh, unique};

const INTERFACES: usize = 16;
const MIN_SPEED_UP: f64 = 2.0;
const MAX_GROWTH: f64 = 1.5;

struct Contender {
    label: &'static str,
    program: PathBuf,
    /// Milliseconds, by interface and then by round.
    times: [Vec<f64>; INTERFACES],
}

impl Contender {
    fn quantile(&self, interface: usize, percent: usize) -> f64 {
        percentile(&self.times[interface], percent)
    }

    fn median(&self, interface: usize) -> f64 {
        self.quantile(interface, 50)
    }
}

/// Gives the pod a link with carrier, whose far end is in the benchmark's own namespace, and runs more lines of `ip`.
fn add_link(pod: &Pod, name: &str, lines: &str) {
    let (netns, end) = (pod.netns.name(), unique("end"));
    sh(&format!(
        "ip link add {end} up type veth peer name {name} netns {netns}
         exec ip -n {netns} -batch - <<END\nlink set {name} up\n{lines}\nEND"
    ));
}

fn new_pod() -> Pod {
    let pod = Pod::create();
    let lines = "address add 10.244.0.5/32 dev eth0\nroute add 169.254.1.1 dev eth0\nroute add default via 169.254.1.1";
    add_link(&pod, "eth0", lines);
    pod
}

/// Sets a rail up as the plugin before would, and returns the call for it.
fn plug(pod: &Pod, number: usize, is_dual_stack: bool, program: &Path) -> Invocation {
    let name = format!("net{number}");
    let mut ips = vec![(format!("10.40.{number}.50/24"), format!("10.40.{number}.1"))];
    ips.extend(
        is_dual_stack.then(|| (format!("fd40:{number}::50/64"), format!("fd40:{number}::1"))),
    );
    let lines: String = ips
        .iter()
        .map(|(address, _)| format!("address add {address} dev {name}\n"))
        .collect();
    add_link(pod, &name, &lines);
    let ips: Vec<_> = ips
        .iter()
        .map(|(address, gateway)| json!({"address": address, "gateway": gateway}))
        .collect();
    let result = json!({"cniVersion": "1.0.0", "ips": ips});
    let config =
        json!({"cniVersion": "1.0.0", "name": "rail", "type": "sbr", "prevResult": result});
    Invocation::for_program(program.to_owned(), &config)
        .pod(pod)
        .ifname(&name)
}

/// Returns the pods too: tearing one down would take the kernel's routing lock in the middle of a measurement.
fn measure(rounds: usize, is_dual_stack: bool) -> ([Contender; 3], Vec<Pod>) {
    let upstream =
        env::var_os("RAILYARD_UPSTREAM_SBR").map_or_else(|| lab::upstream("sbr"), PathBuf::from);
    let programs = [
        ("cni-sbr", lab::executable("cni-sbr")),
        ("as sbr", lab::executable("sbr")),
        ("upstream", upstream),
    ];
    let mut contenders = programs.map(|(label, program)| Contender {
        label,
        program,
        times: Default::default(),
    });
    let mut kept = Vec::new();
    for round in 0..rounds {
        let pods = [(); 3].map(|()| new_pod());
        for (interface, turn) in
            (0..INTERFACES).flat_map(|interface| (0..3).map(move |turn| (interface, turn)))
        {
            let position = (round + turn) % 3;
            let call = plug(
                &pods[position],
                interface + 1,
                is_dual_stack,
                &contenders[position].program,
            );
            let (time, reply) = timed(|| call.add());
            contenders[position].times[interface].push(time);
            reply.ok();
        }
        kept.extend(pods);
    }
    (contenders, kept)
}

/// Prints the figures, and returns whether they reach the targets.
fn report(contenders: &[Contender; 3]) -> bool {
    let last = INTERFACES - 1;
    println!(
        "{:10}{:>28}{:>28}{:>28}{:>12}",
        "", "1st", "2nd", "16th", "16th / 1st"
    );
    for contender in contenders {
        let cells = [0, 1, last].map(|interface| {
            let [best, low, median, high] =
                [0, 25, 50, 75].map(|percent| contender.quantile(interface, percent));
            format!(
                "{:>28}",
                format!("{median:.2} ({low:.2}-{high:.2}) {best:.2}")
            )
        });
        println!(
            "{:10}{}{:>12.2}",
            contender.label,
            cells.concat(),
            contender.median(last) / contender.median(0)
        );
    }
    let [ours, _, upstream] = contenders;
    let [first, sixteenth] =
        [0, last].map(|interface| upstream.median(interface) / ours.median(interface));
    let growth = ours.median(last) / ours.median(0);
    let is_reached = first.min(sixteenth) >= MIN_SPEED_UP && growth <= MAX_GROWTH;
    println!(
        "cni-sbr is {first:.2} times as fast at the 1st and {sixteenth:.2} at the 16th (target: {MIN_SPEED_UP}); \
         its 16th costs {growth:.2} times its 1st (target: {MAX_GROWTH}): {}",
        if is_reached { "reached" } else { "MISSED" }
    );
    is_reached
}

fn main() -> ExitCode {
    lab::require("LAB_ISOLATED", "namespaces of its own, as root");
    // Or the far ends would chatter, and fill this namespace's tables.
    std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1").unwrap();
    let rounds = env::var("RAILYARD_ROUNDS").map_or(21, |rounds| rounds.parse().unwrap());
    let outcomes = [("IPv4", false), ("IPv4 and IPv6", true)].map(|(families, is_dual_stack)| {
        println!("\nADD with {families}, in ms: median (quartiles) and best of {rounds} pods");
        let (contenders, pods) = measure(rounds, is_dual_stack);
        (report(&contenders), pods)
    });
    ExitCode::from(u8::from(
        !outcomes.iter().all(|(is_reached, _)| *is_reached),
    ))
}
