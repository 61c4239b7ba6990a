//! Railyard, the floor and upstream's executables, taking turns in one run. Fails if a target is missed.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark prints its figures, or panics"
)]

mod burst;
mod chain;
mod chart;
mod comparison;
mod contender;
mod costs;
mod crowded;
mod multus;
mod server;
mod single;
mod size;
mod spiderpool;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;
use std::{env, fs, thread};

use support::measure::{Figure, Samples, check_targets};
use support::{Pod, lab};

/// What the rows share.
pub struct Bench {
    /// The directory of upstream's executables.
    upstream: PathBuf,
    /// One namespace for all IPAM calls: thousands would measure the kernel.
    sandbox: Pod,
}

/// What a row measured, and what of it has a target.
type Outcome = (Vec<Samples>, Vec<Figure>);
type Row = (&'static str, fn(&Bench) -> Outcome);

const ROWS: [Row; 7] = [
    ("single", single::one_at_a_time),
    ("burst", burst::against_the_others),
    ("fill", burst::into_exact_ranges),
    ("leases", crowded::leases),
    ("files", crowded::files),
    ("chain", chain::in_the_vm),
    ("size", size::on_disk),
];
/// These have no target, and run only when named.
const STUDIES: [Row; 3] = [
    ("multus", multus::within_its_limits),
    ("steps", single::steps),
    ("costs", costs::to_the_control_plane),
];
const UPSTREAM: [&str; 4] = ["sriov", "whereabouts", "rdma", "sbr"];
const CHART: &str = "target/upstream.svg";

fn choose(arguments: &[String]) -> Result<(PathBuf, Vec<Row>), String> {
    let (directory, names) = arguments
        .split_first()
        .ok_or("name the directory of upstream's executables")?;
    let directory = PathBuf::from(directory);
    let needed = [&UPSTREAM[..], &spiderpool::EXECUTABLES].concat();
    if let Some(missing) = needed.iter().find(|name| !directory.join(name).is_file()) {
        return Err(format!(
            "{} lacks {missing}: put upstream's {} there",
            directory.display(),
            needed.join(", ")
        ));
    }
    let all = [&ROWS[..], &STUDIES].concat();
    let row = |name: &String| {
        let known = Vec::from_iter(all.iter().map(|row| row.0)).join(", ");
        all.iter()
            .find(|row| row.0 == name)
            .copied()
            .ok_or(format!("there is no row '{name}': use {known}"))
    };
    Ok((
        directory,
        if names.is_empty() {
            ROWS.into()
        } else {
            names.iter().map(row).collect::<Result<_, _>>()?
        },
    ))
}

fn main() -> ExitCode {
    let (upstream, rows) = match choose(&Vec::from_iter(env::args().skip(1))) {
        Ok(chosen) => chosen,
        Err(mistake) => {
            eprintln!("error: {mistake}");
            return ExitCode::from(2);
        }
    };
    let bench = Bench {
        upstream,
        sandbox: Pod::create(),
    };
    if env::var_os("LAB_VM").is_some() {
        chain::stage(&bench);
        let kubeconfig = PathBuf::from(lab::require("KUBECONFIG", "the lab's API server"));
        let site = contender::Site::new(&bench, &kubeconfig);
        let samples = if rows[0].0 == "chain" {
            chain::as_the_guest(&bench, &site)
        } else {
            multus::as_the_guest(&site)
        };
        println!("{}", serde_json::json!(samples));
        return ExitCode::SUCCESS;
    }
    let load = fs::read_to_string("/proc/loadavg").unwrap();
    let (cores, load) = (
        thread::available_parallelism().unwrap(),
        load.split(' ').next().unwrap(),
    );
    println!("{cores} cores, with a load of {load} at the start.\n");
    let (mut panels, mut figures) = (Vec::new(), Vec::new());
    for (name, measure) in rows {
        let start = Instant::now();
        let (samples, targets) = measure(&bench);
        eprintln!("==> Row {name} took {:.0?}", start.elapsed());
        samples.iter().for_each(|samples| println!("{samples}"));
        panels.extend(samples);
        figures.extend(targets);
    }
    fs::create_dir_all(lab::repository("target")).unwrap();
    fs::write(lab::repository(CHART), chart::svg(&panels)).unwrap();
    eprintln!("==> The chart is in {CHART}");
    check_targets(&figures)
}
