//! whereabouts' configs and files, and upstream's plugins as callers.

use std::{fs, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use support::rig::merged;
use support::{Cnitool, Invocation, Netns, Pod, lab, sh};

use crate::rig::{IPAM, NODE, Rig, addresses_in, given, ip};

fn as_whereabouts(rig: &Rig, keys: &Value, pod: &Pod) -> Invocation {
    rig.invocation(
        "whereabouts",
        NODE,
        &merged(json!({"type": "whereabouts"}), keys),
    )
    .pod(pod)
}

/// Runs `work` with an /etc/cni of its own, so that its flat files reach no other test.
fn with_own_etc(work: impl FnOnce() + Send) {
    let inside = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(
            Some("test"),
            "/etc/cni",
            Some("tmpfs"),
            MsFlags::empty(),
            None::<&str>,
        )
        .unwrap();
        sh("mkdir -p /etc/cni/net.d/whereabouts.d /etc/cni/net.d/railyard.d");
        work();
    };
    thread::scope(|scope| scope.spawn(inside).join().unwrap());
}

#[test]
fn as_whereabouts_each_key_and_value_that_is_ignored_gets_a_line_at_any_depth() {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    let keys = json!({
        "range": "10.9.0.0/24", "rangeStart": "10.9.0.50", "rangeEnd": "10.9.0.52", "log_level": "loud",
        "routes": [{"dst": "10.1.0.0/16", "gateway": "10.9.0.1"}],
    });
    let reply = as_whereabouts(&rig, &keys, &pod).add();
    let lines: Vec<&str> = reply
        .log
        .lines()
        .filter_map(|line| Some(line.split_once("ignored: ")?.1))
        .collect();
    let expected = [
        "ipam.rangeStart is not a known key: did you mean range_start?",
        "ipam.rangeEnd is not a known key: did you mean range_end?",
        "ipam.routes[0].gateway is not a known key: did you mean gw?",
        "ipam.log_level is \"loud\": use debug, verbose, info, warning, error or panic",
    ];
    assert_eq!(lines, expected);
    assert_eq!(reply.ok()["routes"], json!([{"dst": "10.1.0.0/16"}]));
}

#[test]
fn every_key_of_whereabouts_is_accepted_under_both_names() {
    let rig = Rig::on_cluster();
    let keys = json!({
        "range": "010.040.000.007-10.40.0.8/24", "range_start": "10.40.0.100", "range_end": "10.40.0.101",
        "exclude": ["10.40.0.8"], "gateway": "10.040.0.01", "routes": [], "dns": {}, "addresses": [],
        "ipRanges": [{"range": "fd40::1/64", "range_start": "fd40::7", "range_end": "fd40::8", "exclude": ["fd40::8/128"]}],
        "network_name": "blue", "enable_overlapping_ranges": false, "node_slice_size": "/28", "datastore": "kubernetes",
        "kubernetes": {"kubeconfig": rig.kubeconfig(), "k8s_api_root": "https://unused"},
        "configuration_path": "/none", "log_file": rig.path("log"), "log_level": "verbose",
        "leader_lease_duration": 1500, "leader_renew_deadline": 1000, "leader_retry_period": 500, "sleep_for_race": 600,
        "etcd_host": "h", "etcd_username": "u", "etcd_password": "p", "etcd_key_file": "k", "etcd_cert_file": "c",
        "etcd_ca_cert_file": "a", "reconciler_cron_expression": "30 4 * * *",
    });
    let shouted: Value = keys
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| (key.to_uppercase(), value.clone()))
        .collect();
    let ips = json!([{"address": "10.40.0.7/24", "gateway": "10.40.0.1", "version": "4"}, {"address": "fd40::7/64", "version": "6"}]);
    let pod = Pod::create();
    for call in [
        rig.call(&keys, &pod),
        rig.call(&shouted, &pod),
        as_whereabouts(&rig, &keys, &pod),
    ] {
        let call = call.with("cniVersion", json!("0.3.1"));
        assert_eq!(
            call.add().ok(),
            json!({"cniVersion": "0.3.1", "ips": ips, "dns": {}})
        );
        call.del().ok();
    }
}

#[test]
fn under_whereabouts_name_what_it_ignores_is_ignored() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let mistakes = [
        json!({"rnage": 1}),
        json!({"range_start": "soon"}),
        json!({"range_start": "10.41.0.9"}),
        json!({"range_start": "10.40.0.2", "range_end": "10.40.0.1"}),
        json!({"datastore": "etcd"}),
        json!({"log_level": "loud"}),
        json!({"gateway": "fd40::1"}),
    ];
    for mistake in mistakes {
        let keys = merged(
            json!({"range": "10.40.0.0/30", "exclude": ["10.40.0.1/32"]}),
            &mistake,
        );
        rig.call(&keys, &pod).add().refused(
            7,
            &[mistake.as_object().unwrap().keys().next_back().unwrap()],
        );
        assert_eq!(
            as_whereabouts(&rig, &keys, &pod).add().ok()["ips"],
            json!([{"address": "10.40.0.2/30"}])
        );
        as_whereabouts(&rig, &keys, &pod).del().ok();
    }
}

#[test]
fn static_addresses_alone_need_no_range_and_no_lease() {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    let call = as_whereabouts(
        &rig,
        &json!({"addresses": [{"address": "10.40.0.5/24"}]}),
        &pod,
    );
    let result = call.add().ok();
    assert_eq!(
        (addresses_in(&result), rig.held()),
        (vec![ip("10.40.0.5")], vec![])
    );
    call.check(&result).ok();
    call.del().ok();
    rig.assert_empty();
}

