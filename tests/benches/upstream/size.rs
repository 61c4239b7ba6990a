//! The executables on disk.

use std::path::PathBuf;

use support::measure::{Figure, Samples};
use support::{lab, sh};

use crate::{Bench, Outcome, UPSTREAM};

pub fn on_disk(bench: &Bench) -> Outcome {
    let ours = ["cni-sriov-rdma", "ipam-whereabouts-rs", "cni-sbr"].map(lab::executable);
    let megabytes = |files: &[PathBuf]| {
        files
            .iter()
            .map(|file| file.metadata().unwrap().len())
            .sum::<u64>() as f64
            / 1e6
    };
    let mut sizes = Samples::new("On disk, MB");
    sizes.note("Railyard's three", megabytes(&ours));
    sizes.note(
        "upstream's four",
        megabytes(&UPSTREAM.map(|name| bench.upstream.join(name))),
    );
    let needs_a_loader = |file: &&PathBuf| {
        sh(&format!("readelf --program-headers {}", file.display())).contains("INTERP")
    };
    let figures = vec![
        Figure::at_most("The three plugins: MB on disk", megabytes(&ours), 10.0),
        Figure::at_most(
            "The three plugins: how many are not static",
            ours.iter().filter(needs_a_loader).count() as f64,
            0.0,
        ),
    ];
    (vec![sizes], figures)
}
