//! A sandbox that fails is torn down on every network, and tried again under a new container ID.

use serde_json::json;
use support::{Invocation, Pod};

use crate::proxy::Fate::{Pass, Stall, Throttle};
use crate::proxy::{Proxy, UNAUTHORIZED};
use crate::rig::{EXHAUSTED, Rig, as_pod};

fn eight_rails(rig: &Rig, pod: &Pod, container: &str) -> Vec<Invocation> {
    let rail = |number: usize| {
        let call = rig.call(
            &json!({"range": format!("10.40.{number}.0/28"), "timeout": 2}),
            pod,
        );
        as_pod(&call, container)
            .with("name", json!(format!("rail{number}")))
            .ifname(&format!("net{number}"))
    };
    (1..=8).map(rail).collect()
}

/// Multus undoes the rails up to the one that failed, and then the runtime has it undo all of them.
fn tear_down(rails: &[Invocation], failed: usize) {
    rails[..=failed]
        .iter()
        .rev()
        .chain(rails.iter().rev())
        .for_each(|rail| _ = rail.del().ok());
}

fn lists(proxy: &Proxy) -> usize {
    proxy
        .take_methods()
        .iter()
        .filter(|method| ["LIST", "CACHED_LIST"].contains(&method.as_str()))
        .count()
}

#[test]
fn five_retries_on_a_full_range_make_ten_lists_whichever_rail_it_is() {
    for full in [0, 5] {
        let (rig, pod) = (Rig::on_cluster(), Pod::create());
        let proxy = Proxy::before(&rig);
        (0..14).for_each(|other| {
            _ = eight_rails(&rig, &pod, &format!("other{other}"))[full]
                .add()
                .ok()
        });
        let files = rig.node_files().len();
        proxy.take_seen();
        for retry in 0..5 {
            let rails = eight_rails(&rig, &pod, &format!("retry{retry}"));
            rails[..full].iter().for_each(|rail| _ = rail.add().ok());
            rails[full].add().refused(EXHAUSTED, &[]);
            tear_down(&rails, full);
        }
        assert_eq!(
            (lists(&proxy), rig.held().len(), rig.node_files().len()),
            (10, 14, files)
        );
    }
}

#[test]
fn a_sandbox_that_fails_in_another_plugin_makes_one_list() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let (proxy, rails) = (Proxy::before(&rig), eight_rails(&rig, &pod, "failed"));
    rails[..3].iter().for_each(|rail| _ = rail.add().ok());
    tear_down(&rails, 3);
    assert_eq!(lists(&proxy), 1);
    rig.assert_empty();
}

#[test]
fn with_a_dead_token_or_a_busy_server_the_dels_ask_nothing_and_leave_no_file() {
    for (fate, retries) in [(UNAUTHORIZED, 50), (Throttle(30), 2)] {
        let (rig, pod) = (Rig::on_cluster(), Pod::create());
        let proxy = Proxy::before(&rig);
        proxy.script(&[fate]);
        for retry in 0..retries {
            let rails = eight_rails(&rig, &pod, &format!("retry{retry}"));
            rails[0].add().refused(11, &[]);
            tear_down(&rails, 0);
        }
        assert_eq!(proxy.take_methods(), vec!["POST"; retries]);
        rig.assert_empty();
    }
}

#[test]
fn calls_that_stay_in_doubt_keep_at_most_64_records_and_never_push_out_a_certain_one() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let (proxy, call) = (
        Proxy::before(&rig),
        rig.call(&json!({"range": "10.40.0.0/24"}), &pod),
    );
    call.add().ok();
    proxy.script(&[UNAUTHORIZED]);
    (0..70).for_each(|retry| {
        as_pod(&call, &format!("retry{retry}"))
            .del()
            .refused(11, &[])
    });
    proxy.script(&[Stall]);
    as_pod(
        &rig.call(&json!({"range": "10.40.0.0/24", "timeout": 0.5}), &pod),
        "stalled",
    )
    .add()
    .refused(11, &[]);
    assert_eq!(rig.node_files().len(), 1 + 64);
    call.del().refused(11, &[]);
    assert_eq!(rig.node_files().len(), 1 + 64);
    proxy.script(&[Pass]);
    rig.sweep(crate::rig::NODE).unwrap();
    rig.assert_empty();
}

#[test]
fn every_rail_whose_record_is_lost_is_still_freed_after_a_sandbox_has_failed() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let (proxy, rails) = (Proxy::before(&rig), eight_rails(&rig, &pod, "retried"));
    proxy.script(&[UNAUTHORIZED, Pass]);
    rails[0].add().refused(11, &[]);
    rails[..7].iter().for_each(|rail| _ = rail.add().ok());
    rig.lose_records();
    rails.iter().rev().for_each(|rail| _ = rail.del().ok());
    rig.assert_empty();
}

#[test]
fn a_del_that_comes_with_a_result_looks_for_its_lease_although_a_later_add_has_failed() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let (proxy, rails) = (Proxy::before(&rig), eight_rails(&rig, &pod, "running"));
    let result = rails[0].add().ok();
    rig.lose_records();
    proxy.script(&[UNAUTHORIZED, Pass]);
    rails[1].add().refused(11, &[]);
    rails[0].clone().with("prevResult", result).del().ok();
    rig.assert_empty();
}
