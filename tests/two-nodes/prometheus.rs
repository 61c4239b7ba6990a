//! A real Prometheus, configured from the chart's PodMonitor and PrometheusRule as the Prometheus Operator would.

use std::fs;

use serde_json::{Value, json};
use support::{Process, lab, sh_json, try_sh, wait_until};
use tempfile::TempDir;

const URL: &str = "http://127.0.0.1:9090";

pub struct Prometheus {
    _server: Process,
    _files: TempDir,
}

impl Prometheus {
    pub fn start() -> Self {
        let files = tempfile::tempdir().unwrap();
        let spec = |kind: &str| {
            sh_json(&format!("kubectl -n railyard get {kind} railyard -o json"))["spec"].take()
        };
        let config = json!({
            "global": {"evaluation_interval": "5s"}, "rule_files": ["rules.json"],
            "scrape_configs": [scrape_config(&spec("podmonitor"))],
        });
        fs::write(
            files.path().join("rules.json"),
            spec("prometheusrule").to_string(),
        )
        .unwrap();
        fs::write(files.path().join("config.json"), config.to_string()).unwrap();
        let server = Process::contained(&format!(
            "cd {:?}; exec {:?} --config.file config.json --storage.tsdb.path data \
             --web.listen-address 127.0.0.1:9090 --log.level warn",
            files.path(),
            lab::server("bin/prometheus")
        ));
        wait_until("Prometheus is ready", || {
            try_sh(&format!("curl -fs {URL}/-/ready")).is_ok()
        });
        Self {
            _server: server,
            _files: files,
        }
    }

    /// The series of a query, which must be valid.
    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<Value> {
        let answer = sh_json(&format!(
            "curl -s {URL}/api/v1/query --data-urlencode 'query={query}'"
        ));
        answer["data"]["result"]
            .as_array()
            .unwrap_or_else(|| panic!("{query}: {answer}"))
            .clone()
    }

    /// Each alert that fires, as its name and its summary.
    pub fn alerts(&self) -> Vec<String> {
        let answer = sh_json(&format!("curl -s {URL}/api/v1/alerts"));
        let firing = answer["data"]["alerts"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|alert| alert["state"] == "firing");
        let describe = |alert: &Value| {
            [
                &alert["labels"]["alertname"],
                &alert["annotations"]["summary"],
            ]
            .map(|text| text.as_str().unwrap())
            .join(": ")
        };
        firing.map(describe).collect()
    }
}

fn scrape_config(monitor: &Value) -> Value {
    let (endpoint, selector) = (
        &monitor["podMetricsEndpoints"][0],
        &monitor["selector"]["matchExpressions"][0],
    );
    let values = Vec::from_iter(
        selector["values"]
            .as_array()
            .unwrap()
            .iter()
            .map(|value| value.as_str().unwrap()),
    );
    let mut steps = vec![
        json!({"action": "keep", "source_labels": [pod_label(selector["key"].as_str().unwrap())], "regex": values.join("|")}),
        json!({"action": "keep", "source_labels": ["__meta_kubernetes_pod_container_port_name"], "regex": endpoint["port"]}),
        json!({"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"}),
        json!({"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"}),
        json!({"source_labels": [pod_label(monitor["jobLabel"].as_str().unwrap())], "target_label": "job"}),
    ];
    let own = endpoint["relabelings"].as_array().unwrap().iter();
    steps.extend(own.map(|step| {
        json!({"action": step["action"], "source_labels": step["sourceLabels"], "target_label": step["targetLabel"]})
    }));
    let pods = sh_json("kubectl -n railyard get pods -o json");
    let targets = Vec::from_iter(pods["items"].as_array().unwrap().iter().map(target));
    json!({
        "job_name": "pod-monitor", "scrape_interval": endpoint["interval"], "honor_labels": endpoint["honorLabels"],
        "static_configs": targets, "relabel_configs": steps,
    })
}

fn pod_label(key: &str) -> String {
    format!(
        "__meta_kubernetes_pod_label_{}",
        key.replace(['.', '/', '-'], "_")
    )
}

/// Debian's Prometheus cannot discover pods, so this gives a pod the labels that discovery would.
fn target(pod: &Value) -> Value {
    let port = &pod["spec"]["containers"][0]["ports"][0];
    let mut labels = json!({
        "__meta_kubernetes_namespace": pod["metadata"]["namespace"], "__meta_kubernetes_pod_name": pod["metadata"]["name"],
        "__meta_kubernetes_pod_node_name": pod["spec"]["nodeName"], "__meta_kubernetes_pod_container_port_name": port["name"],
    });
    for (key, value) in pod["metadata"]["labels"].as_object().unwrap() {
        labels[pod_label(key)] = value.clone();
    }
    let address = format!(
        "{}:{}",
        pod["status"]["podIP"].as_str().unwrap(),
        port["containerPort"]
    );
    json!({"targets": [address], "labels": labels})
}