#[test]
fn a_flat_file_fills_only_what_the_config_leaves_empty() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let flat = json!({
        "kubernetes": {"kubeconfig": rig.kubeconfig()}, "range": "10.99.0.0/24", "gateway": "10.40.0.1",
        "exclude": ["10.40.0.2"], "routes": [{"dst": "10.1.0.0/16"}],
    });
    fs::write(rig.path("flat.conf"), flat.to_string()).unwrap();
    let keys = json!({
        "configuration_path": rig.path("flat.conf"), "kubernetes": {"kubeconfig": ""}, "range": "10.40.0.1-10.40.0.3/24",
        "exclude": [], "routes": [{"dst": "10.2.0.0/16"}],
    });
    let result = rig.call(&keys, &pod).add().ok();
    assert_eq!(
        result["ips"],
        json!([{"address": "10.40.0.3/24", "gateway": "10.40.0.1"}])
    );
    assert_eq!(result["routes"], json!([{"dst": "10.2.0.0/16"}]));
    fs::write(rig.path("flat.conf"), r#"{"gateway": "x"}"#).unwrap();
    rig.call(&keys, &pod)
        .add()
        .refused(7, &["flat.conf", "gateway"]);
    rig.call(&keys, &pod).del().ok();
    rig.assert_empty();
}

#[test]
fn each_name_finds_its_installed_files_and_the_nodes_name() {
    let (ours, theirs, pod) = (Rig::on_cluster(), Rig::on_cluster(), Pod::create());
    let node_seen_by = |name: &str, rig: &Rig| {
        let config = json!({"cniVersion": "1.0.0", "name": "installed", "ipam": {"type": name, "range": "10.40.0.0/24"}});
        let call = Invocation::new(name, &config).pod(&pod);
        call.add().ok();
        let node = rig.leases()[0].pod_holder().unwrap().node.clone();
        assert_eq!(
            fs::read_dir("/var/lib/cni/railyard/ipam/attached")
                .unwrap()
                .count(),
            1
        );
        call.del().ok();
        node
    };
    with_own_etc(|| {
        ours.cluster()
            .install_kubeconfig("/etc/cni/net.d/railyard.d/railyard.kubeconfig");
        assert_eq!(node_seen_by(IPAM, &ours), sh("uname -n").to_lowercase());

        let directory = "/etc/cni/net.d/whereabouts.d";
        let flat = json!({"datastore": "kubernetes", "configuration_path": directory, "kubernetes": {"kubeconfig": theirs.kubeconfig()}});
        fs::write(format!("{directory}/whereabouts.conf"), flat.to_string()).unwrap();
        fs::write(format!("{directory}/nodename"), "their-name\n").unwrap();
        assert_eq!(node_seen_by(IPAM, &theirs), "their-name");

        sh("cd /etc/cni/net.d/railyard.d; echo {} >railyard.conf; echo our-name >nodename");
        assert_eq!(node_seen_by(IPAM, &ours), "our-name");
        assert_eq!(node_seen_by("whereabouts", &ours), "our-name");
    });
}

#[test]
fn a_kubeconfig_without_a_namespace_means_kube_system() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let kubeconfig = fs::read_to_string(rig.kubeconfig()).unwrap();
    fs::write(
        rig.kubeconfig(),
        kubeconfig.replace(&format!(", namespace: {}", rig.cluster().namespace), ""),
    )
    .unwrap();
    let call = rig.call(&json!({"range": "10.40.0.7/32"}), &pod);
    call.add().ok();
    assert!(sh("kubectl get lease --namespace kube-system 10.40.0.7").contains(&pod.name));
    call.del().ok();
}

#[test]
fn upstreams_macvlan_and_bridge_apply_the_address_and_give_it_back() {
    for plugin in ["macvlan", "bridge"] {
        let (rig, host, pod) = (Rig::on_files(), Netns::new("host"), Pod::create());
        lab::upstream(plugin);
        host.sh("ip link add pf type veth peer name tor; ip address add 10.40.0.1/24 dev pf; ip link set pf up; ip link set tor up");
        let tor = json!({"range": "10.40.0.0/24", "gateway": "10.40.0.254", "routes": [{"dst": "10.41.0.0/16"}]});
        let keys = if plugin == "bridge" {
            tor
        } else {
            json!({"tors": [tor]})
        };
        let config =
            json!({"type": plugin, "master": "pf", "ipam": rig.config_on(NODE, &keys)["ipam"]});
        let network = Cnitool::new(
            &json!({"cniVersion": "1.0.0", "name": plugin, "plugins": [config]}),
            "net1",
        );
        let result = host.enter(|| network.run("add", &pod)).unwrap();
        assert_eq!(rig.held(), addresses_in(&result));
        let route = &pod.netns.json("ip -j route get 10.41.0.1")[0];
        assert_eq!(
            (&route["gateway"], &route["prefsrc"]),
            (&json!("10.40.0.254"), &json!(rig.held()[0]))
        );
        host.enter(|| network.run("del", &pod)).unwrap();
        rig.assert_empty();
    }
}

#[test]
fn the_environment_cannot_choose_the_server_or_a_proxy() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let call = |keys: Value| {
        let call = rig.call(&keys, &pod).env("KUBECONFIG", rig.kubeconfig());
        call.env("HTTPS_PROXY", "not a URL")
            .env("https_proxy", "http://127.0.0.1:9")
    };
    call(json!({"range": "10.40.0.7/32", "kubernetes": null}))
        .add()
        .refused(7, &["railyard.kubeconfig", "no such file"]);
    assert_eq!(
        given(call(json!({"range": "10.40.0.7/32"})).add()),
        [ip("10.40.0.7")]
    );
}
