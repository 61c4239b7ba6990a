//! The IPAM's routes beside those that the pod has already.

use serde_json::{Value, json};
use support::host::Vf;
use support::rig::Rig;
use support::{Invocation, Pod};

fn pod_with_eth0() -> Pod {
    let pod = Pod::create();
    pod.netns.sh(
        "ip link add eth0 up type veth peer name node; ip link set node up
         ip address add 10.244.0.5/24 dev eth0; ip route add default via 10.244.0.1",
    );
    pod
}

fn call(rig: &Rig, name: &str, pod: &Pod, routes: &Value) -> Invocation {
    let ipam = rig.ipam(&json!({"range": "10.9.0.0/24", "gateway": "10.9.0.1", "routes": routes}));
    rig.call_as(name, &Vf::new(0, 0), pod, &json!({"ipam": ipam}))
}

fn way(pod: &Pod, destination: &str) -> String {
    let route = &pod.netns.json(&format!("ip -j route get {destination}"))[0];
    format!(
        "{} {}",
        route["dev"].as_str().unwrap(),
        route["gateway"].as_str().unwrap_or("direct")
    )
}

#[test]
fn a_configured_route_comes_before_one_with_the_same_prefix_and_metric() {
    let rig = Rig::start();
    for name in ["sriov", "cni-sriov-rdma"] {
        let pod = pod_with_eth0();
        let call = call(
            &rig,
            name,
            &pod,
            &json!([{"dst": "0.0.0.0/0"}, {"dst": "10.9.0.0/24"}]),
        );
        let reply = call.add();
        assert!(!reply.log.contains("WARN"), "{}", reply.log);
        assert_eq!(
            ["192.0.2.1", "10.9.0.255"].map(|to| way(&pod, to)),
            ["net1 10.9.0.1", "net1 direct"]
        );
        assert!(
            pod.netns
                .sh("ip route show 10.9.0.0/24")
                .starts_with("10.9.0.0/24 via 10.9.0.1")
        );
        call.check(&reply.ok()).ok();
        call.del().ok();
        assert_eq!(way(&pod, "192.0.2.1"), "eth0 10.244.0.1");
    }
    rig.assert_clean("at the end");
}

#[test]
fn one_that_still_loses_is_warned_of_and_one_that_the_kernel_refuses_is_a_fault_of_the_config() {
    let (rig, pod) = (Rig::start(), pod_with_eth0());
    let losing = call(
        &rig,
        "sriov",
        &pod,
        &json!([{"dst": "0.0.0.0/0", "priority": 100}]),
    );
    let log = losing.add().log;
    assert!(
        log.contains("metric 100") && log.contains("via 10.244.0.1"),
        "{log}"
    );
    losing.del().ok();
    let astray = json!([{"dst": "10.1.0.0/16", "gw": "10.8.0.1"}]);
    call(&rig, "sriov", &pod, &astray)
        .add()
        .refused(7, &["ipam.routes", "10.8.0.1"]);
    rig.assert_clean("at the end");
}

#[test]
fn a_hot_plug_is_named_as_a_cause_of_a_missing_device() {
    let (rig, pod) = (Rig::start(), Pod::create());
    let hot_plug = call(&rig, "sriov", &pod, &json!([])).with("deviceID", Value::Null);
    hot_plug
        .add()
        .refused(7, &["hot-plug", "cannot be added to a running pod"]);
}
