//! Records, Lease files and flat files that are lost or spoilt while a pod runs.

use std::fs;

use addresses::lease::{AddressKey, Holder, Lease, Stored};
use addresses::protocol::Repair;
use serde_json::{Value, json};
use support::{Invocation, Pod};

use crate::rig::{EXHAUSTED, IPAM, NODE, Rig, TAKEN, given, ip};

fn only_address() -> Value {
    json!({"range": "10.40.0.7/32", "timeout": 1})
}

#[test]
fn a_repeated_add_that_fails_without_its_record_leaves_the_pod_its_address() {
    for rig in Rig::both() {
        let (pod, other) = (Pod::create(), Pod::create());
        rig.call(&json!({"range": "10.40.0.7/32"}), &pod).add().ok();
        rig.call(&json!({"range": "10.41.0.7/32"}), &other)
            .add()
            .ok();
        rig.lose_records();
        let with_a_full_range =
            json!({"range": "10.40.0.7/32", "ipRanges": [{"range": "10.41.0.7/32"}]});
        rig.call(&with_a_full_range, &pod)
            .add()
            .refused(EXHAUSTED, &["10.41.0.7"]);
        assert_eq!(rig.held(), [ip("10.40.0.7"), ip("10.41.0.7")]);
    }
}

#[test]
fn an_address_whose_lease_is_lost_goes_to_no_other_pod_of_its_node_while_its_sandbox_lives() {
    for rig in Rig::both() {
        let ([first, second, third], two) = (
            [(); 3].map(|()| Pod::create()),
            json!({"range": "10.40.0.6/31"}),
        );
        let address = given(rig.call(&two, &first).add())[0];
        rig.remove_lease(address);
        assert_ne!(given(rig.call(&two, &second).add()), [address]);
        rig.call(&two, &third)
            .add()
            .refused(EXHAUSTED, &["2 by pods of namespace default"]);
        let asking = rig
            .call(&two, &third)
            .with("runtimeConfig", json!({"ips": [address]}));
        asking.add().refused(TAKEN, &[&first.name]);
        first.crash();
        assert_eq!(given(rig.call(&two, &third).add()), [address]);
    }
}

#[test]
fn a_declined_address_is_kept_from_pods_until_its_holders_repair_or_its_time_is_over() {
    for rig in Rig::both() {
        let ([old, new, third], two) = (
            [(); 3].map(|()| Pod::create()),
            json!({"range": "10.40.0.6/31"}),
        );
        let declining = |pod: &Pod, address| {
            rig.call(&two, pod).env(
                "RAILYARD_DECLINED",
                json!([{"address": address, "mac": "02:00:00:00:00:01"}]).to_string(),
            )
        };
        let address = given(rig.call(&two, &old).add())[0];
        // Only its own can be declined.
        let other = given(declining(&new, address).add())[0];
        assert_eq!(
            given(
                declining(&new, other)
                    .with("runtimeConfig", json!({"ips": [other]}))
                    .add()
            ),
            [other]
        );
        declining(&new, other)
            .add()
            .refused(EXHAUSTED, &["1 by exclusions"]);
        rig.call(&two, &third).add().refused(EXHAUSTED, &[]);

        let exclude_until = |address, expires| {
            rig.session(async |session| {
                let Stored { lease, revision } = session
                    .get(&AddressKey::new("", address))
                    .await
                    .unwrap()
                    .unwrap();
                let exclusion = Lease {
                    holder: Holder::Excluded {
                        reason: String::new(),
                    },
                    expires,
                    ..lease
                };
                session
                    .replace(&exclusion, &revision)
                    .await
                    .unwrap()
                    .unwrap();
            });
        };
        exclude_until(other, Some(1));
        assert_eq!(given(rig.call(&two, &third).add()), [other]);
        exclude_until(address, Some(u64::MAX));
        assert!(matches!(
            rig.repair(NODE).unwrap()[..],
            [Repair::Recreated(_)]
        ));
        assert!(
            rig.leases()
                .iter()
                .all(|lease| lease.pod_holder().is_some() && lease.expires.is_none())
        );
    }
}

#[test]
fn a_del_with_no_record_and_no_api_server_is_finished_by_a_later_call() {
    let (rig, pod, later) = (Rig::on_cluster(), Pod::create(), Pod::create());
    rig.call(&json!({"range": "10.40.0.7/32"}), &pod).add().ok();
    rig.lose_records();
    let working = fs::read_to_string(rig.kubeconfig()).unwrap();
    fs::write(rig.kubeconfig(), working.replace(":6443", ":1")).unwrap();
    rig.call(&only_address(), &pod)
        .del()
        .refused(11, &["try again"]);
    fs::write(rig.kubeconfig(), working).unwrap();
    rig.call(&json!({}), &later).del().ok();
    rig.assert_empty();
}

#[test]
fn a_lease_file_that_a_power_cut_emptied_holds_nothing() {
    let (rig, before, after) = (Rig::on_files(), Pod::create(), Pod::create());
    rig.call(&only_address(), &before).add().ok();
    before.crash();
    fs::write(rig.data_dir("").join("leases/10.40.0.7.json"), "").unwrap();
    assert_eq!(
        given(rig.call(&only_address(), &after).add()),
        [ip("10.40.0.7")]
    );
}

#[test]
fn a_mistake_in_the_flat_file_stops_add_and_does_not_hide_the_store_from_del() {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    let flat_file = rig.path("flat.conf");
    let write = |more: &str| {
        fs::write(
            &flat_file,
            format!(
                r#"{{"datastore": "file", "dataDir": {:?}{more}}}"#,
                rig.data_dir("")
            ),
        )
        .unwrap();
    };
    let ipam = json!({"type": IPAM, "range": "10.40.0.7/32", "configuration_path": flat_file});
    let call = Invocation::new(
        IPAM,
        &json!({"cniVersion": "1.1.0", "name": "rail", "ipam": ipam}),
    )
    .pod(&pod);
    write("");
    call.add().ok();
    write(",");
    call.del().refused(6, &["flat.conf"]);
    write(r#", "exclud": ["10.40.0.7"], "timeout": 600"#);
    call.add()
        .refused(7, &["flat.conf", "did you mean exclude"]);
    call.del().ok();
    rig.assert_empty();
}
