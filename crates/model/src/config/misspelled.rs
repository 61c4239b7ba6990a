//! Refuses misspelled or misplaced top-level keys. Runtimes add keys of their own, so other unknown keys are accepted.

use anyhow::Result;
use serde_json::Value;

use super::key_meant;
use crate::ErrorKind;

/// What the specification, runtimes, Multus and upstream's tools put into any plugin's config.
pub const COMMON_KEYS: [&str; 12] = [
    "cniVersion",
    "name",
    "type",
    "ipam",
    "dns",
    "args",
    "capabilities",
    "runtimeConfig",
    "deviceID",
    "pciBusID",
    "master",
    "pkey",
];

/// The key among `known` of which `written` is a misspelling. The shorter a key, the less may differ.
fn misspelling_of(written: &str, known: &[&'static str]) -> Option<&'static str> {
    let plain = |key: &str| key.replace(['_', '-'], "").to_lowercase();
    known.iter().copied().find(|known| {
        let max_edits = known.len() / 5;
        written.len() <= 2 * known.len()
            && strsim::osa_distance(&plain(written), &plain(known)) <= max_edits.min(2)
    })
}

pub fn refuse(config: &Value, known: &[&'static str], misplaced: &[&str]) -> Result<()> {
    let is_among =
        |key: &str, keys: &[&str]| keys.iter().any(|known| known.eq_ignore_ascii_case(key));
    for (key, value) in config.as_object().into_iter().flatten() {
        // JSON has no comments, so people switch a key off with a first letter such as `_`.
        let is_off = value.is_null() || !key.starts_with(char::is_alphabetic);
        if is_off || is_among(key, known) || is_among(key, &COMMON_KEYS) {
            continue;
        }
        let remedy = if is_among(key, misplaced) {
            "move it into ipam".to_owned()
        } else if let Some(meant) = key_meant(key, known).or_else(|| misspelling_of(key, known)) {
            format!("did you mean {meant}?")
        } else {
            continue;
        };
        return Err(
            ErrorKind::InvalidConfig.error(format_args!("{key} is not a known key: {remedy}"))
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::Config;

    #[test]
    fn only_a_key_that_was_surely_meant_is_refused() {
        let refusal = |key: &str| {
            let config =
                Config::parse(format!(r#"{{"{key}": 1}}"#).as_bytes(), "the config").unwrap();
            let known = ["vlan", "guid", "link_state", "remotePrefixes"];
            config
                .refuse_mistaken_keys(&known, &["exclude"])
                .err()
                .map(|error| error.to_string())
        };
        let mistakes = [
            ("vlanId", "vlan?"),
            ("linkState", "link_state?"),
            ("remotePrefix", "remotePrefixes?"),
            ("Exclude", "ipam"),
        ];
        for (key, remedy) in mistakes {
            assert!(
                refusal(key)
                    .is_some_and(|message| message.starts_with(key) && message.ends_with(remedy)),
                "{key}"
            );
        }
        for key in [
            "VLAN",
            "_vlan",
            "uuid",
            "prevResult",
            "cni.dev/valid-attachments",
            "deviceID",
            "comment",
        ] {
            assert_eq!(refusal(key), None);
        }
    }
}
