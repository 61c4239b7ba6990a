//! What a pod's author writes chooses no other VF and no file.

use serde_json::{Value, json};
use support::Pod;
use support::host::{self, Vf};
use support::rig::{Rig, bury, files_under, link_in, merged};

#[test]
fn no_key_or_name_that_a_pod_can_send_reaches_another_vf_its_settings_or_a_file() {
    let (rig, vf, other, pod) = (Rig::start(), Vf::new(1, 1), Vf::new(1, 2), Pod::create());
    let decoy = tempfile::tempdir_in("/run").unwrap();
    let keys = json!({
        "deviceID": other.address, "pciBusID": other.address, "dataDir": decoy.path(), "logFile": decoy.path().join("log"),
        "vlan": 100, "trust": "on", "spoofchk": "off", "ipam": {"type": "host-local", "dataDir": decoy.path()},
    });
    let in_args = merged(
        keys.clone(),
        &json!({"CNIDeviceInfoFile": decoy.path().join("info"), "debug": true}),
    );
    let pairs: String = in_args
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| format!(";{key}={value}"))
        .collect();
    let call = rig.call(
        &vf,
        &pod,
        &json!({"vlan": 240, "runtimeConfig": keys, "args": {"cni": in_args}}),
    );
    let call = call.env(
        "CNI_ARGS",
        format!(
            "{};MAC=02:40:00:00:00:02{}",
            pod.arguments(),
            pairs.replace('"', "")
        ),
    );
    // Multus leaves deviceID out once the pod has no VF left.
    call.clone()
        .with("deviceID", Value::Null)
        .add()
        .refused(7, &["deviceID is missing"]);
    let taken = other.rdma_device().unwrap();
    call.clone()
        .with("args", json!({"cni": {"rdmaDeviceName": taken}}))
        .add()
        .refused(7, &[&taken]);
    rig.assert_clean("after the refusals");

    // When the namespace dies, the kernel sends the link home under the name that the pod chose.
    for name in [&other.name, &other.pf] {
        let pod = Pod::create();
        let call = call.clone().env("CNI_NETNS", pod.netns.path()).ifname(name);
        call.add().ok();
        assert_eq!(
            link_in(&pod, name).unwrap().device,
            Some(vf.address.clone())
        );
        let (own, mut now) = (vf.settings(), host::snapshot());
        assert_eq!(
            json!([own["vlan_list"][0]["vlan"], own["trust"], own["spoofchk"]]),
            json!([240, false, true])
        );
        now.insert(vf.address.clone(), rig.before[&vf.address].clone());
        assert_eq!((&now, rig.leases().len()), (&rig.before, 1));
        bury(&pod, &[&vf]);
        call.del().ok();
        rig.assert_clean(&format!("after a pod called its link {name}"));
    }
    assert_eq!(files_under(decoy.path()).len(), 0);
}
