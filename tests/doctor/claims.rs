//! The agent attaches each kind of device for a claim. The `dra` suite has a real kubelet and runtime, with VFs.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use support::dra::{
    AllocatedClaim, KubeletStandIn, RuntimeStandIn, published_devices, set_networks,
};
use support::host::{self, PfAddresses, SpareRail, Vf};
use support::kinds::RdmaPf;
use support::operator::Deployment;
use support::rig::{SharedRdma, link_in};
use support::{Afterwards, Daemon, Pod, lab, sh, wait_until};

const NRI: &str = "/run/nri.sock";

fn start_agent(deployment: &Deployment, devices: &Value) -> Daemon {
    fs::write("/run/devices.json", devices.to_string()).unwrap();
    deployment.start_agent(&format!(
        "--dra --device-config /run/devices.json --kubelet-dir /run/kubelet --nri-socket {NRI}"
    ))
}

fn config_of(nad: &str) -> Value {
    let nad = lab::yaml_file(&format!("conf-examples/{nad}")).remove(0);
    serde_json::from_str(nad["spec"]["config"].as_str().unwrap()).unwrap()
}

fn edits_of(claim: &AllocatedClaim) -> Option<Value> {
    let text = fs::read(Path::new(vf::CDI_SPECS).join(claim.spec_name())).ok()?;
    Some(serde_json::from_slice::<Value>(&text).unwrap()["devices"][0]["containerEdits"].take())
}

