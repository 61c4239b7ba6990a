//! GC and STATUS.

use serde_json::{Value, json};
use support::host::Vf;
use support::rig::{Rig, link_in};
use support::{Invocation, Pod};

use super::every_setting;

#[test]
fn gc_undoes_this_networks_attachments_that_are_not_listed_and_no_others() {
    let (rig, vfs, pods) = (Rig::start(), Vf::all(), [(); 4].map(|()| Pod::create()));
    let keys = [
        json!({}),
        every_setting(),
        json!({"vlan": 240}),
        json!({"name": "another"}),
    ];
    let calls: Vec<Invocation> = (0..4)
        .map(|position| rig.call(&vfs[position], &pods[position], &keys[position]))
        .collect();
    let results: Vec<Value> = calls.iter().map(|call| call.add().ok()).collect();
    pods[2].netns.destroy();
    // An address that only the IPAM knows of.
    let orphan = Pod::create();
    rig.call_as("ipam-whereabouts-rs", &vfs[0], &orphan, &json!({}))
        .add()
        .ok();
    orphan.netns.destroy();

    let valid = json!([{"containerID": pods[0].container_id, "ifname": "net1"}]);
    let gc = rig.config(
        &vfs[0],
        &json!({"deviceID": null, "cni.dev/valid-attachments": valid}),
    );
    Invocation::new("cni-sriov-rdma", &gc).run("GC").ok();
    assert_eq!((link_in(&pods[1], "net1"), rig.leases().len()), (None, 2));
    for kept in [0, 3] {
        calls[kept].check(&results[kept]).ok();
        calls[kept].del().ok();
    }
    rig.assert_clean("after GC");
}

#[test]
fn status_fails_for_a_missing_vf_and_passes_on_the_ipams_status() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 0), Pod::create());
    let ipam = rig.ipam(&json!({"range_start": "10.40.4.50", "range_end": "10.40.4.50"}));
    let call = rig.call(&vf, &pod, &json!({"ipam": ipam}));
    let for_any_vf = call.clone().with("deviceID", Value::Null);
    for_any_vf.run("STATUS").ok();
    call.clone()
        .with("deviceID", json!("0000:7f:10.0"))
        .run("STATUS")
        .refused(50, &["0000:7f:10.0"]);
    call.add().ok();
    for_any_vf
        .run("STATUS")
        .refused(50, &["ipam-whereabouts-rs"]);
    call.del().ok();
    rig.assert_clean("after DEL");
}
