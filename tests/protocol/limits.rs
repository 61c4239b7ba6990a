//! Input past a limit is refused, and input up to one is served, in little memory and little processor time.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::resource::{Resource, setrlimit};
use serde_json::{Value, json};
use support::crowd::address;
use support::rig::{files_under, merged};
use support::{Invocation, Pod, Reply};
use tempfile::TempDir;

const PLUGINS: [&str; 3] = ["cni-sriov-rdma", "ipam-whereabouts-rs", "cni-sbr"];
const MAX_VALUES: usize = 262_144;
/// The caps that docs/network-config.md states, in MiB.
const TO_REFUSE: u64 = 64;
const TO_SERVE: u64 = 256;
/// Unlike the clock's time, this does not depend on the machine's load. Quadratic work at a limit takes far longer.
const PROCESSOR_SECONDS: u64 = 5;

fn capped(mut command: Command, mebibytes: u64) -> Reply {
    let caps = [
        (Resource::RLIMIT_DATA, mebibytes << 20),
        (Resource::RLIMIT_CPU, PROCESSOR_SECONDS),
    ];
    // SAFETY: setrlimit is a single system call, which is safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            Ok(caps
                .into_iter()
                .try_for_each(|(what, most)| setrlimit(what, most, most))?)
        })
    };
    Reply::from(command.output().unwrap())
}

