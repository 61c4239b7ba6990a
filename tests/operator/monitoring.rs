//! The chart's alert rules and its other objects for monitoring. The `two-nodes` suite runs them in a real Prometheus.

use std::fs;

use serde_json::{Value, json};
use support::{lab, sh};

use crate::chart::{agents_pod, made_with};
use crate::manual::anchors;

fn of_kind(objects: &[Value], kind: &str) -> Option<Value> {
    objects
        .iter()
        .find(|object| object["kind"] == kind)
        .cloned()
}

#[test]
fn each_alert_fires_on_its_own_fault_and_links_to_a_runbook_that_exists() {
    let objects = made_with(
        "--set monitoring.enabled=true --set monitoring.docsUrl=https://example.com/manual/",
    );
    let (rules, directory) = (
        of_kind(&objects, "PrometheusRule").unwrap()["spec"].take(),
        tempfile::tempdir().unwrap(),
    );
    let cases = fs::read_to_string(lab::repository("tests/operator/alerts.yaml")).unwrap();
    fs::write(directory.path().join("rules.json"), rules.to_string()).unwrap();
    fs::write(directory.path().join("alerts.yaml"), &cases).unwrap();
    let promtool = lab::server("bin/promtool");
    sh(&format!(
        "cd {:?}; {promtool:?} check rules --lint-fatal rules.json; {promtool:?} test rules alerts.yaml",
        directory.path()
    ));

    let groups = rules["groups"].as_array().unwrap().iter();
    for rule in groups.flat_map(|group| group["rules"].as_array().unwrap()) {
        let (name, link) = (
            rule["alert"].as_str().unwrap(),
            rule["annotations"]["runbook_url"].as_str().unwrap(),
        );
        assert!(cases.contains(name), "alerts.yaml does not test {name}");
        let (page, heading) = link
            .strip_prefix("https://example.com/manual/")
            .unwrap()
            .split_once('#')
            .unwrap();
        assert!(
            anchors(&lab::repository(&format!("docs/{page}"))).contains(&heading.into()),
            "{link}"
        );
    }
}

#[test]
fn monitoring_is_off_until_asked_for_and_the_probes_are_on_even_without_their_value() {
    assert_eq!(
        of_kind(&made_with("--set monitoring=null"), "PodMonitor"),
        None
    );
    let objects = made_with("--set monitoring.enabled=true --set monitoring.labels.release=7");
    assert_eq!(
        of_kind(&objects, "PodMonitor").unwrap()["metadata"]["labels"],
        json!({"release": "7"})
    );
    let dashboard = objects
        .iter()
        .find(|object| object["metadata"]["name"] == "railyard-dashboard")
        .unwrap();
    let shipped: Value =
        serde_json::from_str(dashboard["data"]["railyard.json"].as_str().unwrap()).unwrap();
    assert_eq!(
        shipped,
        lab::json_file("deploy/chart/monitoring/dashboard.json")
    );

    for (options, is_off) in [
        ("", false),
        ("--set railProbe=null", false),
        ("--set railProbe=false", true),
    ] {
        let arguments = agents_pod(&made_with(options))["containers"][0]["args"].to_string();
        assert_eq!(arguments.contains("--no-rail-probe"), is_off, "{options}");
    }
}
