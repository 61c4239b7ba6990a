//! Whether cost is linear in the numbers of ToRs, exclusions and routes, from a usual size to ten times that and on to
//! the limit.
//!
//! A time is the processor's, for the whole process. The sizes take turns in each round; RAILYARD_ROUNDS sets those.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark prints its figures, and panics on failure"
)]

use std::path::Path;
use std::process::ExitCode;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::{Value, json};
use support::crowd::address;
use support::measure::percentile;
use support::rig::{merged, scale};
use support::{Invocation, Pod, sh};

/// How much more an entry may cost than at the size before, for caches and sorting. Quadratic work gives 3 or more.
const MAX_GROWTH: f64 = 1.5;

struct Work {
    label: &'static str,
    verb: &'static str,
    /// Usual, ten times that, and the limit.
    sizes: [usize; 3],
    call: fn(&Path, usize) -> Invocation,
}

fn ipam(data_dir: &Path, keys: &Value) -> Invocation {
    let ipam = merged(json!({"datastore": "file", "dataDir": data_dir}), keys);
    Invocation::new(
        "ipam-whereabouts-rs",
        &json!({"cniVersion": "1.1.0", "name": "rail", "ipam": ipam}),
    )
}

/// Each has a gateway, an exclusion of its own and one at the top level. The last is that of the link `pf`.
fn tors(data_dir: &Path, count: usize) -> Invocation {
    let subnets = || (8192 - count..8192).map(|number| number << 8);
    let tor = |first| json!({"range": format!("{}/24", address(first)), "gateway": address(first + 30), "exclude": [address(first + 1)]});
    let exclude: Value = subnets().map(|first| address(first + 2)).collect();
    ipam(
        data_dir,
        &json!({"tors": subnets().map(tor).collect::<Value>(), "exclude": exclude}),
    )
}

fn exclusions(data_dir: &Path, count: usize) -> Invocation {
    let scattered = (0..count).map(|number| address(number * 40_503 % 65_536 * 4));
    ipam(
        data_dir,
        &json!({"range": "10.0.0.0/8", "exclude": scattered.collect::<Value>()}),
    )
}

fn routes(count: usize, destination: fn(usize) -> String) -> Value {
    (1..=count)
        .map(|number| json!({"dst": destination(number)}))
        .collect()
}

fn ipv4_subnet(number: usize) -> String {
    format!("{}/24", address(number << 8))
}

fn sbr(own: &str, gateway: &str, routes: &Value) -> Invocation {
    let result = json!({"ips": [{"address": own, "gateway": gateway}], "routes": routes});
    Invocation::new(
        "cni-sbr",
        &json!({"cniVersion": "1.1.0", "name": "rail", "prevResult": result}),
    )
}

const WORKS: [Work; 6] = [
    Work {
        label: "ToRs, ADD",
        verb: "ADD",
        sizes: [256, 2560, 8192],
        call: |data, count| tors(data, count).with("master", json!("pf")),
    },
    Work {
        label: "ToRs, STATUS",
        verb: "STATUS",
        sizes: [256, 2560, 8192],
        call: tors,
    },
    Work {
        label: "Exclusions, ADD",
        verb: "ADD",
        sizes: [1000, 10_000, 65_536],
        call: exclusions,
    },
    Work {
        label: "Routes, the IPAM's ADD",
        verb: "ADD",
        sizes: [32, 320, 1024],
        call: |data, count| {
            ipam(
                data,
                &json!({"ipRanges": [{"range": "172.16.0.0/24", "routes": routes(count, ipv4_subnet)}]}),
            )
        },
    },
    Work {
        label: "IPv4 routes, cni-sbr's ADD",
        verb: "ADD",
        sizes: [32, 320, 1024],
        call: |_, count| sbr("172.16.0.5/24", "172.16.0.1", &routes(count, ipv4_subnet)),
    },
    Work {
        label: "IPv6 routes, cni-sbr's ADD",
        verb: "ADD",
        sizes: [32, 320, 1024],
        call: |_, count| {
            sbr(
                "fd40::5/64",
                "fd40::1",
                &routes(count, |number| format!("fd41:{number:x}::/64")),
            )
        },
    },
];

fn milliseconds(call: &Invocation, verb: &str) -> f64 {
    let spent = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds()
    };
    let before = spent();
    call.run(verb).ok();
    let taken = spent() - before;
    call.del().ok();
    taken as f64 / 1000.0
}

/// Prints the figures, and returns whether they are linear.
fn measure(work: &Work, pod: &Pod) -> bool {
    let data = tempfile::tempdir_in("/var/lib/cni").unwrap();
    let sizes = [1, work.sizes[0], work.sizes[1], work.sizes[2]];
    let calls = sizes.map(|size| (work.call)(data.path(), size).pod(pod));
    let rounds: Vec<[f64; 4]> = (0..scale("RAILYARD_ROUNDS", 21))
        .map(|_| calls.each_ref().map(|call| milliseconds(call, work.verb)))
        .collect();
    let medians = [0, 1, 2, 3]
        .map(|size| percentile(&Vec::from_iter(rounds.iter().map(|round| round[size])), 50));
    let per_entry = |size: usize| (medians[size] - medians[0]) / (sizes[size] - 1) as f64;
    let (tenfold, growth) = (medians[2] / medians[1], per_entry(3) / per_entry(2));
    let cells: String = sizes
        .iter()
        .zip(medians)
        .map(|(size, time)| format!("{:>16}", format!("{size}: {time:.2}")))
        .collect();
    let is_linear = tenfold <= 10.0 && growth > 0.0 && growth <= MAX_GROWTH;
    println!(
        "{:28}{cells}{tenfold:>14.1}{growth:>26.2}{}",
        work.label,
        if is_linear { "" } else { "  NOT LINEAR" }
    );
    is_linear
}

fn main() -> ExitCode {
    let pod = Pod::create();
    sh(&format!(
        "ip link add pf up type veth peer name net1 netns {}; ip address add 10.31.255.3/24 dev pf",
        pod.netns.name()
    ));
    pod.netns
        .sh("ip link set net1 up; ip address add 172.16.0.5/24 dev net1; ip address add fd40::5/64 dev net1 nodad");
    println!(
        "{:28}{:>64}{:>14}{:>26}",
        "", "entries: median ms", "10x / usual", "an entry, limit / 10x"
    );
    ExitCode::from(u8::from(
        WORKS
            .each_ref()
            .map(|work| measure(work, &pod))
            .contains(&false),
    ))
}
