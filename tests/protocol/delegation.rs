//! Delegation to any IPAM: a plugin that only delegates, served in this process, calls upstream's real ones.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use cni::{Call, Environment, Ipam, Plugin};
use model::{Attachment, NetworkResult};
use serde_json::{Value, json};
use support::{Invocation, Pod, Reply};

struct Delegating;

fn ipam_of(call: &Call) -> Result<Ipam> {
    Ipam::from_call(call)?.context("there is no IPAM")
}

impl Plugin for Delegating {
    const ABOUT: &str = "passes every verb to its IPAM";
    const TIME_LIMIT: Duration = Ipam::TIME_LIMIT;

    async fn add(&self, call: &Call, _: &Attachment, _: &Path) -> Result<NetworkResult> {
        ipam_of(call)?.add().await
    }

    async fn del(&self, call: &Call, _: &Attachment, _: Option<&Path>) -> Result<()> {
        ipam_of(call)?.del().await
    }

    async fn check(&self, call: &Call, _: &Attachment, _: &Path) -> Result<()> {
        ipam_of(call)?.check().await
    }

    async fn gc(&self, call: &Call, _: Option<&[Attachment]>) -> Result<()> {
        ipam_of(call)?.gc().await
    }

    async fn status(&self, call: &Call) -> Result<()> {
        ipam_of(call)?.status().await
    }
}

fn serve(verb: &str, pod: &Pod, version: &str, ipam: &Value, cni_path: &str) -> Reply {
    let command = Invocation::for_program("unused".into(), &Value::Null)
        .pod(pod)
        .env("CNI_PATH", cni_path)
        .command(verb);
    let variables = command
        .get_envs()
        .map(|(name, value)| (name.to_owned(), value.unwrap().to_owned()))
        .collect();
    let environment = Environment {
        invoked_as: "delegating".into(),
        variables,
    };
    let stdin =
        json!({"cniVersion": version, "name": "rail0", "ipam": ipam, "cni.dev/valid-attachments": null}).to_string();
    let runtime = support::runtime();
    let answer = runtime
        .block_on(cni::serve(&Delegating, environment, stdin.as_bytes()))
        .map_err(|error| error.json);
    Reply {
        succeeded: answer.is_ok(),
        body: answer.map_or_else(|error| error, Option::unwrap_or_default),
        log: String::new(),
    }
}

fn delegate(verb: &str, pod: &Pod, version: &str, ipam: &Value) -> Reply {
    serve(verb, pod, version, ipam, &support::lab::cni_path())
}

#[test]
fn host_local_gives_checks_and_takes_back_an_address_and_its_errors_arrive() {
    let (first, second, directory) = (Pod::create(), Pod::create(), tempfile::tempdir().unwrap());
    let ipam = json!({"type": "host-local", "subnet": "10.1.0.0/30", "dataDir": directory.path()});
    let given = json!([{"address": "10.1.0.2/30", "gateway": "10.1.0.1"}]);
    assert_eq!(delegate("ADD", &first, "1.0.0", &ipam).ok()["ips"], given);
    delegate("CHECK", &first, "1.0.0", &ipam).ok();
    delegate("ADD", &second, "1.0.0", &ipam)
        .refused(999, &["host-local", "no IP addresses available"]);
    delegate("DEL", &first, "1.0.0", &ipam).ok();
    delegate("CHECK", &first, "1.0.0", &ipam).refused(999, &["host-local"]);
    assert_eq!(
        delegate("ADD", &second, "0.2.0", &ipam).ok()["ip4"]["ip"],
        "10.1.0.2/30"
    );
}

#[test]
fn gc_and_status_reach_the_ipam_and_its_code_is_kept() {
    let (pod, directory) = (Pod::create(), tempfile::tempdir().unwrap());
    let ipam = json!({"type": "ipam-whereabouts-rs", "datastore": "file", "dataDir": directory.path(), "range": "10.1.0.7-10.1.0.7/24"});
    delegate("ADD", &pod, "1.1.0", &ipam).ok();
    delegate("STATUS", &pod, "1.1.0", &ipam).refused(50, &["ipam-whereabouts-rs"]);
    delegate("GC", &pod, "1.1.0", &ipam).ok();
    delegate("STATUS", &pod, "1.1.0", &ipam).ok();
}

#[test]
fn an_ipam_is_a_name_in_cni_path() {
    let pod = Pod::create();
    delegate("ADD", &pod, "1.0.0", &json!({"type": "hostlocal"}))
        .refused(7, &["ipam.type", "hostlocal", "install"]);
    delegate("ADD", &pod, "1.0.0", &json!({"type": "../bin/sh"}))
        .refused(7, &["ipam.type", "../bin/sh", "CNI_PATH"]);
    delegate("ADD", &pod, "1.0.0", &json!({"range": "10.1.0.0/24"}))
        .refused(7, &["ipam.type is missing"]);
    delegate("ADD", &pod, "1.0.0", &json!({})).refused(999, &["there is no IPAM"]);
    serve("ADD", &pod, "1.0.0", &json!({"type": "static"}), "").refused(4, &["CNI_PATH"]);
}

#[test]
fn an_ipam_that_breaks_the_protocol_is_named() {
    let (pod, directory) = (Pod::create(), tempfile::tempdir().unwrap());
    for (name, script, code) in [("crashes", "exit 3", 999), ("babbles", "echo hello", 6)] {
        let path = directory.path().join(name);
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        serve(
            "ADD",
            &pod,
            "1.0.0",
            &json!({"type": name}),
            directory.path().to_str().unwrap(),
        )
        .refused(code, &[name]);
    }
}
