//! A VF, its RDMA device, an address and source routes, in the lab's VM. Emulation flatters the smaller programs.

use std::env;
use std::path::Path;

use serde_json::{Value, json};
use support::host::{self, Vf};
use support::measure::{Figure, Samples, timed};
use support::rig::{address_in, merged};
use support::{Invocation, Pod, lab, sh};

use crate::contender::{OURS, Site, time_of, turns};
use crate::server::Server;
use crate::{Bench, Outcome};

const ROUNDS: usize = 15;
pub const THEIRS: &str = "upstream";
/// In the guest's memory, as a node has them in its page cache.
const OUR_DIRECTORY: &str = "/run/ours";
const THEIR_DIRECTORY: &str = "/run/upstream";

pub fn in_the_vm(bench: &Bench) -> Outcome {
    let samples = from_the_guest(bench, "chain");
    let figure = |(verb, times): (&str, &Samples)| {
        Figure::at_least(
            &format!("The chain's {verb}, emulated: times as fast as upstream"),
            times.ratio(THEIRS, OURS),
            2.0,
        )
    };
    let figures = ["ADD", "DEL"]
        .into_iter()
        .zip(&samples)
        .map(figure)
        .collect();
    (samples, figures)
}

/// Runs this program in the VM for one row, whose samples it prints as a line of JSON.
pub fn from_the_guest(bench: &Bench, row: &str) -> Vec<Samples> {
    let (vm, this) = (lab::repository("tests/lab/vm"), env::current_exe().unwrap());
    let output =
        Server::for_whereabouts().sh(&format!("exec {vm:?} {this:?} {:?} {row}", bench.upstream));
    serde_json::from_str(output.lines().last().unwrap()).expect(&output)
}

/// Puts both projects' executables in the guest's memory.
pub fn stage(bench: &Bench) {
    sh(&format!(
        "mkdir {OUR_DIRECTORY} {THEIR_DIRECTORY}; cd $RAILYARD_BIN; cp cni-* ipam-* {OUR_DIRECTORY}
         cd {:?}; cp {} {THEIR_DIRECTORY}",
        bench.upstream,
        crate::UPSTREAM.join(" ")
    ));
}

/// One project's calls for one rail of a pod.
pub fn calls(project: &str, site: &Site, pod: &Pod, vf: &Vf) -> Vec<Invocation> {
    let (directory, plugins, ipam): (_, &[&str], _) = match project {
        OURS => (
            OUR_DIRECTORY,
            &["cni-sriov-rdma", "cni-sbr"],
            site.ipam("ipam-whereabouts-rs", "node", "10.40.4.0/24"),
        ),
        _ => (
            THEIR_DIRECTORY,
            &["sriov", "rdma", "sbr"],
            site.ipam("whereabouts", "node", "10.40.5.0/24"),
        ),
    };
    let call = |(position, plugin): (usize, &&str)| {
        let config =
            json!({"cniVersion": "0.3.1", "name": "rail", "type": plugin, "deviceID": vf.address});
        let config = if position == 0 {
            merged(config, &json!({"vlan": 240, "ipam": ipam}))
        } else {
            config
        };
        Invocation::for_program(Path::new(directory).join(plugin), &config)
            .pod(pod)
            .env("CNI_PATH", directory)
    };
    plugins.iter().enumerate().map(call).collect()
}

pub fn attach(calls: &[Invocation]) -> Value {
    calls[1..].iter().fold(calls[0].add().ok(), |result, call| {
        call.clone().with("prevResult", result).add().ok()
    })
}

pub fn detach(calls: &[Invocation], result: &Value) {
    calls
        .iter()
        .rev()
        .for_each(|call| _ = call.clone().with("prevResult", result.clone()).del().ok());
}

/// A pod's calls of one plugin after another.
struct Chain {
    pod: Pod,
    calls: Vec<Invocation>,
}

impl Chain {
    fn new(project: &str, site: &Site, vf: &Vf) -> Self {
        let pod = Pod::create();
        Self {
            calls: calls(project, site, &pod, vf),
            pod,
        }
    }

    /// The milliseconds of its ADD and its DEL.
    fn attach_and_detach(&self) -> [f64; 2] {
        let (add, result) = timed(|| attach(&self.calls));
        assert_eq!(self.pod.netns.enter(host::rdma_devices).len(), 1);
        assert!(
            self.pod
                .netns
                .sh("exec ip rule")
                .contains(&format!("from {} lookup", address_in(&result)))
        );
        let (del, ()) = timed(|| detach(&self.calls, &result));
        assert_eq!(self.pod.netns.enter(host::rdma_devices), [""; 0]);
        [add, del]
    }
}

pub fn as_the_guest(bench: &Bench, site: &Site) -> Vec<Samples> {
    let our_ipam = site.ipam("ipam-whereabouts-rs", "node", "10.40.4.0/24");
    let chains = [(OURS, 0), (THEIRS, 1)]
        .map(|(project, index)| (project, Chain::new(project, site, &Vf::new(0, index))));
    chains
        .iter()
        .for_each(|(_, chain)| _ = chain.attach_and_detach());
    let mut verbs =
        ["ADD", "DEL"].map(|verb| Samples::new(&format!("The chain's {verb}, emulated, ms")));
    for (name, chain) in turns(ROUNDS, &chains.each_ref()) {
        verbs
            .iter_mut()
            .zip(chain.attach_and_detach())
            .for_each(|(times, time)| times.note(name, time));
    }

    let together = &chains[0].1.calls[0];
    let parts = [
        (
            "Railyard, the VF alone",
            together.clone().with("ipam", json!({})),
        ),
        (
            "Railyard, the address alone",
            bench.call(
                &Path::new(OUR_DIRECTORY).join("ipam-whereabouts-rs"),
                &our_ipam,
            ),
        ),
        ("Railyard, both at once", together.clone()),
    ];
    let mut overlap = Samples::new("Taking the address while the VF moves, emulated, ms");
    for (name, call) in turns(ROUNDS, &parts.each_ref()) {
        overlap.note(name, time_of(call, "ADD"));
        call.del().ok();
    }
    verbs.into_iter().chain([overlap]).collect()
}
