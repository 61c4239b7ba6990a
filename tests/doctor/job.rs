//! `railyard doctor job/NAME`, on three pods of one node. The `two-nodes` suite has a real job, and the fabric's faults.

use serde_json::{Value, json};
use support::host::{PfAddresses, Vf};
use support::operator::{Deployment, NODE, Run, railyard};
use support::{Afterwards, ExecStandIn, Findings, Process, sh, wait_until};

use crate::rig::{Guest, network_on_files};

/// A Pod of the job `train`, and its UID.
fn create_pod(deployment: &Deployment, name: &str, phase: &str, networks: Value) -> String {
    let namespace = &deployment.cluster.namespace;
    let labels = json!({"batch.kubernetes.io/job-name": "train"});
    let metadata =
        json!({"name": name, "namespace": namespace, "labels": labels, "annotations": networks});
    let spec = json!({"nodeName": NODE, "containers": [{"name": "a", "image": "a"}]});
    deployment.apply_object(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
    );
    let status = json!({"status": {"phase": phase}});
    sh(&format!(
        "kubectl -n {namespace} patch pod {name} --subresource status -p '{status}' -o jsonpath={{.metadata.uid}}"
    ))
}

/// `limit` is how its one process starts.
fn start_worker(
    deployment: &Deployment,
    number: usize,
    networks: [(&Value, usize); 2],
    limit: &str,
) -> (Process, Guest) {
    let (mut guest, annotations) = (
        Guest::create(),
        json!({"k8s.v1.cni.cncf.io/networks": "rail0,rail1"}),
    );
    guest.pod.uid = create_pod(
        deployment,
        &format!("worker-{number}"),
        "Running",
        annotations,
    );
    for ((network, rail), ifname) in networks.into_iter().zip(["net1", "net2"]) {
        guest.attach(network, ifname, &Vf::new(rail, number));
    }
    let netns = guest.pod.netns.name();
    let process = Process::contained(&format!("exec ip netns exec {netns} {limit} sleep 1000"));
    wait_until("its process runs", || {
        sh(&format!("ip netns pids {netns} | xargs -r ps -o comm= -p")) == "sleep"
    });
    (process, guest)
}

#[test]
fn the_pod_that_differs_from_the_others_is_named_for_each_difference() {
    let (_pfs, deployment, _pods) = (
        PfAddresses::add(),
        Deployment::apply(),
        Afterwards("kubectl delete pods -A --force -l batch.kubernetes.io/job-name"),
    );
    let (namespace, exec) = (
        &deployment.cluster.namespace,
        ExecStandIn::start(&deployment, |_| railyard("on-node")),
    );
    let doctor = |arguments: &str| {
        Findings::from_command(&mut exec.railyard(&format!("doctor {arguments}")))
    };
    Run::from_command(&mut exec.railyard("doctor job/train")).exits(1, &["belongs to a job train"]);

    let rails = ["rail0", "rail1"].map(|name| {
        let mut network = network_on_files();
        (network["name"], network["plugins"][0]["rdma"]) = (json!(name), json!({"tos": 106}));
        network
    });
    let _alike = [0, 1]
        .map(|number| start_worker(&deployment, number, [(&rails[0], 0), (&rails[1], 1)], ""));
    create_pod(&deployment, "launcher", "Running", Value::Null);
    create_pod(&deployment, "earlier", "Failed", Value::Null);
    doctor("job/train").has(
        &format!("fault {NODE} agent"),
        &["no agent runs", "worker-1"],
    );
    deployment.add_agent_pod(NODE, "127.0.0.1");
    doctor("job/train")
        .only(&[])
        .has("ok net2 tos", &["all 2 pods have ToS 106"])
        .has("note job probes", &["4 of 4"]);

    let mut odd = rails[0].clone();
    (odd["plugins"][0]["mtu"], odd["plugins"][0]["rdma"]) =
        (json!(1400), json!({"roceMode": "v1"}));
    odd["name"] = json!("storage");
    let limited = "prlimit --memlock=65536 setpriv --bounding-set -ipc_lock";
    let _odd = start_worker(&deployment, 2, [(&odd, 0), (&rails[1], 1)], limited);
    create_pod(&deployment, "worker-3", "Pending", Value::Null);
    let [of_odd, of_late] = [2, 3]
        .map(|number| move |check: &str| format!("fault {namespace}/worker-{number} {check}"));
    let expected = ["rail", "mtu", "gid", "tos", "memlock"].map(of_odd);
    let findings = doctor(&format!("{namespace}/job/train"));
    findings.only(&Vec::from_iter(
        expected
            .iter()
            .chain([&of_late("phase")])
            .map(String::as_str),
    ));
    for (heading, part) in expected.iter().zip([
        "has storage, but 2 other pods have rail0",
        "net1 of NAMESPACE/worker-2, on lab, has MTU 1400, but 2 other pods have MTU 1500",
        "has RoCE v1 over IPv4",
        "has no ToS",
        "has a limit of 64 KiB on locked memory",
    ]) {
        findings.has(heading, &[&part.replace("NAMESPACE", namespace)]);
    }
    doctor("-l batch.kubernetes.io/job-name").has(&expected[1], &["MTU 1400"]);
}
