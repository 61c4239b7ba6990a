//! `"rdma": {"soft": true}`: real RDMA traffic between two pods that the chain attached.

use std::thread;

use serde_json::{Value, json};
use support::host::{self, Vf};
use support::kill::{self, Ending};
use support::operator::{Run, railyard};
use support::rig::{Rig, SharedRdma, address_in, bury, scale};
use support::{Invocation, Pod, sh, wait_until};

struct Attached {
    pod: Pod,
    chain: [Invocation; 2],
    result: Value,
    device: String,
}

impl Attached {
    fn new(rig: &Rig, vf: &Vf, name: &str, rdma: Value) -> Self {
        let pod = Pod::create();
        let link = rig.call(
            vf,
            &pod,
            &json!({"rdma": support::rig::merged(json!({"soft": true, "name": name}), &rdma)}),
        );
        let routes = rig.call_as("cni-sbr", vf, &pod, &json!({"prevResult": link.add().ok()}));
        Self {
            result: routes.add().ok(),
            chain: [routes, link],
            pod,
            device: name.to_owned(),
        }
    }

    fn detach(&self) {
        for plugin in &self.chain {
            plugin.check(&self.result).ok();
        }
        for plugin in &self.chain {
            plugin.del().ok();
        }
    }
}

/// Runs a server in one pod and, once `is_listening` succeeds there, a client in the other. Returns what that printed.
fn exchange(
    (server, serve): (&Attached, &str),
    is_listening: &str,
    (client, ask): (&Attached, &str),
) -> String {
    thread::scope(|scope| {
        scope.spawn(|| server.pod.netns.sh(&format!("exec timeout 150 {serve}")));
        wait_until("the server listens", || {
            server.pod.netns.try_sh(is_listening).is_ok()
        });
        client.pod.netns.sh(&format!("exec timeout 120 {ask}"))
    })
}

const TCP_LISTENS: &str = "grep -q ':4853 0*:0000 0A' /proc/net/tcp /proc/net/tcp6";
const CM_LISTENS: &str = "rdma resource show cm_id | grep -q LISTEN";

/// Runs one of perftest's programs for 20 messages of 4,096 bytes, and asserts that it reports them all.
fn perftest(program: &str, is_listening: &str, server: &Attached, client: &Attached) {
    let command = |peer: &Attached| format!("{program} -F -n 20 -s 4096 -d {}", peer.device);
    let ask = format!("{} {}", command(client), address_in(&server.result));
    let report = exchange((server, &command(server)), is_listening, (client, &ask));
    assert!(
        report
            .lines()
            .any(|line| line.split_whitespace().take(2).eq(["4096", "20"])),
        "{report}"
    );
}

fn rdma_cm_default(device: &str, file: &str) -> String {
    sh(&format!(
        "cd /sys/kernel/config/rdma_cm; mkdir {device}; cat {device}/ports/1/{file}; rmdir {device}"
    ))
}

fn mount_configfs() {
    sh("test -d /sys/kernel/config/rdma_cm || mount -t configfs none /sys/kernel/config");
}

#[test]
fn in_exclusive_mode_two_pods_write_and_read_each_others_memory() {
    let rig = Rig::start();
    let pods = [(0, "soft_a"), (1, "soft_b")]
        .map(|(rail, name)| Attached::new(&rig, &Vf::new(rail, 0), name, json!({})));
    assert_eq!(
        pods.each_ref()
            .map(|peer| peer.pod.netns.enter(host::rdma_devices)),
        [["soft_a"], ["soft_b"]]
    );
    assert_eq!(host::rdma_devices(), [""; 0]);
    perftest("ib_write_bw", TCP_LISTENS, &pods[0], &pods[1]);
    perftest("ib_read_lat", TCP_LISTENS, &pods[0], &pods[1]);
    for peer in &pods {
        peer.detach();
        assert_eq!(peer.pod.netns.enter(host::rdma_devices), [""; 0]);
    }
    assert_eq!(host::rdma_devices(), [""; 0]);
    rig.assert_clean("after DEL");
}

#[test]
fn in_shared_mode_two_pods_connect_through_rdma_cm_with_their_tos() {
    let (_shared, rig) = (SharedRdma::enter(), Rig::start());
    mount_configfs();
    let defaults = json!({"tos": 106, "roceMode": "v2"});
    let [a, b] = [(0, "soft_a"), (1, "soft_b")]
        .map(|(rail, name)| Attached::new(&rig, &Vf::new(rail, 1), name, defaults.clone()));
    assert_eq!(
        ["default_roce_tos", "default_roce_mode"].map(|file| rdma_cm_default("soft_a", file)),
        ["106", "RoCE v2"]
    );

    let address = address_in(&a.result);
    let (serve, ask) = (
        format!("rping -s -C 3 -a {address}"),
        format!("rping -c -v -V -C 3 -a {address}"),
    );
    assert_eq!(
        exchange((&a, &serve), CM_LISTENS, (&b, &ask))
            .matches("ping data: rdma-ping-")
            .count(),
        3
    );
    perftest("ib_write_bw -R", CM_LISTENS, &a, &b);

    // Another pod's device of that name must outlive this failure's undo.
    let rival = Pod::create();
    rig.call(
        &Vf::new(0, 2),
        &rival,
        &json!({"rdma": {"soft": true, "name": "soft_a"}}),
    )
    .add()
    .refused(7, &["{vf}"]);
    a.detach();
    b.detach();
    assert_eq!(host::rdma_devices(), [""; 0]);
    rig.assert_clean("after DEL");
}

