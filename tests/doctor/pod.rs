//! `railyard doctor NAMESPACE/POD`, with each thing broken in turn.

use std::fs;
use std::process::Command;

use kube::api::{DeleteParams, PostParams};
use serde_json::json;
use support::host::{PfAddresses, Vf};
use support::operator::{NODE, PLUGIN_KUBECONFIG, Run, railyard};
use support::{Afterwards, Cluster, Findings, Netns, Process, sh, wait_until};

use crate::rig::{Guest, in_agents_container, network, network_on_files};

fn installed_cluster() -> Cluster {
    let cluster = Cluster::create();
    cluster.install_kubeconfig(PLUGIN_KUBECONFIG);
    cluster
}

#[test]
fn a_healthy_pod_on_two_rails_is_described_from_the_agents_container() {
    let (_pfs, cluster, mut guest) = (PfAddresses::add(), installed_cluster(), Guest::create());
    let mut network = network();
    for (rail, tor) in network["plugins"][0]["ipam"]["tors"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .enumerate()
    {
        tor["ipRanges"] = json!([{"range": format!("fd40:4:{}::/64", rail + 1)}]);
    }
    let rails = [(0, "net1", "tor-a"), (1, "net2", "tor-b")].map(|(rail, ifname, tor)| {
        let vf = Vf::new(rail, 2);
        (
            vf.rdma_device().unwrap(),
            guest.attach(&network, ifname, &vf),
            vf,
            ifname,
            tor,
        )
    });
    let name = format!("default/{}", guest.pod.name);
    let findings = Findings::from_command(&mut in_agents_container(
        &format!("doctor {name}"),
        &cluster.kubeconfig(),
    ));

    findings.only(&[]);
    for (device, address, vf, ifname, tor) in &rails {
        let has =
            |check: &str, parts: &[&str]| _ = findings.has(&format!("ok {ifname} {check}"), parts);
        has("vf", &[&vf.address, "VF 2"]);
        has("pf", &[&vf.pf]);
        has("tor", &[address, tor]);
        has("lease", &[address, &format!("{name}/{ifname}")]);
        has("rdma", &[device]);
        has("gid", &[address, "index 3"]);
        has(
            "rules",
            &[
                &format!("from {address}/32 lookup"),
                &format!("oif {ifname}"),
            ],
        );
        has("gateway", &[".1 answers"]);
        has("counters", &["2 error counters are zero"]);
        findings.has(
            &format!("note {ifname} gateway"),
            &["fd40:4:", "ipam.gateway"],
        );
    }
    findings.has("ok pod rail-to-rail", &["IPv4"]);
    findings.has(
        "note pod rail-to-rail",
        &["IPv6", "net1 to net2, net2 to net1"],
    );
    Run::from_command(&mut railyard(&format!("doctor {name}")))
        .exits(0, &["STATUS", "-> ", "Faults: 0. Warnings: 0."]);
}

#[test]
fn a_packet_that_was_sent_without_carrier_is_no_warning() {
    let (_pfs, mut guest) = (PfAddresses::add(), Guest::create());
    guest.attach(&network_on_files(), "net1", &Vf::new(0, 0));
    let (inside, down) = (&guest.pod.netns, Afterwards("ip link set rail0 up"));
    sh("ip link set rail0 down");
    wait_until("a packet is dropped", || {
        _ = inside.try_sh("ping -b -c 1 -W 0.1 -I net1 255.255.255.255");
        inside.sh("ip -json -statistics link show net1 | jq '.[0].stats64.tx.dropped'") != "0"
    });
    drop(down);
    wait_until("the link has carrier", || {
        inside.sh("ip link show net1").contains("LOWER_UP")
    });
    guest.doctor().has("ok net1 counters", &[]);
}

#[test]
fn a_lease_that_is_gone_or_anothers_and_a_changed_tor_are_faults() {
    let (_pfs, cluster, mut guest) = (PfAddresses::add(), installed_cluster(), Guest::create());
    let address = guest.attach(&network(), "net1", &Vf::new(0, 0));
    let (leases, mut lease) = (cluster.lease_api(), cluster.leases().remove(0));
    cluster
        .block_on(leases.delete(&address, &DeleteParams::default()))
        .unwrap();
    guest.doctor().only(&["fault net1 lease"]).has(
        "fault net1 lease",
        &[&address, "no Lease", "railyard sweep"],
    );

    lease.metadata = kube::api::ObjectMeta {
        name: Some(address.clone()),
        ..Default::default()
    };
    lease.spec.as_mut().unwrap().holder_identity = Some("someone-else".into());
    cluster
        .block_on(leases.create(&PostParams::default(), &lease))
        .unwrap();
    sh(
        "ip address add 192.168.8.1/32 dev rail1; ip -4 address flush dev rail0; ip address add 192.168.9.2/24 dev rail0",
    );
    guest
        .doctor()
        .has("fault net1 lease", &["someone-else", "in use twice"])
        .has("fault net1 tor", &["tor-b", &address, "cable"]);
}

#[test]
fn damage_inside_the_pod_is_named_piece_by_piece() {
    let (_pfs, mut guest, vf) = (PfAddresses::add(), Guest::create(), Vf::new(0, 0));
    let (device, mut network) = (vf.rdma_device().unwrap(), network_on_files());
    network["plugins"][0]["max_tx_rate"] = 100.into();
    network["plugins"][0]["ipam"]["tors"][0]["gateway"] = "192.168.8.30".into();
    let address = guest.attach(&network, "net1", &vf);
    let after = |script: &str| {
        guest.pod.netns.sh(script);
        guest.doctor()
    };

    sh("exec ip link set rail0 vf 0 max_tx_rate 200");
    after("ip rule del oif net1")
        .only(&[
            "fault net1 gateway",
            "warning net1 rules",
            "warning net1 vf",
        ])
        .has(
            "fault net1 gateway",
            &["192.168.8.30 does not answer", "VLAN"],
        )
        .has("warning net1 rules", &["bound to net1"])
        .has("warning net1 vf", &["200", "100"]);
    after("ip link set net1 down mtu 2000")
        .has("fault net1 carrier", &["down"])
        .has("fault net1 mtu", &["2000", "1500"])
        .has("fault net1 rdma", &[&device, "not active"])
        .has("fault net1 rules", &["no route by net1"])
        .has("fault net1 gateway", &["192.168.8.30", "no default route"]);
    let elsewhere = Netns::new("elsewhere");
    let move_device = |to: &Netns| format!("rdma dev set {device} netns {}", to.name());
    after(&format!(
        "ip rule del from {address}; {}",
        move_device(&elsewhere)
    ))
    .has("warning net1 rules", &["no rule", "cni-sbr"])
    .has("fault net1 rdma", &[&device, "left the pod"]);
    elsewhere.sh(&move_device(&guest.pod.netns));
    after("ip address flush dev net1")
        .has("fault net1 lease", &[&address, "no longer on the link"]);
    after("ip link set net1 name other")
        .only(&["fault net1 vf"])
        .has("fault net1 vf", &["no such link"]);
}

#[test]
fn a_full_gid_table_and_a_process_that_cannot_lock_memory_are_faults() {
    let (_pfs, mut guest) = (PfAddresses::add(), Guest::create());
    guest.attach(&network_on_files(), "net1", &Vf::new(0, 0));
    let start = |capabilities: &str| {
        let mut command = Command::new("prlimit");
        command.args([
            "--memlock=65536",
            "setpriv",
            "--bounding-set",
            capabilities,
            "sleep",
            "600",
        ]);
        let process = Process(guest.pod.netns.enter(|| command.spawn().unwrap()));
        wait_until("it sleeps", || {
            fs::read(format!("/proc/{}/comm", process.0.id())).unwrap() == b"sleep\n"
        });
        process
    };
    let with_capability = start("+ipc_lock");
    guest.doctor().only(&[]).has("ok pod memlock", &[]);
    drop(with_capability);

    let _without = start("-ipc_lock");
    // The lab's table has 32 entries: two for the link itself, and two for each address.
    guest
        .pod
        .netns
        .sh("for n in $(seq 15); do echo address add 10.9.$n.1/24 dev net1; done | ip -batch -");
    guest
        .doctor()
        .has(
            "fault pod memlock",
            &["sleep (64 KiB)", "IPC_LOCK", "LimitMEMLOCK"],
        )
        .has("fault net1 gid", &["10.9.15.1", "not full"])
        .has("note net1 lease", &["10.9.1.1", "in no range"]);
}

#[test]
fn under_upstreams_name_the_rdma_device_is_found_on_the_host() {
    let (_pfs, mut guest, vf, mut network) = (
        PfAddresses::add(),
        Guest::create(),
        Vf::new(0, 0),
        network_on_files(),
    );
    network["plugins"][0]["type"] = "sriov".into();
    guest.attach(&network, "net1", &vf);
    guest.doctor().only(&["warning net1 rdma"]).has(
        "warning net1 rdma",
        &[&vf.rdma_device().unwrap(), "chain rdma"],
    );
}

#[test]
fn a_pod_without_interfaces_gets_the_reason() {
    let (cluster, guest, network) = (Cluster::create(), Guest::create(), network_on_files());
    let doctor = |name: &str| {
        let mut command = railyard(&format!("doctor {name} --node {NODE}"));
        Findings::from_command(command.env("KUBECONFIG", cluster.kubeconfig()))
    };
    fs::create_dir_all("/var/log/railyard").unwrap();
    guest
        .call(&network, &network["plugins"][0], "net1", &Vf::new(0, 0))
        .add()
        .refused(7, &["no ToR"]);
    doctor(&format!("default/{}", guest.pod.name))
        .only(&["fault net1 add"])
        .has("fault net1 add", &["no ToR matches"]);

    let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(
        cluster.client.clone(),
        &cluster.namespace,
    );
    let spec = json!({"nodeName": "gpu-17", "containers": [{"name": "main", "image": "none"}]});
    let pod = serde_json::from_value(json!({"metadata": {"name": "far"}, "spec": spec})).unwrap();
    cluster
        .block_on(pods.create(&PostParams::default(), &pod))
        .unwrap();
    doctor(&format!("{}/far", cluster.namespace)).has("fault pod sandbox", &["run this on gpu-17"]);
    doctor("default/nobody").has("fault pod sandbox", &["has no pod default/nobody"]);
    Run::from_command(&mut railyard("doctor worker-0")).exits(2, &["default/worker-0"]);
}
