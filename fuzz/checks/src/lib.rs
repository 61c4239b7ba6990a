//! What must hold of every parser, whatever its input. `fuzz/run` gives each `check` to libFuzzer, and a unit test runs
//! it on its seeds.
//!
//! A `check` panics if a property is broken, and otherwise says whether the parser accepted the input.
#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

pub mod arguments;
pub mod caches;
pub mod configs;
pub mod defaults;
pub mod frames;
pub mod nri;
pub mod ranges;
pub mod rdma;
pub mod records;
pub mod resources;
pub mod results;

use std::path::{Component, Path};

use anyhow::Result;
use model::ErrorKind;

/// Bad input is never the plugin's own fault, so its error has a code.
fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome
        .inspect_err(|error| {
            assert_ne!(
                ErrorKind::from_error(error),
                ErrorKind::Internal,
                "{error:#}"
            )
        })
        .ok()
}

/// For a name that becomes part of a path.
fn assert_stays_in_its_directory(name: &str) {
    let parts: Vec<Component<'_>> = Path::new(name).components().collect();
    assert!(
        matches!(parts[..], [Component::Normal(only)] if only == name) && !name.contains('\0'),
        "{name:?}"
    );
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    type Check = fn(&[u8]) -> bool;

    const TARGETS: [(&str, Check); 11] = [
        ("arguments", arguments::check),
        ("caches", caches::check),
        ("configs", configs::check),
        ("defaults", defaults::check),
        ("frames", frames::check),
        ("nri", nri::check),
        ("ranges", ranges::check),
        ("rdma", rdma::check),
        ("records", records::check),
        ("resources", resources::check),
        ("results", results::check),
    ];

    /// A seed that is refused would keep the fuzzer from the code behind the parser.
    #[test]
    fn every_seed_is_accepted_unless_its_name_says_otherwise_and_holds_up_when_cut_short() {
        let fuzz = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        assert_eq!(
            fs::read_dir(fuzz.join("targets")).unwrap().count(),
            TARGETS.len()
        );
        for (target, check) in TARGETS {
            for seed in fs::read_dir(fuzz.join("seeds").join(target))
                .unwrap()
                .map(Result::unwrap)
            {
                let (input, is_bad) = (
                    fs::read(seed.path()).unwrap(),
                    seed.file_name().to_str().unwrap().starts_with("bad-"),
                );
                assert_eq!(check(&input), !is_bad, "{}", seed.path().display());
                (0..input.len())
                    .step_by(7)
                    .for_each(|length| _ = check(&input[..length]));
            }
        }
    }
}
