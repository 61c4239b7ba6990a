//! A node that switches from upstream's plugins with pods running. The tests do by hand what those plugins do.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread;

use sandbox::Lock;
use serde_json::{Value, json};
use support::host::Vf;
use support::rig::{Rig, bury, files_under, host_link, link_in, merged};
use support::{Invocation, Pod, lab, sh, wait_until};

use super::MAC;

const DIRECTORIES: [&str; 3] = [
    "/var/lib/cni/sriov",
    "/var/lib/cni/rdma",
    "/var/lib/cni/ib-sriov",
];

/// Upstream's directories, which are removed at the end.
struct Upstream<'a>(&'a Rig);

impl Drop for Upstream<'_> {
    fn drop(&mut self) {
        _ = DIRECTORIES.map(fs::remove_dir_all);
    }
}

fn write(path: String, text: &str) {
    fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn fixture(name: &str, keys: &Value) -> Value {
    merged(
        lab::json_file(&format!("crates/vf/fixtures/{name}.json")),
        keys,
    )
}

impl Upstream<'_> {
    fn take_address(&self, vf: &Vf, pod: &Pod) -> Value {
        let ipam_result = self
            .0
            .call_as("ipam-whereabouts-rs", vf, pod, &json!({}))
            .add()
            .ok();
        pod.netns.sh(&format!(
            "ip address add {} dev net1",
            ipam_result["ips"][0]["address"].as_str().unwrap()
        ));
        ipam_result
    }

    /// What sriov and rdma do for `{"vlan": 240, "mac": MAC, "trust": "on"}`.
    fn attach(&self, vf: &Vf, pod: &Pod) -> Value {
        let Vf {
            pf,
            index,
            address,
            name,
        } = vf;
        let (id, netns, device) = (
            &pod.container_id,
            pod.netns.name(),
            vf.rdma_device().unwrap(),
        );
        let mac = &self.0.before[address]["link"]["mac"];
        sh(&format!(
            "ip link set {pf} vf {index} vlan 240 trust on mac {MAC}
             ip link set {name} address {MAC} netns {netns} name net1 up; rdma dev set {device} netns {netns}"
        ));
        let mut cache = fixture(
            "sriov",
            &json!({"deviceID": address, "Master": pf, "VFID": index}),
        );
        let before = json!({"HostIFName": name, "AdminMAC": mac, "EffectiveMAC": mac});
        cache["OrigVfState"] = merged(cache["OrigVfState"].take(), &before);
        write(format!("/var/lib/cni/sriov/{id}-net1"), &cache.to_string());
        write(
            format!("/var/lib/cni/sriov/pci/{address}"),
            pod.netns.path().to_str().unwrap(),
        );
        let names = json!({"deviceID": address, "sandboxRdmaDevName": device, "containerRdmaDevName": device});
        write(
            format!("/var/lib/cni/rdma/rail-{id}-net1"),
            &fixture("rdma", &names).to_string(),
        );
        self.take_address(vf, pod)
    }

    #[track_caller]
    fn assert_clean(&self, when: &str) {
        self.0.assert_clean(when);
        let mut files: Vec<PathBuf> = DIRECTORIES
            .iter()
            .flat_map(|directory| files_under(directory.as_ref()))
            .collect();
        files.retain(|file| file.extension().is_none_or(|extension| extension != "lock"));
        assert_eq!(files, Vec::<PathBuf>::new(), "{when}");
    }
}

#[test]
fn what_sriov_and_rdma_attached_is_torn_down_under_their_names_and_ours() {
    let (rig, vf) = (Rig::start(), Vf::new(0, 0));
    let upstream = Upstream(&rig);
    for (names, is_dead) in [
        (&["rdma", "sriov"][..], false),
        (&["rdma", "sriov"], true),
        (&["cni-sriov-rdma"], false),
    ] {
        let pod = Pod::create();
        let result = upstream.attach(&vf, &pod);
        let calls: Vec<Invocation> = names
            .iter()
            .map(|name| rig.call_as(name, &vf, &pod, &json!({})))
            .collect();
        calls.iter().for_each(|call| _ = call.check(&result).ok());
        if is_dead {
            bury(&pod, &[&vf]);
        }
        for call in calls.iter().chain(&calls) {
            call.clone().with("deviceID", Value::Null).del().ok();
        }
        upstream.assert_clean(&format!("after {names:?}"));
    }
}

