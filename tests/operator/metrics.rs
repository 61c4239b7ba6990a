//! The node's log of calls, and the metrics and events that the agent makes of it.

use std::fs;
use std::io::Write;

use k8s_openapi::api::events::v1::Event;
use kube::Api;
use kube::api::ListParams;
use serde_json::{Value, json};
use support::operator::Deployment;
use support::{Pod, wait_until};

use crate::network;

fn reasons_for(deployment: &Deployment, pod: &Pod) -> Vec<(String, String)> {
    let events: Api<Event> = Api::namespaced(deployment.cluster.client.clone(), "default");
    let about_pod = ListParams::default().fields(&format!("regarding.uid={}", pod.uid));
    let events = deployment
        .cluster
        .block_on(events.list(&about_pod))
        .unwrap();
    events
        .into_iter()
        .map(|event| (event.reason.unwrap(), event.note.unwrap()))
        .collect()
}

#[test]
fn every_add_and_del_is_logged_counted_and_timed() {
    let (deployment, pod) = (Deployment::installed(), Pod::create());
    let agent = deployment.start_agent("");
    let ipam = deployment
        .plugin("ipam-whereabouts-rs", &network("10.1.0.7-10.1.0.7/24"))
        .pod(&pod);
    ipam.add().ok();
    ipam.del().ok();
    ipam.del().ok();
    deployment
        .plugin("cni-sbr", &network("10.1.0.0/24"))
        .pod(&pod)
        .add()
        .refused(7, &[]);

    let log = fs::read_to_string(cni::call_log::PATH).unwrap();
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(
        lines
            .iter()
            .map(|line| line["verb"].as_str().unwrap())
            .collect::<Vec<_>>(),
        ["ADD", "DEL", "DEL", "ADD"]
    );
    assert_eq!(
        (&lines[0]["pod"]["name"], &lines[0]["addresses"]),
        (&json!(pod.name), &json!(["10.1.0.7/24"]))
    );
    assert!(lines[3]["error"].as_str().unwrap().contains("prevResult"));

    let failures = r#"railyard_calls_total{plugin="cni-sbr",verb="ADD",code="7"}"#;
    wait_until("the agent has read the log", || {
        agent.metric(failures) == Some(1.0)
    });
    assert_eq!(
        agent.metric(r#"railyard_calls_total{plugin="ipam-whereabouts-rs",verb="DEL",code="0"}"#),
        Some(2.0)
    );
    let seconds = agent
        .metric(r#"railyard_call_duration_seconds_sum{plugin="ipam-whereabouts-rs",verb="ADD"}"#);
    assert!((seconds.unwrap() - lines[0]["seconds"].as_f64().unwrap()).abs() < 1e-6);
    assert_eq!(agent.get("/other").0, 404);
}

#[test]
fn exhaustion_and_a_conflict_become_events_of_their_pods() {
    let deployment = Deployment::installed();
    let _agent = deployment.start_agent("");
    let (holder, late, other_pod) = (Pod::create(), Pod::create(), Pod::create());
    let ipam = deployment.plugin("ipam-whereabouts-rs", &network("10.1.0.7-10.1.0.7/24"));
    ipam.clone().pod(&holder).add().ok();
    ipam.clone().pod(&late).add().refused(110, &[]);
    ipam.pod(&other_pod)
        .with("runtimeConfig", json!({"ips": ["10.1.0.7/24"]}))
        .add()
        .refused(111, &[]);

    for (pod, reason, part) in [
        (&late, "AddressesExhausted", "10.1.0."),
        (&other_pod, "AddressConflict", &holder.name),
    ] {
        wait_until("the event is posted", || {
            !reasons_for(&deployment, pod).is_empty()
        });
        let events = reasons_for(&deployment, pod);
        assert!(
            matches!(&events[..], [(found, note)] if found == reason && note.contains(part)),
            "{events:?}"
        );
    }
    assert_eq!(reasons_for(&deployment, &holder), []);
}

#[test]
fn a_log_that_hangs_holds_no_call_up() {
    let (deployment, pod) = (Deployment::installed(), Pod::create());
    support::sh(&format!("mkfifo {}", cni::call_log::PATH));
    deployment
        .plugin("ipam-whereabouts-rs", &network("10.1.0.0/24"))
        .pod(&pod)
        .add()
        .ok();
}

#[test]
fn a_client_that_never_sends_its_body_neither_ends_nor_stalls_the_agent() {
    let deployment = Deployment::installed();
    let agent = deployment.start_agent("");
    let _slow_clients = [
        "Content-Length: 999999999999999\r\n\r\n",
        "Content-Length: 2000\r\n\r\n",
        "Hos",
    ]
    .map(|rest| {
        let mut connection = agent.connect();
        write!(connection, "GET /healthz HTTP/1.1\r\n{rest}").unwrap();
        connection
    });
    assert_eq!(agent.get("/healthz"), (200, "ok\n".into()));
}