/// In this kernel each namespace has its own RDMA names, while rdma_cm's directory has one entry for each name.
#[test]
fn a_second_pod_does_not_get_the_name_of_anothers_device_nor_change_its_tos() {
    let (rig, rival) = (Rig::start(), Pod::create());
    mount_configfs();
    let first = Attached::new(&rig, &Vf::new(0, 0), "soft_a", json!({"tos": 106}));
    let call = rig.call(
        &Vf::new(1, 0),
        &rival,
        &json!({"rdma": {"soft": true, "name": "soft_a", "tos": 32}}),
    );
    call.add().refused(7, &["soft_a", &first.pod.name, "{vf}"]);
    assert_eq!(rdma_cm_default("soft_a", "default_roce_tos"), "106");
    first.detach();
    rig.assert_clean("after DEL");
}

#[test]
fn a_device_whose_name_is_taken_on_the_host_comes_home_under_another() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 0), Pod::create());
    let link = rig.call_as("sriov", &vf, &pod, &json!({}));
    let result = link.add().ok();
    pod.netns.sh("exec rdma link add twin type rxe netdev net1");
    let device = rig.call_as("rdma", &vf, &pod, &json!({"prevResult": result}));
    device.add().ok();
    sh("exec rdma link add twin type rxe netdev rail1");

    let reply = device.del();
    let (in_pod, on_host) = (pod.netns.enter(host::rdma_devices), host::rdma_devices());
    sh("exec rdma link delete twin");
    assert!(
        in_pod.is_empty() && on_host.len() == 2 && on_host[1].starts_with("twin_"),
        "{on_host:?} {reply:?}"
    );
    link.del().ok();
    wait_until("the device has ended with its link", || {
        host::rdma_devices().is_empty()
    });
    rig.assert_clean("after DEL");
}

#[test]
fn the_selftest_sends_rdma_traffic() {
    sh(
        "ip link set rail1v3 up; rdma link add soft_own type rxe netdev rail1v3; ip link set rail1v3 down",
    );
    let run = Run::from_command(
        railyard("selftest --pf rail1 -o json").env("PATH", std::env::var_os("PATH").unwrap()),
    );
    sh("exec rdma link delete soft_own");
    let report: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    let row = report["behaviours"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["behaviour"] == "RDMA traffic");
    assert_eq!(row.unwrap()["outcome"], "passed", "{report:#}");
}

#[test]
fn a_device_that_is_tied_to_the_link_on_the_host_follows_it_and_comes_back() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(0, 2), Pod::create());
    mount_configfs();
    rig.call(&vf, &pod, &json!({}))
        .add()
        .refused(7, &["no RDMA device", "\"soft\": true"]);
    sh("rdma link add tied type rxe netdev rail0v2");
    let call = rig.call(&vf, &pod, &json!({"rdma": {"tos": 96}}));
    let result = call.add().ok();
    assert_eq!(
        (
            pod.netns.enter(host::rdma_devices),
            rdma_cm_default("tied", "default_roce_tos")
        ),
        (vec!["tied".into()], "96".into())
    );
    call.check(&result).ok();
    call.del().ok();
    assert!(sh("rdma link show tied/1").contains("netdev rail0v2"));
    sh("rdma link delete tied");
    rig.assert_clean("after DEL");
}

#[test]
fn as_rdma_it_finds_the_device_of_a_bond_in_the_pod() {
    let (rig, vf, pod) = (Rig::start(), Vf::new(1, 2), Pod::create());
    let link = rig
        .call_as("sriov", &vf, &pod, &json!({"ipam": {}}))
        .ifname("port0");
    let result = link.add().ok();
    sh("modprobe bonding max_bonds=0");
    pod.netns
        .sh("ip link add net1 type bond; ip link set port0 down; ip link set port0 master net1; ip link set net1 up
                  ip address add 10.40.4.50/24 dev net1; rdma link add bonded type rxe netdev net1");
    let rdma = rig.call_as(
        "rdma",
        &vf,
        &pod,
        &json!({"deviceID": null, "prevResult": result}),
    );
    sh("rdma link add others type rxe netdev rail1v1");
    rdma.clone()
        .with("args", json!({"cni": {"rdmaDeviceName": "others"}}))
        .add()
        .refused(7, &["others", "unique"]);
    assert_eq!(host::rdma_devices(), ["bonded", "others"]);
    sh("rdma link delete others");
    rdma.add().ok();
    assert_eq!(
        (pod.netns.enter(host::rdma_devices), host::rdma_devices()),
        (vec!["bonded".into()], vec![])
    );
    rdma.del().ok();
    assert_eq!(host::rdma_devices(), ["bonded"]);
    sh("rdma link delete bonded");
    link.del().ok();
    rig.assert_clean("after DEL");
}

#[test]
fn no_soft_device_outlives_a_dead_namespace_or_a_killed_add() {
    let (rig, vf) = (Rig::start(), Vf::new(1, 3));
    let keys = json!({"ipam": {}, "rdma": {"soft": true}, "logLevel": "error"});
    let pod = Pod::create();
    let call = rig.call(&vf, &pod, &keys);
    call.add().ok();
    bury(&pod, &[&vf]);
    call.del().ok();
    assert_eq!(host::rdma_devices(), [""; 0]);

    let pod = Pod::create();
    let call = call.pod(&pod);
    for step in (0..).step_by(scale("RAILYARD_KILL_STRIDE", 2).try_into().unwrap()) {
        let ending = kill::before_step(&call, "ADD", step);
        call.del().ok();
        assert_eq!(
            [host::rdma_devices(), pod.netns.enter(host::rdma_devices)].concat(),
            [""; 0],
            "{ending:?}"
        );
        rig.assert_clean(&format!("after {ending:?}"));
        if let Ending::Finished { succeeded } = ending {
            return assert!(succeeded);
        }
    }
}
