//! The configs that are not networks: a device config, and the IPAM's flat file.

use std::path::Path;

use serde_json::Value;

use super::chain::keys_of;
use crate::report::finding::{Finding, Topic};
use crate::resources::config::DeviceConfig;

const NETWORK_KEYS: [&str; 5] = ["kind", "cniVersion", "type", "plugins", "ipam"];
const DEVICE_KEYS: [&str; 5] = [
    "resourceList",
    "configList",
    "nameBy",
    "resourcePrefix",
    "cdi",
];

/// Whether the key is one of the IPAM's, and no plugin's.
pub fn is_ipam_key(key: &str) -> bool {
    let schema = addresses::config::schema();
    key != "name"
        && keys_of(&schema.as_value()["properties"]).any(|known| known.eq_ignore_ascii_case(key))
}

/// None if the object is neither a device config nor a flat file.
pub fn check(name: &str, object: &Value) -> Option<Vec<Finding>> {
    let has_one_of = |known: &[&str]| {
        keys_of(object).any(|key| known.iter().any(|known| known.eq_ignore_ascii_case(key)))
    };
    if has_one_of(&NETWORK_KEYS) {
        None
    } else if has_one_of(&DEVICE_KEYS) {
        Some(device_config(name, object))
    } else {
        keys_of(object)
            .take(64)
            .any(|key| is_ipam_key(key))
            .then(|| flat_file(name, object))
    }
}

fn device_config(name: &str, object: &Value) -> Vec<Finding> {
    let topic = Topic::new(name, "device config");
    let config = match DeviceConfig::parse(&object.to_string(), Path::new(name)) {
        Ok(config) => config,
        Err(error) => {
            return vec![topic.fault(error, "correct it: as it is, the agent does not take it")];
        }
    };
    let refused = config
        .refused
        .iter()
        .map(|entry| topic.fault(&entry.why, "correct it: that entry is left out"));
    let ignored = config
        .ignored
        .iter()
        .map(|mistake| topic.warning(mistake, "correct it: it is ignored"));
    let served = topic.ok(format!(
        "the agent takes it, with {} listed resources",
        config.listed.len() + config.shared.len()
    ));
    refused.chain(ignored).chain([served]).collect()
}

fn flat_file(name: &str, object: &Value) -> Vec<Finding> {
    const FAILS: &str = "correct it: as it is, every ADD that reads this file fails";
    let topic = Topic::new(name, "flat file");
    match addresses::config::validate_flat_file(object) {
        Err(error) => vec![topic.fault(error, FAILS)],
        Ok(unknown) if unknown.is_empty() => vec![topic.ok("the IPAM takes it")],
        Ok(unknown) if Path::new(name).ends_with("whereabouts.conf") => unknown
            .iter()
            .map(|key| topic.warning(key, "correct it: under the name whereabouts it is ignored"))
            .collect(),
        Ok(unknown) => unknown.iter().map(|key| topic.fault(key, FAILS)).collect(),
    }
}
