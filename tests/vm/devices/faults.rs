//! Faults that upstream's plugins have: a wedged DEL, a dirty VF, and freeing what is another owner's.

use std::fs;
use std::thread;

use serde_json::json;
use support::host::{self, Vf};
use support::kill::{self, Ending};
use support::rig::{Rig, address_in, bury, host_link, link_in};
use support::{Cluster, Invocation, Pod, in_parallel, sh};

use super::hardware::{bind_unnamed, rename, unbind};
use super::{MAC, every_setting};

#[test]
fn a_plain_file_at_the_namespaces_path_wedges_no_plugin_and_a_live_namespace_keeps_its_address() {
    let (rig, vf, pod, next) = (Rig::start(), Vf::new(0, 0), Pod::create(), Pod::create());
    let only_address =
        json!({"ipam": rig.ipam(&json!({"range_start": "10.40.4.50", "range_end": "10.40.4.50"}))});
    let link = rig.call_as("sriov", &vf, &pod, &only_address);
    let chained = json!({"prevResult": link.add().ok()});
    let [rdma, sbr] = ["rdma", "cni-sbr"].map(|name| rig.call_as(name, &vf, &pod, &chained));
    rdma.add().ok();
    sbr.add().ok();
    let held = pod.netns.open();
    pod.netns.unmount();

    // An ADD that finds its range full sweeps the node.
    let sweep = rig
        .call_as("ipam-whereabouts-rs", &vf, &next, &only_address)
        .add();
    assert!(
        !sweep.succeeded && sweep.body["msg"].to_string().contains("exhausted"),
        "{}",
        sweep.body
    );
    rig.call(&vf, &next, &json!({}))
        .add()
        .refused(11, &[&pod.name, "still exists"]);
    for _ in 0..2 {
        _ = [&sbr, &rdma, &link].map(|plugin| plugin.del().ok());
    }
    drop(held);
    rig.assert_clean("after DEL");
}

#[test]
fn a_del_that_was_killed_on_the_way_home_with_clashing_names_is_finished_by_the_next() {
    let (pristine, vf, pod) = (Rig::start(), Vf::new(0, 1), Pod::create());
    sh("ip link property add dev rail0v1 altname enp1s0v1 altname slot1");
    let rig = Rig::start();
    let call = rig.call(&vf, &pod, &json!({"ipam": {}}));
    // As udev would, the first gives the link its host name as an alternative; the others take one that the host has.
    let clashes = [
        "ip link property add dev net1 altname rail0v1",
        "ip link property add dev net1 altname rail1",
    ];
    let renamed =
        "ip link set net1 down name rail0v1; ip link property add dev rail0v1 altname rail1";
    for (script, step) in [
        (clashes[0], 1),
        (clashes[0], 3),
        (clashes[1], 2),
        (clashes[1], 4),
        (renamed, 0),
    ] {
        call.add().ok();
        pod.netns.sh(script);
        assert!(matches!(
            kill::before_step(&call, "DEL", step),
            Ending::Killed(_)
        ));
        call.del().ok();
        rig.assert_clean(&format!("after `{script}` and step {step}"));
    }
    sh("ip link property del dev rail0v1 altname enp1s0v1 altname slot1");
    pristine.assert_clean("at the end");
}

#[test]
fn with_all_state_missing_or_empty_only_the_new_sandbox_has_a_lease() {
    let (rig, cluster, vf) = (Rig::start(), Cluster::create(), Vf::new(0, 2));
    let ipam = rig.ipam(
        &json!({"datastore": "kubernetes", "kubernetes": {"kubeconfig": cluster.kubeconfig()}}),
    );
    for is_emptied in [false, true] {
        let (old, new) = (Pod::named("worker-0"), Pod::named("worker-0"));
        let call = rig.call(&vf, &old, &json!({"ipam": ipam}));
        call.add().ok();
        bury(&old, &[&vf]);
        rename(&vf, &vf.name);
        for file in rig.files() {
            if is_emptied {
                fs::write(file, "")
            } else {
                fs::remove_file(file)
            }
            .unwrap();
        }
        call.del().ok();
        assert_eq!(cluster.holders(), [""; 0]);
        let call = call.pod(&new);
        call.add().ok();
        assert_eq!(cluster.holders(), ["default/worker-0/net1"]);
        call.del().ok();
        rig.assert_clean("after DEL");
    }
}

/// Runs `late` once `call`'s ADD has reached this step, without stopping that ADD for longer than its start.
fn add_overtaken(call: &Invocation, step: usize, late: &Invocation) {
    thread::scope(|scope| {
        let mut steps = 0..;
        let ending = kill::trace(call, "ADD", |_| {
            if steps.next() == Some(step) {
                scope.spawn(|| late.del().ok());
            }
            false
        });
        assert!(
            ending == Ending::Finished { succeeded: true } && steps.start > step,
            "{ending:?}"
        );
    });
}

