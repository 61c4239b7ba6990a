//! Everything in conf-examples/ works as it is written.

use std::fs;

use k8s_openapi::api::core::v1::Pod as PodObject;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use support::host::{self, PfAddresses, Vf};
use support::{Cluster, Cnitool, Pod, lab};

use crate::chain::{installed_cluster, pod_address};

/// The texts of the examples whose names end so.
fn examples(ending: &str) -> Vec<String> {
    let paths = fs::read_dir(lab::repository("conf-examples"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let texts: Vec<String> = paths
        .filter(|path| path.to_str().unwrap().ends_with(ending))
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    assert!(!texts.is_empty(), "no example ends with {ending}");
    texts
}

fn objects(ending: &str) -> Vec<Value> {
    examples(ending)
        .iter()
        .flat_map(|text| serde_saphyr::from_multiple::<Value>(text).unwrap())
        .collect()
}

#[test]
fn no_example_escapes_these_tests() {
    // The `node` suite serves the device configs, and starts the pods. The `dra` suite installs the values.
    // No package has Kueue, so the `fabric` suite checks only that nodes have the labels of its example.
    let tested: usize = [
        ".conflist",
        ".nad.yaml",
        ".pod.yaml",
        ".devices.json",
        ".values.yaml",
        "kueue.yaml",
    ]
    .map(|ending| examples(ending).len())
    .iter()
    .sum();
    assert_eq!(tested, examples("").len());
}

#[test]
fn every_conflist_and_every_nad_attaches_and_detaches_a_pod() {
    let (_pfs, cluster, before) = (PfAddresses::add(), installed_cluster(), host::snapshot());
    let mut configs = examples(".conflist");
    for nad in objects(".nad.yaml") {
        assert_eq!(
            (&nad["apiVersion"], &nad["kind"]),
            (
                &"k8s.cni.cncf.io/v1".into(),
                &"NetworkAttachmentDefinition".into()
            )
        );
        // The `node` suite starts a pod on each of these.
        if !["whole-nic", "guest-vf", "shared-hca"]
            .contains(&nad["metadata"]["name"].as_str().unwrap())
        {
            configs.push(nad["spec"]["config"].as_str().unwrap().to_owned());
        }
    }
    for config in configs {
        let (pod, vf) = (Pod::create(), Vf::new(0, 3));
        let device = vf.rdma_device().unwrap();
        let network =
            Cnitool::with_device(&serde_json::from_str(&config).unwrap(), "net1", &vf.address);
        pod_address(&network.run("add", &pod).unwrap(), 0);
        assert_eq!(pod.netns.enter(host::rdma_devices), [device]);
        network.run("del", &pod).unwrap();
    }
    assert_eq!(host::snapshot(), before);
    // All three networks of the two-rail examples gave the VF's one address, and it keeps that.
    let leases = cluster.leases();
    let devices = leases
        .iter()
        .map(|lease| &lease.annotations()["railyard.cni/device"]);
    assert_eq!(Vec::from_iter(devices), [&Vf::new(0, 3).address]);
    fs::remove_dir_all("/var/lib/cni/railyard/ipam/devices").unwrap();
}

#[test]
fn with_a_second_rack_each_rail_reaches_its_own_subnet_there_by_its_own_router() {
    let (_pfs, pod, mut example) = (
        PfAddresses::add(),
        Pod::create(),
        lab::json_file("conf-examples/one-machine.conflist"),
    );
    let tors = example["plugins"][0]["ipam"]["tors"]
        .as_array_mut()
        .unwrap();
    tors.extend([0, 1].map(
        |rail| json!({"rail": format!("rail{rail}"), "range": format!("192.168.1{rail}.0/24")}),
    ));
    let rails = [0, 1].map(|rail| {
        Cnitool::with_device(&example, &format!("net{rail}"), &Vf::new(rail, 0).address)
    });
    rails
        .iter()
        .for_each(|rail| _ = rail.run("add", &pod).unwrap());
    let way = |to: &str| {
        let route = pod.netns.json(&format!("ip -j route get {to}"))[0].take();
        json!([route["dev"], route["gateway"]])
    };
    let ways = json!(["192.168.10.5", "192.168.11.5", "192.168.9.5"].map(way));
    assert_eq!(
        ways,
        json!([
            ["net0", "192.168.8.30"],
            ["net1", "192.168.9.30"],
            ["net1", null]
        ])
    );
    rails
        .iter()
        .for_each(|rail| _ = rail.run("del", &pod).unwrap());
}

#[test]
fn every_pod_is_valid_and_asks_for_the_resource_of_each_of_its_nads() {
    let (cluster, nads) = (Cluster::create(), objects(".nad.yaml"));
    for pod in objects(".pod.yaml")
        .into_iter()
        .filter(|object| object["kind"] == "Pod")
    {
        let api: Api<PodObject> = Api::namespaced(cluster.client.clone(), &cluster.namespace);
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        cluster
            .block_on(api.create(&dry_run, &serde_json::from_value(pod.clone()).unwrap()))
            .unwrap();
        let networks = pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"].as_str();
        for network in networks
            .into_iter()
            .flat_map(|networks| networks.split(','))
        {
            let nad = nads
                .iter()
                .find(|nad| nad["metadata"]["name"] == network.trim())
                .unwrap();
            let resource = nad["metadata"]["annotations"]["k8s.v1.cni.cncf.io/resourceName"]
                .as_str()
                .unwrap();
            assert_eq!(
                pod["spec"]["containers"][0]["resources"]["limits"][resource],
                "1"
            );
        }
    }
}
