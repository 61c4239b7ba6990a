//! The device config.

use std::collections::BTreeSet;
use std::path::Path;

use crate::assert_stays_in_its_directory;

// All of `railyard` would take the fuzzer long to build.
#[allow(dead_code, unused_imports, reason = "only the parser is used here")]
#[path = "../../../railyard/src/resources/config/mod.rs"]
mod config;

/// The input is the file of `--device-config`.
pub fn check(input: &[u8]) -> bool {
    let parsed = str::from_utf8(input)
        .map(|text| config::DeviceConfig::parse(text, Path::new("devices.json")));
    let Ok(Ok(config)) = parsed else { return false };
    let listed = config.listed.iter().map(|(name, _)| name);
    let mut seen = BTreeSet::new();
    for name in listed.chain(config.shared.iter().map(|shared| &shared.name)) {
        let (prefix, own) = name.as_str().split_once('/').unwrap();
        [prefix, own]
            .into_iter()
            .for_each(assert_stays_in_its_directory);
        assert!(seen.insert(name), "{name} is offered twice");
    }
    assert!(
        config
            .shared
            .iter()
            .all(|shared| (1..=config::MAX_USERS).contains(&shared.users))
    );
    true
}