#[test]
fn a_late_del_leaves_the_next_pod_its_mac_vlan_and_traffic() {
    let (rig, vf, peer) = (Rig::start(), Vf::new(0, 3), Pod::create());
    let peer_call = rig.call(&Vf::new(1, 3), &peer, &json!({"vlan": 240}));
    let peer_address = address_in(&peer_call.add().ok());
    for moment in ["before", "0", "6", "20", "after"] {
        let (first, second) = (Pod::create(), Pod::create());
        let late = rig.call(
            &vf,
            &first,
            &json!({"mac": "02:40:00:00:00:01", "vlan": 100, "trust": "on"}),
        );
        let call = rig.call(&vf, &second, &json!({"mac": MAC, "vlan": 240}));
        late.add().ok();
        first.netns.destroy();
        match moment {
            "before" => _ = (late.del().ok(), call.add().ok()),
            "after" => _ = (call.add().ok(), late.del().ok()),
            step => add_overtaken(&call, step.parse().unwrap(), &late),
        }
        let on_pf = vf.settings();
        assert_eq!(
            json!([
                on_pf["address"],
                on_pf["vlan_list"][0]["vlan"],
                on_pf["trust"]
            ]),
            json!([MAC, 240, false])
        );
        second.netns.sh(&format!("ping -c 1 -w 20 {peer_address}"));
        assert_eq!(rig.leases().len(), 2, "{moment}");
        call.del().ok();
        assert_eq!(
            host::snapshot()[&vf.address],
            rig.before[&vf.address],
            "{moment}"
        );
    }
    peer_call.del().ok();
    rig.assert_clean("at the end");
}

#[test]
fn a_live_owner_keeps_its_vf_against_every_other_add_and_del() {
    let (rig, vf, pod, other) = (Rig::start(), Vf::new(1, 0), Pod::create(), Pod::create());
    let call = rig.call(&vf, &pod, &every_setting());
    let result = call.add().ok();
    call.add().refused(4, &["CNI_IFNAME", "net1"]);
    for competitor in [call.clone().pod(&other), call.clone().ifname("net2")] {
        competitor
            .add()
            .refused(11, &[&vf.address, &pod.name, "still exists"]);
        competitor.del().ok();
    }
    call.clone().with("name", json!("another")).del().ok();
    call.check(&result).ok();
    call.del().ok();
    rig.assert_clean("after DEL");
}

#[test]
fn vfs_that_return_under_clashing_names_get_their_own_back_and_serve_new_pods() {
    let (rig, vfs) = (Rig::start(), Vf::all());
    let attach = |pods: &[Pod; 2]| {
        in_parallel(4, vfs.iter().enumerate(), |(number, vf)| {
            // One interface takes the host name of a VF of the other pod.
            let ifname = if number == 7 {
                vfs[1].name.clone()
            } else {
                format!("net{}", number % 4 + 1)
            };
            let keys = json!({"vlan": 240, "mac": format!("02:40:00:00:01:0{number}")});
            let call = rig.call(vf, &pods[number / 4], &keys).ifname(&ifname);
            call.add().ok();
            call
        })
    };
    let pods = [Pod::create(), Pod::create()];
    let calls = attach(&pods);
    calls[0].del().ok();
    bury(&pods[1], &Vec::from_iter(&vfs[4..]));
    pods[0].netns.destroy();
    calls[1..].iter().for_each(|call| _ = call.del().ok());
    rig.assert_clean("after the DELs");

    let pods = [Pod::create(), Pod::create()];
    in_parallel(4, attach(&pods), |call| call.del().ok());
    rig.assert_clean("after the new pods");
}

#[test]
fn a_name_that_a_rebind_gave_to_another_vf_goes_back_to_its_owner() {
    let (pristine, [first, second], pods) = (
        Rig::start(),
        [Vf::new(0, 0), Vf::new(0, 1)],
        [Pod::create(), Pod::create()],
    );
    unbind(&first);
    bind_unnamed(&first);
    let (rig, kernel_name) = (Rig::start(), host_link(&first).unwrap().name);
    let calls =
        [(&first, &pods[0]), (&second, &pods[1])].map(|(vf, pod)| rig.call(vf, pod, &json!({})));
    _ = calls.each_ref().map(|call| call.add().ok());
    // Rebound while it has a journal, as an InfiniBand VF is during its DEL.
    unbind(&second);
    bind_unnamed(&second);
    assert_eq!(host_link(&second).unwrap().name, kernel_name);
    calls[0].del().ok();
    calls[1].del().ok();
    rig.assert_clean("after both DELs");

    // Rebound by someone else after its DEL, so that nothing knows its name any more.
    calls[0].add().ok();
    unbind(&second);
    bind_unnamed(&second);
    calls[0].del().ok();
    assert_eq!(host_link(&first).unwrap().name, kernel_name);
    _ = [&first, &second].map(|vf| rename(vf, &vf.name));
    pristine.assert_clean("at the end");
}

#[test]
fn after_a_failed_undo_the_next_add_does_not_take_the_leftovers_for_the_original() {
    let (rig, vf, pod, next) = (Rig::start(), Vf::new(1, 1), Pod::create(), Pod::create());
    let (call, next_call) = (
        rig.call(&vf, &pod, &every_setting()),
        rig.call(&vf, &next, &json!({})),
    );
    call.add().ok();
    sh("ip link add rail1v1 type veth");
    call.del().ok();
    assert_eq!(
        (link_in(&pod, "net1"), rig.files()),
        (None, vec![rig.journal(&vf)])
    );
    assert_eq!(
        vf.settings(),
        rig.before[&vf.address]["settings"],
        "the undo went on past the name"
    );
    next_call
        .add()
        .refused(11, &["rail1v1", "rename that link"]);

    sh("ip link del rail1v1");
    next_call.add().ok();
    next_call.del().ok();
    rig.assert_clean("at the end");
}