fn with_text(plugin: &str, pod: &Pod, key: &str, text: &str) -> Invocation {
    Invocation::new(plugin, &Value::Null)
        .pod(pod)
        .stdin(format!(r#"{{"name": "rail", "{key}": {{"cni": {text}}}}}"#))
}

fn nested(levels: usize) -> String {
    "[".repeat(levels) + &"]".repeat(levels)
}

fn ipam(data: &TempDir, pod: &Pod, keys: &Value) -> Invocation {
    let ipam = merged(
        json!({"datastore": "file", "dataDir": data.path(), "range": "10.0.0.0/8"}),
        keys,
    );
    Invocation::new(
        "ipam-whereabouts-rs",
        &json!({"cniVersion": "1.1.0", "name": "rail", "ipam": ipam}),
    )
    .pod(pod)
}

fn list(count: usize, entry: impl Fn(usize) -> Value) -> Value {
    (0..count).map(entry).collect()
}

#[test]
fn input_that_is_too_long_too_deep_or_has_too_many_values_is_refused_by_every_plugin() {
    let pod = Pod::create();
    // As a tree, the last would take 360 MiB.
    let cases = [
        (nested(99), "100 levels"),
        (nested(1_000_000), "100 levels"),
        (
            format!("[{}0]", "0,".repeat(MAX_VALUES)),
            "262144 values: shorten",
        ),
        (
            format!("[{}0]", "[0],".repeat(1_000_000)),
            "262144 values: shorten",
        ),
    ];
    for plugin in PLUGINS {
        let mut endless = Invocation::new(plugin, &Value::Null).command("ADD");
        endless.stdin(File::open("/dev/zero").unwrap());
        capped(endless, TO_REFUSE).refused(7, &["stdin", "over 4 MiB", "split"]);
        for (text, limit) in &cases {
            capped(
                with_text(plugin, &pod, "extra", text).command("ADD"),
                TO_REFUSE,
            )
            .refused(7, &["extra.cni", limit]);
        }
        with_text(plugin, &pod, "extra", &nested(98))
            .add()
            .refused(7, &["is missing"]);
    }
}

#[test]
fn args_past_a_limit_fail_the_pods_add_and_not_its_del() {
    let pod = Pod::create();
    for plugin in PLUGINS {
        for text in [nested(100_000), format!("[{}0]", "0,".repeat(MAX_VALUES))] {
            let call = with_text(plugin, &pod, "args", &text);
            call.add().refused(7, &["args.cni"]);
            capped(call.command("DEL"), TO_REFUSE).ok();
        }
    }
}

#[test]
fn a_list_past_its_limit_is_refused_with_its_key_its_length_and_the_limit() {
    let (data, pod) = (tempfile::tempdir().unwrap(), Pod::create());
    let tors = |count, tor: Value| json!({"range": null, "tors": vec![tor; count]});
    let (range, route) = (json!({"range": "10.0.0.0/8"}), json!({"dst": "::/0"}));
    let crowded_tor = json!({"ipRanges": vec![&range; 64], "routes": vec![&route; 1024]});
    let huge_file = data.path().join("huge");
    File::create(&huge_file).unwrap().set_len(1 << 40).unwrap();
    let cases: [(Value, &[&str]); 9] = [
        (
            tors(8193, range.clone()),
            &["ipam.tors is [{", "at most 8192", "8193"],
        ),
        (
            tors(250_000, json!({})),
            &["ipam.tors", "at most 8192", "250000"],
        ),
        (
            json!({"exclude": vec!["10.0.0.1"; 65_537]}),
            &["ipam.exclude is [", "at most 65536", "65537"],
        ),
        (
            json!({"routes": vec![&route; 1025]}),
            &["ipam.routes is [", "at most 1024", "1025"],
        ),
        (
            tors(
                1,
                merged(range.clone(), &json!({"routes": vec![&route; 1025]})),
            ),
            &["ipam.tors[0].routes", "at most 1024"],
        ),
        (
            tors(5, crowded_tor),
            &["ipam.tors has 327680", "at most 262144", "moving"],
        ),
        (
            json!({"ipRanges": vec![&range; 65]}),
            &["ipam.ipRanges", "at most 64", "65"],
        ),
        (
            json!({"addresses": vec![json!({"address": "10.0.0.1/8"}); 65]}),
            &["ipam.addresses", "at most 64"],
        ),
        (
            json!({"configuration_path": huge_file}),
            &["the flat file", "huge", "over 4 MiB"],
        ),
    ];
    for (keys, parts) in cases {
        capped(ipam(&data, &pod, &keys).command("ADD"), TO_REFUSE).refused(7, parts);
    }
    assert_eq!(files_under(data.path()), [huge_file]);
}

#[test]
fn the_longest_lists_and_the_most_values_are_served() {
    let (data, pod) = (tempfile::tempdir().unwrap(), Pod::create());
    let exclude = list(65_536, |number| json!(address(number * 32 + 1)));
    let tor = |number| json!({"range": format!("{}/24", address(number << 8)), "pfs": [format!("pf{number}")]});
    let mut tors = list(8192, tor);
    tors[8191]["pfs"] = json!(["lo"]);
    let call = ipam(
        &data,
        &pod,
        &json!({"range": null, "tors": tors, "exclude": exclude}),
    );
    // Without a device, STATUS looks at every ToR.
    capped(call.command("STATUS"), TO_SERVE).ok();
    let call = call.with("master", json!("lo"));
    assert!(
        capped(call.command("ADD"), TO_SERVE).ok()["ips"][0]["address"]
            .as_str()
            .unwrap()
            .starts_with("10.31.255.")
    );
    capped(call.command("DEL"), TO_SERVE).ok();

    let routes = |range| {
        list(
            1024,
            |number| json!({"dst": format!("{}/32", address(range << 10 | number))}),
        )
    };
    let ranges = list(
        64,
        |range| json!({"range": format!("172.16.{range}.0/24"), "routes": routes(range)}),
    );
    let call = ipam(&data, &pod, &json!({"ipRanges": ranges}));
    assert_eq!(
        capped(call.command("ADD"), TO_SERVE).ok()["routes"]
            .as_array()
            .unwrap()
            .len(),
        65_536
    );
    capped(call.command("DEL"), TO_SERVE).ok();

    // Nothing takes more memory for its values than objects of one key.
    let chain = (0..90).fold(json!(0), |inner, _| json!({"k": inner}));
    let call = ipam(&data, &pod, &json!({})).with("extra", json!(vec![chain; MAX_VALUES / 91 - 1]));
    capped(call.command("ADD"), TO_SERVE).ok();
}

#[test]
fn one_key_in_thousands_of_spellings_costs_no_more_than_other_keys() {
    let spelt = |number: usize| -> String {
        let letter = |(position, letter): (usize, char)| {
            if number >> position & 1 == 1 {
                letter.to_ascii_uppercase()
            } else {
                letter
            }
        };
        "ibkubernetesenabled"
            .chars()
            .enumerate()
            .map(letter)
            .collect()
    };
    let keys = (0..90_000)
        .map(|number| number.to_string())
        .chain((0..90_000).map(spelt));
    let config: Value = keys
        .map(|key| (key, json!(false)))
        .chain([("name".into(), json!("rail"))])
        .collect();
    let pod = Pod::create();
    let call = Invocation::new("cni-sriov-rdma", &config).pod(&pod);
    capped(call.command("ADD"), TO_SERVE).refused(7, &["deviceID is missing"]);
}

#[test]
fn a_message_that_quotes_something_huge_keeps_its_key_and_its_remedy() {
    let reply = Invocation::new("cni-sbr", &json!({"cniVersion": "é".repeat(1 << 20)})).add();
    assert!(reply.body["msg"].as_str().unwrap().len() < 4100);
    reply.refused(1, &["cniVersion is \"é", "use one of 0.1.0"]);
}
