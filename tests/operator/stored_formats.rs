//! Today's executables read what the executables of commit 2596d18 stored.
//!
//! `tests/fixtures/2596d18` holds the files and API objects of one node, as that commit left them in the lab's VM. Never
//! edit them. The node had these pods:
//!
//! - `on-leases`, attached by `cni-sriov-rdma`, with a Lease;
//! - `on-files`, attached by `sriov` and `rdma`, with an address from the file store;
//! - `deleted`, whose DEL ran while the API server was away;
//! - `imported`, whose address came from whereabouts.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use support::operator::{Deployment, Run};
use support::rig::files_under;
use support::tree::Tree;
use support::{lab, sh};

const FIXTURES: &str = "tests/fixtures/2596d18";
const MACHINE_ID: &str = "0123456789abcdef0123456789abcdef";
const DATA_DIR: &str = "/var/lib/cni/railyard";

/// An API object without the metadata that the API server gave to the original.
fn for_creation(object: &Value) -> Value {
    let mut object = object.clone();
    let metadata = object["metadata"].as_object_mut().unwrap();
    metadata.retain(|key, _| ["name", "labels", "annotations"].contains(&key.as_str()));
    object
}

fn with_stored_leases() -> Deployment {
    let deployment = Deployment::installed();
    let leases = lab::json_file(&format!("{FIXTURES}/api/leases.json"));
    for lease in leases["items"].as_array().unwrap() {
        let mut lease = for_creation(lease);
        lease["metadata"]["namespace"] = json!(deployment.cluster.namespace);
        deployment.apply_object(&lease);
    }
    deployment
}

/// Runs a command under the machine ID that the fixtures name, since no other machine may free their addresses. An
/// empty sysfs keeps the journals away from this machine's devices.
fn run_on_the_same_machine(command: &Command) -> Run {
    let run = || {
        let tree = Tree::default();
        let file = tree.path("run/machine-id");
        fs::write(&file, MACHINE_ID).unwrap();
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        sh(&format!("mount --bind {file:?} /etc/machine-id"));
        Run::from_command(&mut tree.command(command))
    };
    thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// Each row of a report, as the values of these keys.
fn rows(report: &Value, keys: [&str; 3]) -> Vec<String> {
    let row = |row: &Value| keys.map(|key| row[key].as_str().unwrap_or("-")).join(" | ");
    report.as_array().unwrap().iter().map(row).collect()
}

#[test]
fn every_kind_of_lease_is_listed_with_its_holder() {
    let deployment = with_stored_leases();
    let report = deployment.as_administrator("ip list -o json").json(0);
    assert_eq!(
        rows(&report["addresses"], ["address", "holder", "node"]),
        [
            "10.3.0.1 | default/imported/net1 | lab",
            "192.168.8.1 | excluded: the address of PF rail0 on node lab | lab",
            "192.168.8.47 | default/on-leases/net1 | lab",
            "192.168.8.48 | default/deleted/net1 | lab",
            "192.168.8.49 | excluded: switch | -",
            "192.168.9.1 | excluded: the address of PF rail1 on node lab | lab",
        ]
    );
}

#[test]
fn a_sweep_after_a_reboot_works_off_the_journals_the_records_and_the_pending_release() {
    let deployment = with_stored_leases();
    let fixtures = lab::repository(FIXTURES);
    sh(&format!(
        "cd {fixtures:?}; mkdir -p {DATA_DIR}; cp -r data-dir/. {DATA_DIR}; cp config-dir/* /etc/cni/net.d/railyard.d"
    ));

    // The node's name comes from the stored file.
    let mut sweep = deployment.node_command("sweep --only node -o json");
    sweep.env_remove("NODE_NAME");
    let run = run_on_the_same_machine(&sweep);
    assert!(!run.stderr.contains("damaged"), "{run:?}");
    let outcomes = rows(&run.json(0), ["action", "subject", "holder"]);
    assert_eq!(
        outcomes,
        [
            "restored | 0000:02:10.0 | default/on-files/net1",
            "restored | 0000:01:10.0 | default/on-leases/net1",
            "restored | 0000:02:10.0 | default/on-files/net1",
            "freed | 10.3.0.1 | default/imported/net1",
        ]
    );

    let mut left = files_under(Path::new(DATA_DIR));
    left.retain(|file| !file.ends_with("leases/lock"));
    assert_eq!(left, Vec::<PathBuf>::new());
    assert_eq!(deployment.cluster.holders(), ["excluded"; 3]);
}

#[test]
fn the_state_of_a_migration_is_read_from_its_admission_policy() {
    let deployment = Deployment::apply();
    // Without its binding, the policy refuses nothing.
    let policy = lab::json_file(&format!("{FIXTURES}/api/migration-policy.json"));
    deployment.apply_object(&for_creation(&policy));
    let status = deployment.as_administrator("migrate status");
    sh("kubectl delete validatingadmissionpolicy railyard-migration");
    status.exits(0, &["Railyard allocates, and whereabouts' ADDs are held"]);
}
