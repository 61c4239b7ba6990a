use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::config::*;

fn parse(text: &str) -> Result<DeviceConfig> {
    DeviceConfig::parse(text, Path::new("/etc/devices.json"))
}

fn names(text: &str) -> Vec<String> {
    let DeviceConfig { listed, shared, .. } = parse(text).unwrap();
    listed
        .iter()
        .map(|(name, _)| name)
        .chain(shared.iter().map(|shared| &shared.name))
        .map(ToString::to_string)
        .collect()
}

#[test]
fn each_list_keeps_its_upstreams_prefix_unless_the_config_names_one() {
    let lists = r#""resourceList": [{"resourceName": "a", "selectors": {}},
                                    {"resourceName": "b", "resourcePrefix": "nvidia.com", "selectors": [{}]}],
        "periodicUpdateInterval": 300,
        "configList": [{"resourceName": "hca_shared_devices_a", "rdmaHcaMax": 1000, "devices": ["ib0"]}]"#;
    assert_eq!(
        names(&format!("{{{lists}}}")),
        ["intel.com/a", "nvidia.com/b", "rdma/hca_shared_devices_a"]
    );
    let own = names(&format!(r#"{{"resourcePrefix": "x.org", {lists}}}"#));
    assert_eq!(
        own,
        ["x.org/a", "nvidia.com/b", "x.org/hca_shared_devices_a"]
    );
}

#[test]
fn vfs_are_named_by_their_pf_only_while_no_list_says_otherwise() {
    let name_by = |text| parse(text).unwrap().name_by.map(|(_, name_by)| name_by);
    assert_eq!(name_by("{}"), Some(NameBy::Pf));
    assert_eq!(name_by(r#"{"resourceList": []}"#), None);
    assert_eq!(name_by(r#"{"configList": []}"#), None);
    assert_eq!(
        name_by(r#"{"resourceList": [], "NAMEBY": "ToR"}"#),
        Some(NameBy::Tor)
    );
}

#[test]
fn what_the_sriov_operator_writes_is_read() {
    let text = "{\"resourceList\":[{\"resourceName\":\"rail\",\"resourcePrefix\":\"\",\r\n\"Selectors\":{\"vendors\":\
        [\"15B3\"],\"pfNames\":[\"ens1#0-3\"],\"IsRdma\":true,\"NeedVhostNet\":false},\"SelectorObjs\":null}]}";
    assert_eq!(names(text), ["intel.com/rail"]);
    assert!(parse(text).unwrap().listed[0].1.selectors[0].is_rdma);
}

#[test]
fn a_mistake_is_named_by_file_key_value_and_remedy() {
    let listed = |keys: &str| format!(r#"{{"resourceList": [{{"resourceName": "a", {keys}}}]}}"#);
    let selector = |keys: &str| listed(&format!(r#""selectors": {{{keys}}}"#));
    let shared = |keys: &str| format!(r#"{{"configList": [{{"resourceName": "a", {keys}}}]}}"#);
    let many: Vec<Value> = (0..257)
        .map(|n| json!({"resourceName": n.to_string(), "selectors": {}}))
        .collect();
    for (text, expected) in [
        (String::new(), "is not a JSON object"),
        (
            r#"{"nameBy": "rack"}"#.into(),
            r#"nameBy is "rack": use one of pf, tor, gpu"#,
        ),
        (
            r#"{"resourcePrefix": "Example.com"}"#.into(),
            r#"resourcePrefix is "Example.com": write a domain"#,
        ),
        (
            r#"{"resourcePrefix": "node.kubernetes.io"}"#.into(),
            "Kubernetes keeps that",
        ),
        (
            r#"{"resourceList": [{"resourceName": "../a", "selectors": {}}]}"#.into(),
            r#"resourceName is "../a": write"#,
        ),
        (
            listed(r#""deviceType": "netDevice""#),
            "resourceList[0].selectors is missing",
        ),
        (
            listed(r#""selectors": []"#),
            "resourceList[0].selectors is []",
        ),
        (
            r#"{"resourceLst": []}"#.into(),
            "did you mean resourceList?",
        ),
        (
            selector(r#""pfName": ["ens1"]"#),
            "selectors[0].pfName is not a known key: did you mean pfNames?",
        ),
        (
            selector(r#""pfNames": ["ens1#3-1"]"#),
            r##"pfNames[0] is "ens1#3-1": after # write"##,
        ),
        (
            selector(r#""rootDevices": ["ens1"]"#),
            r#"rootDevices[0] is "ens1": write a PCI address"#,
        ),
        (
            selector(r#""vendors": ["mellanox"]"#),
            r#"vendors[0] is "mellanox": write up to four hex digits"#,
        ),
        (
            selector(r#""isRdma": true, "vdpaType": "vhost""#),
            "both isRdma and vdpaType",
        ),
        (
            selector(r#""ddpProfiles": ["GTP"]"#),
            "name the PFs that have the profile",
        ),
        (
            shared(r#""rdmaHcaMax": "9", "devices": ["ib0"]"#),
            r#"rdmaHcaMax is "9": write a whole number from 1 to 10000"#,
        ),
        (
            shared(r#""rdmaHcaMax": 1, "selectors": {"pfNames": ["ib0"]}"#),
            "did you mean ifNames?",
        ),
        (
            shared(r#""rdmaHcaMax": 1, "selectors": {"ifNames": []}"#),
            "configList[0].selectors is empty",
        ),
        (
            shared(r#""rdmaHcaMax": 1, "devices": ["a"], "selectors": {"ifNames": ["b"]}"#),
            "both devices and selectors",
        ),
        (
            json!({"resourceList": many}).to_string(),
            "have 257 entries",
        ),
    ] {
        let message = format!("{:#}", parse(&text).unwrap_err());
        assert!(
            message.starts_with(r#"in "/etc/devices.json": "#) && message.contains(expected),
            "{message}"
        );
    }
}

#[test]
fn what_upstream_ignores_is_served_with_a_warning() {
    let listed = |keys: &str| {
        format!(r#"{{"resourceList": [{{"resourceName": "a", {keys}, "selectors": {{}}}}]}}"#)
    };
    let shared = |users: u32| {
        format!(
            r#"{{"configList": [{{"resourceName": "a", "rdmaHcaMax": {users}, "devices": ["ib0"]}}]}}"#
        )
    };
    for (text, expected) in [
        (
            listed(r#""isRdma": true"#),
            "resourceList[0].isRdma is not a known key: move it into selectors",
        ),
        (
            listed(r#""vendorHealthCheck": true"#),
            "resourceList[0].vendorHealthCheck is not a known key: remove it",
        ),
        (
            listed(r#""cdi": true"#).replacen('{', r#"{"comment": "x", "#, 1),
            "comment is not a known key",
        ),
        (shared(1_000_000), "of which 10000 are offered"),
    ] {
        let warnings: Vec<String> = parse(&text).unwrap().warnings().collect();
        assert!(
            names(&text).len() == 1 && warnings[0].contains(expected),
            "{warnings:?}"
        );
    }
    let config = parse(&shared(1024)).unwrap();
    assert_eq!(
        (config.shared[0].users, config.warnings().count()),
        (1024, 0)
    );
}

#[test]
fn a_bad_entry_costs_only_itself() {
    let entry = |name: &str, key: &str| json!({"resourceName": name, "selectors": {key: ["ens1"]}});
    let entries = [
        entry("a", "pfNames"),
        entry("b", "pfName"),
        entry("a", "drivers"),
        json!(7),
        entry("c", "pfNames"),
    ];
    let text = json!({"resourceList": entries, "configList": [{"resourceName": "d"}]}).to_string();
    assert_eq!(names(&text), ["intel.com/a", "intel.com/c"]);
    let warnings: Vec<String> = parse(&text).unwrap().warnings().collect();
    let expected = [
        "did you mean pfNames?",
        r#""intel.com/a" twice"#,
        "resourceList[3] is 7",
        "rdmaHcaMax is missing",
    ];
    assert!(
        warnings.len() == 4
            && warnings
                .iter()
                .zip(expected)
                .all(|(warning, part)| warning.contains(part)),
        "{warnings:?}"
    );
}

#[test]
fn any_link_or_tor_gives_a_name_that_kubernetes_takes() {
    let like = |text: &str| Name::nearest_to(text).map(|name| name.0);
    assert_eq!(like("ens1f0np0").unwrap(), "ens1f0np0");
    assert_eq!(like("10.1.0.0/24").unwrap(), "10.1.0.0_24");
    assert_eq!(like("../Leaf 7 (é)").unwrap(), "Leaf_7");
    assert_eq!(
        like(&format!("{}-b", "a".repeat(62))).unwrap(),
        "a".repeat(62)
    );
    assert_eq!(like("--"), None);
}