#[test]
fn what_ib_sriov_attached_is_torn_down() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 1), Pod::create());
    let (upstream, netns, device) = (Upstream(&rig), pod.netns.name(), vf.rdma_device().unwrap());
    sh(&format!(
        "rdma dev set {device} netns {netns}; ip link set rail0v1 netns {netns} name net1 up"
    ));
    upstream.take_address(&vf, &pod);
    // The lab's NIC has no GUID or link state to set.
    let keys = json!({
        "deviceID": vf.address, "VFID": 1, "HostIFNames": vf.name, "HostIFGUID": "", "link_state": null,
        "RdmaNetState": {"deviceID": vf.address, "sandboxRdmaDevName": device, "containerRdmaDevName": device},
    });
    write(
        format!("/var/lib/cni/ib-sriov/{}-net1", pod.container_id),
        &fixture("ib-sriov", &keys).to_string(),
    );
    rig.call_as("ib-sriov", &vf, &pod, &json!({})).del().ok();
    upstream.assert_clean("after DEL");
}

#[test]
fn the_next_add_waits_for_upstreams_owner_to_die_and_its_late_del_changes_nothing() {
    let (rig, vf, old, new) = (Rig::start(), Vf::new(0, 2), Pod::create(), Pod::create());
    let upstream = Upstream(&rig);
    upstream.attach(&vf, &old);
    let call = rig.call(&vf, &new, &json!({"vlan": 100}));
    call.add().refused(11, &[&vf.address, "sriov-cni"]);
    bury(&old, &[&vf]);
    let result = call.add().ok();
    rig.call_as("sriov", &vf, &old, &json!({})).del().ok();
    call.check(&result).ok();
    call.del().ok();
    upstream.assert_clean("at the end");
}

#[test]
fn gc_undoes_upstreams_attachments_that_are_not_listed() {
    let (rig, vfs, pods) = (
        Rig::start(),
        [Vf::new(1, 0), Vf::new(1, 1)],
        [Pod::create(), Pod::create()],
    );
    let upstream = Upstream(&rig);
    _ = [0, 1].map(|position| upstream.attach(&vfs[position], &pods[position]));
    let gc = Invocation::new("cni-sriov-rdma", &rig.config(&vfs[0], &json!({})));
    gc.clone()
        .with(
            "cni.dev/valid-attachments",
            json!([{"containerID": pods[1].container_id, "ifname": "net1"}]),
        )
        .run("GC")
        .ok();
    assert_eq!(
        pods.each_ref().map(|pod| link_in(pod, "net1").is_some()),
        [false, true]
    );
    gc.run("GC").ok();
    assert!(
        link_in(&pods[1], "net1").is_some(),
        "a GC without a list took a live pod's VF"
    );
    gc.with_none_valid().run("GC").ok();
    upstream.assert_clean("after GC");
}

#[test]
fn nothing_is_changed_while_upstream_holds_one_of_its_locks() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(1, 2), Pod::create());
    let upstream = Upstream(&rig);
    for path in [
        format!("/var/lib/cni/sriov/pci/vf_lock/{}.lock", vf.address),
        "/run/cni/ib-sriov/cni.lock".into(),
    ] {
        let (lock, log) = (
            Lock::try_acquire(path.as_ref()).unwrap().unwrap(),
            tempfile::NamedTempFile::new().unwrap(),
        );
        let call = rig.call(
            &vf,
            &pod,
            &json!({"logLevel": "debug", "logFile": log.path()}),
        );
        thread::scope(|scope| {
            scope.spawn(|| call.add().ok());
            wait_until("ADD waits for the lock", || {
                fs::read_to_string(&log).unwrap().contains("waiting for")
            });
            assert!(host_link(&vf).is_some() && vf.rdma_device().is_some());
            drop(lock);
        });
        call.del().ok();
    }
    upstream.assert_clean("at the end");
}

#[test]
fn a_cache_file_of_an_earlier_boot_is_dropped_and_not_applied() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(1, 3), Pod::create());
    let upstream = Upstream(&rig);
    let cache = fixture(
        "sriov",
        &json!({"deviceID": vf.address, "Master": vf.pf, "VFID": vf.index}),
    );
    write("/var/lib/cni/sriov/old-net1".into(), &cache.to_string());
    sh("touch --date yesterday /var/lib/cni/sriov/old-net1");
    let call = rig.call(&vf, &pod, &json!({}));
    call.add().ok();
    call.del().ok();
    upstream.assert_clean("after DEL");
}
