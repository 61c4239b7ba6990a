//! What every plugin does alike: VERSION, the environment, versions and undecodable input.

use std::process::Command;

use serde_json::{Value, json};
use support::{Invocation, Pod, Reply, lab};

const PLUGINS: [&str; 3] = ["cni-sriov-rdma", "ipam-whereabouts-rs", "cni-sbr"];

fn each_plugin(config: &Value, test: impl Fn(Invocation)) {
    let pod = Pod::create();
    for name in PLUGINS {
        test(Invocation::new(name, config).pod(&pod));
    }
}

fn bare(version: &str) -> Value {
    json!({"cniVersion": version, "name": "rail0"})
}

#[test]
fn version_lists_what_upstreams_plugins_list_and_1_1() {
    let upstream = Invocation::for_program(lab::upstream("host-local"), &bare("1.0.0"))
        .run("VERSION")
        .ok();
    let mut versions = upstream["supportedVersions"].as_array().unwrap().clone();
    versions.push(json!("1.1.0"));
    each_plugin(&Value::Null, |call| {
        assert_eq!(
            call.stdin("").run("VERSION").ok(),
            json!({"cniVersion": "1.1.0", "supportedVersions": versions})
        );
    });
}

#[test]
fn run_by_hand_a_plugin_describes_itself_on_stderr() {
    for name in PLUGINS {
        let reply = Reply::from(
            Command::new(lab::executable(name))
                .env_clear()
                .output()
                .unwrap(),
        );
        assert!(
            reply.log.contains(name) && reply.log.contains("1.1.0"),
            "{}",
            reply.log
        );
        assert_eq!(reply.ok(), Value::Null);
    }
}

#[test]
fn a_bad_environment_is_refused_with_the_variable_and_its_value() {
    each_plugin(&bare("1.1.0"), |call| {
        call.run("add")
            .refused(4, &["CNI_COMMAND", "\"add\"", "ADD"]);
        call.clone()
            .env("CNI_NETNS", "")
            .env("CNI_IFNAME", "")
            .add()
            .refused(4, &["CNI_NETNS, CNI_IFNAME"]);
        call.clone()
            .env("CNI_CONTAINERID", "")
            .del()
            .refused(4, &["CNI_CONTAINERID"]);
        call.clone()
            .env("CNI_CONTAINERID", "../etc")
            .add()
            .refused(4, &["CNI_CONTAINERID", "../etc", "letters"]);
        call.clone()
            .ifname("../all")
            .add()
            .refused(4, &["CNI_IFNAME", "../all"]);
        call.env("CNI_ARGS", "A=1;B")
            .add()
            .refused(4, &["CNI_ARGS", "\"B\"", "KEY=VALUE"]);
    });
}

#[test]
fn del_succeeds_for_an_interface_name_that_add_refused() {
    each_plugin(&bare("1.1.0"), |call| {
        for name in ["default", "all", "net%d"] {
            call.clone()
                .ifname(name)
                .add()
                .refused(4, &["CNI_IFNAME", name]);
            call.clone().ifname(name).del().ok();
        }
    });
}

#[test]
fn the_plugins_own_namespace_is_not_a_pods() {
    each_plugin(&bare("1.1.0"), |call| {
        call.env("CNI_NETNS", "/proc/self/ns/net")
            .add()
            .refused(8, &["CNI_NETNS", "CNI_NETNS_OVERRIDE"]);
    });
}

#[test]
fn input_that_is_not_a_json_object_is_undecodable() {
    each_plugin(&Value::Null, |call| {
        for stdin in [
            &b""[..],
            b"vlan: 5",
            b"{\"name\": \"a\",}",
            b"[]",
            b"\xff\xfe{",
            &[b'['; 100_000],
        ] {
            call.clone()
                .stdin(stdin)
                .add()
                .refused(6, &["stdin", "JSON"]);
        }
    });
}

#[test]
fn an_unknown_version_or_a_verb_newer_than_the_config_is_incompatible() {
    each_plugin(&bare("2.0.0"), |call| {
        call.add().refused(1, &["cniVersion", "2.0.0", "1.1.0"])
    });
    each_plugin(&bare("0.3.1"), |call| {
        call.run("CHECK").refused(1, &["0.3.1", "CHECK", "0.4.0"])
    });
    each_plugin(&bare("1.0.0"), |call| {
        call.run("GC").refused(1, &["GC", "1.1.0"]);
        call.run("STATUS").refused(1, &["STATUS", "1.1.0"]);
    });
}

#[test]
fn a_network_needs_a_name_that_is_safe_in_a_path() {
    each_plugin(&json!({"cniVersion": "0.4.0"}), |call| {
        let reply = call.add();
        assert_eq!(reply.body["cniVersion"], "0.4.0");
        reply.refused(7, &["name is missing"]);
        call.with("name", json!("../x"))
            .add()
            .refused(7, &["name", "../x", "letters"]);
    });
}

#[test]
fn a_stdin_that_never_ends_is_given_up_on_at_the_time_limit() {
    let (reader, _writer) = std::io::pipe().unwrap();
    let call = Invocation::new("cni-sbr", &Value::Null);
    Reply::from(call.command("ADD").stdin(reader).output().unwrap())
        .refused(11, &["gave up after 30 s"]);
}
