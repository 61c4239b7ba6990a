//! A device config that changes, or is bad.

use std::fs;

use serde_json::json;
use support::operator::Deployment;
use support::{Daemon, sh, wait_until};

use super::two_rails;

const QUICK: &str = "--interval 100ms";

fn healthy(agent: &Daemon, resource: &str) -> Option<f64> {
    agent.metric(&format!(
        r#"railyard_resource_devices{{resource="{resource}",health="healthy"}}"#
    ))
}

fn wait_for_complaint(agent: &Daemon, parts: &[&str]) {
    wait_until("the agent complains", || {
        parts
            .iter()
            .all(|part| agent.get("/readyz").1.contains(part))
    });
}

#[test]
fn a_bad_config_is_named_and_the_last_good_one_is_served_even_after_a_restart() {
    let (deployment, (tree, [a, _])) = (Deployment::installed(), two_rails());
    let config = |key: &str| json!({"resourceList": [{"resourceName": "rail", "selectors": {key: ["ens1"]}}]});
    let complaint = [
        "/run/devices.json",
        "resourceList[0].selectors[0].pfName is",
        "did you mean pfNames?",
    ];
    let sockets = || {
        fs::read_dir(tree.path("run/kubelet/device-plugins"))
            .unwrap()
            .count()
    };
    tree.configure(config("pfName"));
    tree.railyard("resources").exits(1, &complaint);
    let mut agent = tree.start_agent(&deployment, QUICK);
    wait_for_complaint(&agent, &[&complaint[..], &["nothing is offered"]].concat());
    assert_eq!(sockets(), 0);

    tree.configure(config("pfNames"));
    assert_eq!(
        Vec::from_iter(tree.resource("intel.com/rail").health().into_keys()),
        a
    );
    tree.configure(config("pfName"));
    for _ in 0..2 {
        wait_for_complaint(
            &agent,
            &[&complaint[..], &["the last good config is served"]].concat(),
        );
        tree.resource("intel.com/rail").allocate(&[&a[0]]).unwrap();
        drop(agent);
        agent = tree.start_agent(&deployment, QUICK);
    }

    // Only an agent that serves a resource removes its socket.
    wait_until("the restarted agent serves", || {
        healthy(&agent, "intel.com/rail") == Some(4.0)
    });
    tree.configure("{}");
    wait_until("the old resource is gone", || {
        healthy(&agent, "railyard.cni/ens2") == Some(4.0) && sockets() == 2
    });
    assert_eq!(healthy(&agent, "intel.com/rail"), None);
}

#[test]
fn a_mistake_in_one_entry_costs_neither_the_others_nor_what_that_entry_last_offered() {
    let (deployment, (tree, _)) = (Deployment::installed(), two_rails());
    let entry = |name: &str, key: &str, pf: &str| json!({"resourceName": name, "selectors": {key: [pf]}, "isRdma": true});
    tree.configure(
        json!({"resourceList": [entry("a", "pfNames", "ens1"), entry("b", "pfName", "ens2")]}),
    );
    tree.railyard("resources").exits(
        3,
        &[
            "intel.com/a",
            "move it into selectors",
            "resourceList[1] is left out",
        ],
    );
    let agent = tree.start_agent(&deployment, QUICK);
    wait_until("the sound entry is offered", || {
        healthy(&agent, "intel.com/a") == Some(4.0)
    });

    tree.configure(
        json!({"resourceList": [entry("a", "pfName", "ens1"), entry("b", "pfNames", "ens2")]}),
    );
    wait_until("the corrected entry is offered", || {
        healthy(&agent, "intel.com/b") == Some(4.0)
    });
    assert_eq!(healthy(&agent, "intel.com/a"), Some(4.0));
    drop(agent);
    let agent = tree.start_agent(&deployment, QUICK);
    wait_until("both are offered after a restart", || {
        ["a", "b"].iter().all(|resource_name| {
            healthy(&agent, &format!("intel.com/{resource_name}")) == Some(4.0)
        })
    });
}

#[test]
fn a_pf_that_loses_its_address_with_its_carrier_keeps_its_resource() {
    let (deployment, (tree, _)) = (Deployment::installed(), two_rails());
    sh("ip address add 10.7.0.1/24 dev ens2");
    tree.configure(json!({"resourceList": [{"resourceName": "rail", "selectors": {"pfSubnets": ["10.7.0.0/16"]}}]}));
    let agent = tree.start_agent(&deployment, QUICK);
    wait_until("it is offered", || {
        healthy(&agent, "intel.com/rail") == Some(4.0)
    });
    sh("ip address flush dev ens2; ip link set ens2-tor down");
    wait_until("it is unhealthy", || {
        healthy(&agent, "intel.com/rail") == Some(0.0)
    });
    wait_until("the agent says why", || {
        agent.log().contains("the PF ens2 has no carrier")
    });
}

#[test]
fn without_a_kubelet_the_agent_says_so_unless_the_device_plugin_is_off() {
    let (deployment, (tree, _)) = (Deployment::installed(), two_rails());
    let agent = tree.start_agent(&deployment, &format!("{QUICK} --no-device-plugin"));
    agent.wait_until_ready();
    assert_eq!(
        fs::read_dir(tree.path("run/kubelet/device-plugins"))
            .unwrap()
            .count(),
        0
    );
    drop(agent);
    wait_for_complaint(
        &tree.start_agent(&deployment, QUICK),
        &["no kubelet listens", "--no-device-plugin", "kubeletRoot"],
    );
}
