//! Addresses that are kept from pods by Leases.

use std::{fs, thread};

use addresses::protocol::Exclusion;
use serde_json::json;
use support::{Pod, in_parallel, sh};

use crate::rig::{EXHAUSTED, NODE, Rig, TAKEN, addresses_in, as_pod, given, ip, sorted};

fn exclude(rig: &Rig, span: &str) -> anyhow::Result<Exclusion> {
    rig.session(async |session| session.exclude("", span.parse().unwrap(), "a probe").await)
}

fn unexclude(rig: &Rig, span: &str) -> Exclusion {
    rig.session(async |session| session.unexclude("", span.parse().unwrap()).await.unwrap())
}

#[test]
fn an_exclusion_holds_until_it_is_released_and_never_touches_a_pods_lease() {
    for rig in Rig::both() {
        let (keys, first, second) = (
            json!({"range": "10.40.0.0/29"}),
            Pod::create(),
            Pod::create(),
        );
        let in_use = given(rig.call(&keys, &first).add());
        let of_the_pod = Exclusion {
            in_use: rig.leases(),
        };
        for _ in 0..2 {
            assert_eq!(exclude(&rig, "10.40.0.0/29").unwrap(), of_the_pod);
        }
        rig.sweep(NODE).unwrap();
        let call = rig.call(&keys, &second);
        call.add().refused(
            EXHAUSTED,
            &[
                "all 6 addresses",
                "5 by exclusions, 1 by pods of namespace default",
            ],
        );
        let other = if in_use == [ip("10.40.0.1")] {
            "10.40.0.2"
        } else {
            "10.40.0.1"
        };
        call.clone()
            .env("CNI_ARGS", format!("IP={other}"))
            .add()
            .refused(TAKEN, &["an exclusion (a probe)"]);
        unexclude(&rig, other);
        assert_eq!(given(call.add()), [ip(other)]);
        call.del().ok();
        assert_eq!(unexclude(&rig, "10.40.0.0/29"), of_the_pod);
        assert_eq!(rig.held(), in_use);
        assert!(
            exclude(&rig, "fd40::/64")
                .unwrap_err()
                .to_string()
                .contains("ipam.exclude")
        );
    }
}

#[test]
fn against_a_burst_each_address_is_either_excluded_or_reported_in_use() {
    for rig in Rig::both() {
        let pod = Pod::create();
        let call = rig.call(&json!({"range": "10.40.0.0/26"}), &pod);
        let (replies, exclusion) = thread::scope(|scope| {
            let exclusion = scope.spawn(|| exclude(&rig, "10.40.0.0/26").unwrap());
            (
                in_parallel(8, 0..24, |number| {
                    as_pod(&call, &format!("pod-{number}")).add()
                }),
                exclusion.join().unwrap(),
            )
        });
        let (served, refused): (Vec<_>, Vec<_>) =
            replies.into_iter().partition(|reply| reply.succeeded);
        refused
            .into_iter()
            .for_each(|reply| reply.refused(EXHAUSTED, &[]));
        let in_use = sorted(
            exclusion
                .in_use
                .iter()
                .map(|lease| lease.address_key.address),
        );
        assert_eq!(
            sorted(served.iter().flat_map(|reply| addresses_in(&reply.body))),
            in_use
        );
        assert_eq!(rig.held().len(), 64);
    }
}

#[test]
fn a_lease_made_by_hand_and_a_damaged_file_hold_their_addresses() {
    let [files, cluster] = Rig::both();
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "10.40.0.7"}, "spec": {"holderIdentity": "me"}});
    sh(&format!(
        "echo '{lease}' | kubectl create --namespace {} -f -",
        cluster.cluster().namespace
    ));
    fs::create_dir_all(files.data_dir(NODE).join("leases")).unwrap();
    fs::write(files.data_dir(NODE).join("leases/10.40.0.7.json"), "{").unwrap();
    for (rig, holder) in [(cluster, "\"me\""), (files, "the damaged file")] {
        let (keys, first, second) = (
            json!({"range": "10.40.0.6/31"}),
            Pod::create(),
            Pod::create(),
        );
        assert_eq!(given(rig.call(&keys, &first).add()), [ip("10.40.0.6")]);
        rig.call(&keys, &second).add().refused(EXHAUSTED, &[holder]);
    }
}
