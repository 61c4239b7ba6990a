//! Eight agents in namespaces, on bridges that run `lldpd`: the cabling that they learn, and the faults that they find.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod cabling;
mod false_alarms;
mod faults;
mod switch_names;

use serde_json::Value;
use support::sh;

/// The messages of the findings in a report of `railyard fabric`.
fn messages(report: &Value) -> Vec<&str> {
    let findings = report["findings"].as_array().unwrap();
    findings
        .iter()
        .map(|finding| finding["message"].as_str().unwrap())
        .collect()
}

/// Each event of the Nodes, as its reason and its message.
fn events() -> String {
    sh(
        r#"kubectl get events -n default -o jsonpath='{range .items[*]}{.reason}: {.message}{"\n"}{end}'"#,
    )
}

fn label(node: &str, key: &str) -> Value {
    support::sh_json(&format!("kubectl get node {node} -o json"))["metadata"]["labels"][key].take()
}
