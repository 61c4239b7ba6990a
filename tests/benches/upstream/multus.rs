//! A pod of eight rails within the 0.1 CPU and 50 MiB that thick Multus's pod gives its plugins, in the lab's VM.

use support::Pod;
use support::cgroup::within_multus_limits;
use support::host::Vf;
use support::measure::{Samples, timed};

use crate::chain::{self, THEIRS};
use crate::contender::{OURS, Site, turns};
use crate::{Bench, Outcome};

const ROUNDS: usize = 3;

pub fn within_its_limits(bench: &Bench) -> Outcome {
    (chain::from_the_guest(bench, "multus"), Vec::new())
}

pub fn as_the_guest(site: &Site) -> Vec<Samples> {
    let titles = ["ADDs, s", "DELs, s", "ADDs, s of CPU", "ADDs, peak MiB"];
    let mut samples = titles.map(|title| {
        Samples::new(&format!(
            "Eight rails under thick Multus's limits, emulated: {title}"
        ))
    });
    for project in turns(ROUNDS, &[OURS, THEIRS]) {
        let pod = Pod::create();
        let rail = |(number, vf): (usize, &Vf)| {
            Vec::from_iter(
                chain::calls(project, site, &pod, vf)
                    .into_iter()
                    .map(|call| call.ifname(&format!("net{number}"))),
            )
        };
        let rails: Vec<_> = (1..).zip(&Vf::all()).map(rail).collect();
        let ((add, results), usage) = within_multus_limits(|| {
            timed(|| Vec::from_iter(rails.iter().map(|rail_calls| chain::attach(rail_calls))))
        });
        let detach = || {
            rails
                .iter()
                .zip(&results)
                .rev()
                .for_each(|(calls, result)| chain::detach(calls, result))
        };
        let ((del, ()), _) = within_multus_limits(|| timed(detach));
        let figures = [add / 1e3, del / 1e3, usage.cpu / 1e3, usage.memory];
        samples
            .iter_mut()
            .zip(figures)
            .for_each(|(samples, figure)| samples.note(project, figure));
    }
    samples.into()
}
