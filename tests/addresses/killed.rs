//! `kill -9` before each step of each verb that changes something.

use serde_json::{Value, json};
use support::kill::{Ending, before_step};
use support::{Invocation, Pod};

use crate::proxy::Proxy;
use crate::rig::{NODE, Rig, given, sorted};

fn dual_stack() -> Value {
    json!({"ipRanges": [{"range": "10.40.0.0/24"}, {"range": "fd40::/64"}]})
}

/// On each store and for each step: `before`, the verb killed at that step, then `after`, which must leave nothing.
fn at_each_step(verb: &str, before: impl Fn(&Invocation), after: impl Fn(&Rig, &Invocation, &Pod)) {
    let rigs = Rig::both();
    // Without TLS the first thing to be read is the reply, so no request of a killed call is still on its way.
    Proxy::before(&rigs[1]);
    for rig in rigs {
        for step in 0.. {
            let pod = Pod::create();
            let call = rig.call(&dual_stack(), &pod).with_none_valid();
            before(&call);
            let ending = before_step(&call, verb, step);
            after(&rig, &call, &pod);
            assert_eq!(
                (rig.leases(), rig.node_files()),
                (vec![], vec![]),
                "{ending:?}"
            );
            assert_eq!(rig.drafts(), "", "{ending:?}");
            if let Ending::Finished { succeeded } = ending {
                assert!(succeeded && step > 5, "{verb} had {step} steps");
                break;
            }
        }
    }
}

fn attach(call: &Invocation) {
    call.add().ok();
}

fn detach(_: &Rig, call: &Invocation, _: &Pod) {
    call.del().ok();
}

fn add_again_and_detach(rig: &Rig, call: &Invocation, _: &Pod) {
    assert_eq!(sorted(given(call.add())), rig.held());
    call.del().ok();
}

#[test]
fn after_a_killed_add_del_frees_everything() {
    at_each_step("ADD", |_| {}, detach);
}

#[test]
fn after_a_killed_add_another_takes_no_second_address() {
    at_each_step("ADD", |_| {}, add_again_and_detach);
}

#[test]
fn after_a_killed_add_with_no_del_the_sweep_frees_everything() {
    at_each_step(
        "ADD",
        |_| {},
        |rig, _, pod| {
            pod.crash();
            rig.sweep(NODE).unwrap();
        },
    );
}

#[test]
fn after_a_killed_repeat_of_an_add_del_frees_everything() {
    at_each_step("ADD", attach, detach);
}

#[test]
fn after_a_killed_del_another_frees_everything() {
    at_each_step("DEL", attach, detach);
}

#[test]
fn after_a_killed_del_an_add_holds_what_it_gives() {
    at_each_step("DEL", attach, add_again_and_detach);
}

#[test]
fn after_a_killed_gc_another_frees_everything() {
    at_each_step("GC", attach, |rig, call, _| {
        call.run("GC").ok();
        assert_eq!(rig.leases(), []);
        rig.sweep(NODE).unwrap();
    });
}
