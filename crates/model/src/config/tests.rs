use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::*;
use crate::ErrorKind;
use crate::Route;

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Sample {
    #[serde(rename = "vlanQoS")]
    qos: Option<u8>,
    mac: Option<String>,
    trust: Option<Switch>,
    routes: Vec<Route>,
    labels: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Switch {
    On,
    Off,
}

fn decode(text: &str) -> Result<Sample> {
    Config::parse(text.as_bytes(), "stdin")?.decode()
}

fn refusal(text: &str) -> (ErrorKind, String) {
    let error = decode(text).unwrap_err();
    (ErrorKind::from_error(&error), error.to_string())
}

#[test]
fn keys_and_enum_values_match_in_any_case_and_the_last_key_counts() {
    let sample = decode(r#"{"vlanQoS": 1, "VLANQOS": 2, "Trust": "ON", "other": [1]}"#).unwrap();
    assert_eq!((sample.qos, sample.trust), (Some(2), Some(Switch::On)));
}

#[test]
fn keys_of_maps_keep_their_case_and_their_empty_values() {
    let labels = decode(r#"{"labels": {"Rack": "", "rack": "b"}}"#)
        .unwrap()
        .labels;
    assert_eq!(
        labels,
        BTreeMap::from([("Rack".into(), String::new()), ("rack".into(), "b".into())])
    );
}

#[test]
fn null_and_empty_text_are_absent() {
    assert_eq!(
        decode(r#"{"vlanQoS": null, "routes": null, "mac": "", "trust": ""}"#).unwrap(),
        Sample::default()
    );
    assert_eq!(
        decode(r#"{"routes": [null, {"dst": "10.0.0.0/8", "gw": ""}]}"#)
            .unwrap()
            .routes[0]
            .gw,
        None
    );
}

#[test]
fn a_number_with_a_zero_fraction_is_whole() {
    assert_eq!(decode(r#"{"vlanQoS": 3.0}"#).unwrap().qos, Some(3));
}

#[test]
fn a_bad_value_is_named_with_its_key_and_remedy() {
    for (config, message) in [
        (
            r#"{"vlanQos": "3"}"#,
            r#"vlanQos is "3": write a whole number from 0 to 255, without quotes"#,
        ),
        (
            r#"{"vlanQoS": ""}"#,
            r#"vlanQoS is "": write a whole number from 0 to 255, without quotes"#,
        ),
        (
            r#"{"vlanQoS": 1.5}"#,
            "vlanQoS is 1.5: write a whole number from 0 to 255",
        ),
        (r#"{"trust": true}"#, "trust is true: use one of on, off"),
        (r#"{"routes": {}}"#, "routes is {}: write a list, in [ ]"),
        (
            r#"{"routes": [{"dst": ""}]}"#,
            "routes[0].dst is missing: add it",
        ),
        (
            r#"{"routes": [{"dst": "10.0.0.0/8", "gw": "x"}]}"#,
            r#"routes[0].gw is "x": write an IP address, such as 192.168.8.30 or fd00:8::1"#,
        ),
    ] {
        assert_eq!(
            refusal(config),
            (ErrorKind::InvalidConfig, message.to_owned())
        );
    }
}

#[test]
fn what_is_not_an_object_is_undecodable() {
    for text in ["", "{", "[]", "null", &"[".repeat(100_000)] {
        assert_eq!(refusal(text).0, ErrorKind::Undecodable);
    }
}

#[test]
fn a_strict_section_names_the_nearest_key_at_any_depth() {
    let config = Config(json!({"IPAM": {"routes": [{"dst": "10.0.0.0/8", "priorty": 1}]}}));
    let error = config
        .section::<Sample>("ipam", UnknownKeys::Refuse)
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "ipam.routes[0].priorty is not a known key: did you mean priority?"
    );
    assert_eq!(
        config
            .section::<Sample>("ipam", UnknownKeys::Ignore)
            .unwrap()
            .unwrap()
            .routes
            .len(),
        1
    );
}

#[test]
fn a_long_value_is_cut_short() {
    assert!(
        refusal(&json!({"vlanQoS": "é".repeat(10_000)}).to_string())
            .1
            .len()
            < 300
    );
}