#[track_caller]
fn assert_has_rdma_device(claim: &AllocatedClaim, device: &str) {
    let edits = edits_of(claim).unwrap();
    assert!(
        edits["env"]
            .as_array()
            .unwrap()
            .contains(&json!(format!("NCCL_IB_HCA=={device}:1"))),
        "{edits}"
    );
    assert_eq!(
        edits["deviceNodes"]
            .to_string()
            .matches(r#""path":"/dev/infiniband/uverbs"#)
            .count(),
        1,
        "{edits}"
    );
}

#[test]
fn eight_vfs_are_attached_at_once_after_a_synchronize_and_come_back_at_a_stop_or_an_unprepare() {
    let (deployment, _pfs, before) = (
        Deployment::installed(),
        PfAddresses::add(),
        host::snapshot(),
    );
    let kubelet = KubeletStandIn::start(&deployment, Path::new("/run/kubelet"));
    let network = lab::two_rails_without_reserve();
    set_networks(&deployment, &json!({"rail0": network, "rail1": network}));
    let _agent = start_agent(
        &deployment,
        &lab::json_file("conf-examples/two-rails.devices.json"),
    );
    let devices = published_devices(&deployment, 8);
    assert_eq!(devices[0]["attributes"]["speedMbps"], json!({"int": 1000}));
    assert_eq!(devices[0]["attributes"]["tor"], json!({"string": "tor-a"}));
    let claim = AllocatedClaim::create(&deployment, &Vec::from_iter(&devices), &Value::Null);
    kubelet.prepare(&claim).unwrap();
    let has_no_address = || {
        deployment
            .cluster
            .holders()
            .iter()
            .all(|holder| holder == "excluded")
    };
    assert!(has_no_address(), "only an ADD takes an address");
    let [first, second] = [(); 2].map(|()| Pod::create());
    let runtime = RuntimeStandIn::accept(Path::new(NRI), &[(&claim, &first)]);
    let assert_attached = |sandbox: &Pod| {
        let adjustment = runtime.create_container(&claim, sandbox).unwrap();
        assert_eq!(adjustment.limits[0].hard, u64::MAX);
        let interfaces = adjustment
            .variables
            .iter()
            .find(|variable| variable.name == "RAILYARD_INTERFACES");
        assert_eq!(
            interfaces.unwrap().value,
            "net1,net2,net3,net4,net5,net6,net7,net8"
        );
        let tables = sandbox
            .netns
            .sh("ip rule | grep 'from 192' | grep -o 'lookup [0-9]*' | sort -u | wc -l");
        assert_eq!(tables, "8");
        assert_eq!(
            edits_of(&claim).unwrap()["deviceNodes"]
                .as_array()
                .unwrap()
                .len(),
            8 + 1
        );
    };
    let assert_detached = || {
        assert_eq!(edits_of(&claim), None);
        assert_eq!(host::snapshot(), before);
        assert!(has_no_address());
    };
    assert_attached(&first);
    wait_until("the claim has its status", || {
        claim.read()["status"]["devices"][7].is_object()
    });

    // Another call's hold on a device must not cost the pod its rail.
    let (vf, index) = (Vf::new(0, 0), || {
        link_in(&first, "net1").map(|link| link.index)
    });
    let (before_lock, id) = (index(), vf.address.parse().unwrap());
    let lock = support::runtime()
        .block_on(vf::DeviceLock::acquire(&id))
        .unwrap();
    fs::remove_file(Path::new(vf::CDI_SPECS).join(claim.spec_name())).unwrap();
    assert!(runtime.create_container(&claim, &first).is_err());
    drop(lock);
    assert_attached(&first);
    assert_eq!(index(), before_lock);
    // The agent must not meet the VF without a driver.
    let lock = support::runtime()
        .block_on(vf::DeviceLock::acquire(&id))
        .unwrap();
    host::unbind(&vf);
    host::bind(&vf);
    drop(lock);
    wait_until("the VF is attached again", || {
        runtime.create_container(&claim, &first).is_ok()
    });
    assert_attached(&first);
    runtime.tell("StopPodSandbox", &claim, &first);
    assert_detached();
    assert!(
        runtime
            .create_container(&claim, &first)
            .unwrap_err()
            .contains("rails")
    );
    runtime.tell("RunPodSandbox", &claim, &second);
    assert_attached(&second);
    // A VF whose name is taken on the host comes back under another.
    sh(&format!("ip link add {} type bridge", vf.name));
    kubelet.unprepare(&claim);
    sh(&format!("ip link delete {}", vf.name));
    wait_until("the agent's sweep has given the VF its name", || {
        host::snapshot() == before
    });
    assert_detached();
}

#[test]
fn a_whole_nic_takes_the_hosts_address_along_and_brings_it_back() {
    let _vfs = SpareRail;
    sh("echo 0 >/sys/class/net/rail1/device/sriov_numvfs");
    let (pf, deployment, _address) = (
        RdmaPf::add(1),
        Deployment::installed(),
        Afterwards("ip address flush dev rail1"),
    );
    sh("ip address add 10.41.0.7/31 dev rail1");
    let kubelet = KubeletStandIn::start(&deployment, Path::new("/run/kubelet"));
    set_networks(
        &deployment,
        &json!({"whole-nic": config_of("whole-nic.nad.yaml")}),
    );
    let _agent = start_agent(
        &deployment,
        &lab::json_file("conf-examples/whole-nic.devices.json"),
    );
    let device = published_devices(&deployment, 1).remove(0);
    assert_eq!(device["attributes"]["kind"], json!({"string": "wholeNic"}));
    let (claim, sandbox) = (
        AllocatedClaim::create(&deployment, &[&device], &Value::Null),
        Pod::create(),
    );
    kubelet.prepare(&claim).unwrap();
    let runtime = RuntimeStandIn::accept(Path::new(NRI), &[]);
    runtime.tell("RunPodSandbox", &claim, &sandbox);
    runtime.create_container(&claim, &sandbox).unwrap();
    assert_has_rdma_device(&claim, &pf.device);
    assert!(
        sandbox
            .netns
            .sh("ip -brief address show net1")
            .contains("10.41.0.7/31")
    );
    kubelet.unprepare(&claim);
    assert!(sh("ip -brief address show rail1").contains("10.41.0.7/31"));
}

#[test]
fn a_share_of_an_hca_needs_no_network_and_gets_a_child_if_its_claim_names_one() {
    let (deployment, _pfs, _shared, pf) = (
        Deployment::installed(),
        PfAddresses::add(),
        SharedRdma::enter(),
        RdmaPf::add(0),
    );
    let kubelet = KubeletStandIn::start(&deployment, Path::new("/run/kubelet"));
    set_networks(
        &deployment,
        &json!({"child": config_of("shared-hca.nad.yaml")}),
    );
    let _agent = start_agent(
        &deployment,
        &lab::json_file("conf-examples/shared-hca.devices.json"),
    );
    let shares = published_devices(&deployment, 1000);
    let runtime = RuntimeStandIn::accept(Path::new(NRI), &[]);
    for (parameters, kind) in [
        (Value::Null, None),
        (json!({"network": "child"}), Some("macvlan")),
    ] {
        let (claim, sandbox) = (
            AllocatedClaim::create(&deployment, &[&shares[999]], &parameters),
            Pod::create(),
        );
        kubelet.prepare(&claim).unwrap();
        runtime.tell("RunPodSandbox", &claim, &sandbox);
        runtime.create_container(&claim, &sandbox).unwrap();
        assert_has_rdma_device(&claim, &pf.device);
        assert_eq!(
            link_in(&sandbox, "net1")
                .and_then(|link| link.kind)
                .as_deref(),
            kind
        );
        kubelet.unprepare(&claim);
        assert_eq!((link_in(&sandbox, "net1"), edits_of(&claim)), (None, None));
    }
}

#[test]
fn a_claims_networks_choose_among_its_vfs_whichever_of_them_multus_passes() {
    let (deployment, _pfs) = (Deployment::installed(), PfAddresses::add());
    let kubelet = KubeletStandIn::start(&deployment, Path::new("/run/kubelet"));
    let addresses = json!([{"address": "10.9.0.1/24"}]);
    let config = json!({"cniVersion": "1.0.0", "name": "fixed", "type": "cni-sriov-rdma", "ipam": {"type": "static", "addresses": addresses}});
    let annotations = json!({"k8s.v1.cni.cncf.io/resourceName": "railyard.cni/rail0"});
    deployment.apply_nad(&json!({"metadata": {"name": "nad", "annotations": annotations}, "spec": {"config": config.to_string()}}));
    let _agent = start_agent(&deployment, &json!({}));
    let (devices, vfs) = (
        published_devices(&deployment, 8),
        [Vf::new(0, 0), Vf::new(0, 1)],
    );
    let claims = [
        (&devices[0], json!({"network": "storage"})),
        (&devices[1], Value::Null),
    ]
    .map(|(device, parameters)| AllocatedClaim::create(&deployment, &[device], &parameters));
    claims[1].reserve_for(&[claims[0].pod.clone()]);
    let mut pod = Pod::create();
    pod.uid = claims[0].pod["uid"].as_str().unwrap().into();
    for claim in &claims {
        kubelet.prepare(claim).unwrap();
    }
    for given in [json!(vfs[0].address), Value::Null] {
        let call = support::Invocation::new("cni-sriov-rdma", &config)
            .pod(&pod)
            .with("deviceID", given);
        call.add().ok();
        assert_eq!(
            link_in(&pod, "net1").unwrap().device.unwrap(),
            vfs[1].address
        );
        call.del().ok();
    }
    claims.iter().for_each(|claim| kubelet.unprepare(claim));
}
