//! The chart's dashboard and alerts, on what Prometheus has scraped from the lab.

use serde_json::Value;
use support::{sh, wait_until};

use crate::prometheus::Prometheus;
use crate::site::PORTS;

/// The queries of one panel, as Grafana sends them.
pub fn queries_of(is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let dashboard = sh(
        r"kubectl -n railyard get configmaps -l grafana_dashboard=1 -o 'jsonpath={.items[0].data.railyard\.json}'",
    );
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let panels = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|panel| is_wanted(panel["title"].as_str().unwrap()));
    let queries = panels
        .flat_map(|panel| panel["targets"].as_array().unwrap())
        .map(|target| target["expr"].as_str().unwrap());
    let queries = Vec::from_iter(queries.map(|query| {
        query
            .replace("$node", ".*")
            .replace("$__rate_interval", "15m")
    }));
    assert!(!queries.is_empty());
    queries
}

/// `faults` runs the query of this panel, which is empty in a healthy fabric.
pub const FAULTS_PANEL: &str = "Ports that need attention";

pub fn every_query_of_the_dashboard_has_data(prometheus: &Prometheus) {
    for query in queries_of(|title| title != FAULTS_PANEL) {
        wait_until(&format!("{query} has data"), || {
            !prometheus.query(&query).is_empty()
        });
    }
    let values = |title: &str| {
        let series = queries_of(|own| own == title)
            .into_iter()
            .flat_map(|query| prometheus.query(&query));
        Vec::from_iter(
            series.map(|series| series["value"][1].as_str().unwrap().parse::<f64>().unwrap()),
        )
    };
    wait_until("the map is green", || {
        values("Nodes by rails") == [0.0; PORTS]
    });
    assert_eq!(values("Range use").len(), 4);
    wait_until(
        "both interfaces of both pods have sent and received",
        || {
            values("RDMA traffic of each pod")
                .iter()
                .filter(|rate| **rate > 0.0)
                .count()
                == 8
        },
    );
}

/// The light nodes have no kubelet, but an alert on that would first be pending for 15 minutes.
pub fn no_alert_fires(prometheus: &Prometheus) {
    assert_eq!(prometheus.query("up == 1").len(), 8 + 1);
    let of_fabric = prometheus.query(
        r#"ALERTS{alertname=~"Railyard(Port|Leaf|Probes|Agent|Controller|Range|Address|Token).*"}"#,
    );
    assert_eq!(of_fabric, [] as [Value; 0]);
}
