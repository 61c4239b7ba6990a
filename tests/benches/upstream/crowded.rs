//! An ADD among many other addresses.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use addresses::store::Location;
use serde_json::json;
use support::measure::{Figure, Samples};
use support::{crowd, lab};

use crate::contender::{OURS, Site, time_of, turns};
use crate::server::Server;
use crate::{Bench, Outcome};

const ROUNDS: usize = 201;
const HELD_IN_FILES: u32 = 10_000;

/// Each has a control plane of its own: two namespaces of one would share etcd and the server's cache.
pub fn leases(bench: &Bench) -> Outcome {
    let clusters = [
        ("Railyard, 2,000 Leases", 2_000),
        ("Railyard, 20,000 Leases", 20_000),
    ]
    .map(|(name, count)| {
        let server = Server::start();
        server.enter(|| {
            crowd::fill(
                &Location::Kubeconfig(server.kubeconfig.clone()),
                count,
                &bench.sandbox,
            )
        });
        (name, server)
    });
    let sites = clusters
        .each_ref()
        .map(|(name, server)| (*name, server, Site::new(bench, &server.kubeconfig)));
    sites
        .iter()
        .for_each(|(_, server, site)| server.enter(|| site.warm_up(&[OURS])));
    let mut times = Samples::new("IPAM ADD among other Leases, ms");
    for (name, server, site) in turns(ROUNDS, &sites.each_ref()) {
        let call = site.call(OURS, crowd::RANGE);
        times.note(
            name,
            server.enter(|| (time_of(&call, "ADD"), call.del().ok()).0),
        );
    }
    let ratio = times.ratio(sites[1].0, sites[0].0);
    (
        vec![times],
        vec![Figure::at_most(
            "20,000 Leases: time per ADD against 2,000",
            ratio,
            1.2,
        )],
    )
}

pub fn files(bench: &Bench) -> Outcome {
    let measured = [("empty", 0), ("10,000 addresses held", HELD_IN_FILES)].map(|(state, held)| {
        let directory = tempfile::tempdir().unwrap();
        crowd::fill(&Location::Directory(directory.path().join("leases")), held, &bench.sandbox);
        fill_host_local(&directory.path().join("rail"), held);
        let ours = json!({"type": OURS, "datastore": "file", "dataDir": directory.path(), "range": crowd::RANGE});
        let theirs = json!({"type": "host-local", "dataDir": directory.path(), "subnet": crowd::RANGE});
        let contenders =
            [(OURS, lab::executable("ipam-whereabouts-rs"), ours), ("host-local", lab::upstream("host-local"), theirs)];
        let mut times = Samples::new(&format!("File store ADD, {state}, ms"));
        for (name, program, ipam) in turns(if held == 0 { ROUNDS } else { ROUNDS / 4 }, &contenders.each_ref()) {
            let call = bench.call(program, ipam);
            times.note(name, time_of(&call, "ADD"));
            call.del().ok();
        }
        let what = format!("File store ADD, {state}: times as fast as host-local");
        (Figure::at_least(&what, times.ratio("host-local", OURS), 2.0), times)
    });
    let (figures, samples) = measured.into_iter().unzip();
    (samples, figures)
}

/// Writes its files as it would: each of its own ADDs reads them all, so 10,000 would take a quarter of an hour.
fn fill_host_local(directory: &Path, count: u32) {
    fs::create_dir(directory).unwrap();
    let address = |number: u32| {
        Ipv4Addr::from_bits(Ipv4Addr::new(10, 64, 0, 1).to_bits() + number).to_string()
    };
    for number in 1..=count {
        fs::write(
            directory.join(address(number)),
            format!("{number:064x}\r\nnet1"),
        )
        .unwrap();
    }
    fs::write(directory.join("last_reserved_ip.0"), address(count)).unwrap();
}
