//! What the benchmarks share: timing, medians and spread, and figures beside their targets, as Markdown tables.
#![allow(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::fmt::{self, Display};
use std::fs;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The milliseconds that `work` took, and its outcome.
pub fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let outcome = work();
    (start.elapsed().as_secs_f64() * 1e3, outcome)
}

/// The most KiB that a living process has had resident.
pub fn peak_kib(process: impl Display) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status
        .split_once("VmHWM:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// The value that this many of a hundred lie below.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent / 100).min(sorted.len() - 1)]
}

/// A number with at least three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0]
        .into_iter()
        .filter(|&bound| value.abs() < bound)
        .count();
    format!("{value:.decimals$}")
}

/// Repeated measurements of several things in one unit.
#[derive(Debug, Serialize, Deserialize)]
pub struct Samples {
    /// What was measured, and in which unit.
    pub title: String,
    series: Vec<(String, Vec<f64>)>,
}

impl Samples {
    /// None yet.
    pub fn new(title: &str) -> Self {
        Self {
            title: title.into(),
            series: Vec::new(),
        }
    }

    /// Adds one measurement.
    pub fn note(&mut self, name: &str, value: f64) {
        match self.series.iter_mut().find(|(known, _)| known == name) {
            Some((_, values)) => values.push(value),
            None => self.series.push((name.into(), vec![value])),
        }
    }

    /// The median of one thing.
    pub fn median(&self, name: &str) -> f64 {
        self.percentile(name, 50)
    }

    /// A [`percentile`] of one thing.
    pub fn percentile(&self, name: &str, percent: usize) -> f64 {
        percentile(
            &self
                .series
                .iter()
                .find(|(known, _)| known == name)
                .unwrap()
                .1,
            percent,
        )
    }

    /// The ratio of two medians.
    pub fn ratio(&self, name: &str, other: &str) -> f64 {
        self.median(name) / self.median(other)
    }

    /// Each thing's name, number of measurements and quartiles, in the order in which they were first noted.
    pub fn quartiles(&self) -> impl Iterator<Item = (&str, usize, [f64; 3])> {
        let of = |values| [25, 50, 75].map(|percent| percentile(values, percent));
        self.series
            .iter()
            .map(move |(name, values)| (name.as_str(), values.len(), of(values)))
    }
}

impl Display for Samples {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            formatter,
            "| {} | Median | Quartiles | Samples |\n|---|---|---|---|",
            self.title
        )?;
        self.quartiles().try_for_each(|(name, count, quartiles)| {
            let [low, median, high] = quartiles.map(rounded);
            writeln!(
                formatter,
                "| {name} | {median} | {low} to {high} | {count} |"
            )
        })
    }
}

/// A result and its target.
#[derive(Debug)]
pub struct Figure {
    what: String,
    value: f64,
    target: String,
    is_met: bool,
}

impl Figure {
    /// A figure that must reach `least`.
    pub fn at_least(what: &str, value: f64, least: f64) -> Self {
        Self {
            what: what.into(),
            value,
            target: format!("at least {least}"),
            is_met: value >= least,
        }
    }

    /// A figure that must not exceed `most`.
    pub fn at_most(what: &str, value: f64, most: f64) -> Self {
        Self {
            what: what.into(),
            value,
            target: format!("at most {most}"),
            is_met: value <= most,
        }
    }
}

/// Prints each figure beside its target, and fails if one is missed.
pub fn check_targets(figures: &[Figure]) -> ExitCode {
    println!("| Measure | Result | Target | |\n|---|---|---|---|");
    for Figure {
        what,
        value,
        target,
        is_met,
    } in figures
    {
        println!(
            "| {what} | {} | {target} | {} |",
            rounded(*value),
            if *is_met { "met" } else { "**missed**" }
        );
    }
    ExitCode::from(u8::from(!figures.iter().all(|figure| figure.is_met)))
}

/// The percent of a core that a process takes over the agent's usual interval.
pub fn idle_percent(process: u32) -> f64 {
    const SECONDS: u32 = 20;
    let hundredths = || {
        let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
        stat.split(' ')
            .skip(13)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum::<f64>()
    };
    let before = hundredths();
    std::thread::sleep(Duration::from_secs(SECONDS.into()));
    (hundredths() - before) / f64::from(SECONDS)
}
