//! A job's burst, and jobs that follow each other in a range that is nearly full.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde_json::json;
use support::{Pod, in_parallel, kill};

use crate::proxy::Proxy;
use crate::rig::{Rig, as_pod, given, sorted};

#[test]
fn a_burst_of_1024_pods_takes_2048_addresses_at_a_flat_cost() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let keys =
        json!({"ipRanges": [{"range": "10.40.0.0/18"}, {"range": "fd40::/64"}], "timeout": 35});
    let proxy = Proxy::before(&rig);
    let start = |number: usize| {
        let call = as_pod(
            &rig.call_on(&format!("node-{}", number / 8), &keys, &pod),
            &format!("pod-{number}"),
        );
        if number.is_multiple_of(16) {
            kill::before_step(&call, "ADD", number / 16 % 16);
            call.del().ok();
        }
        given(call.add())
    };
    let mut all = Vec::new();
    for quarter in 0..4 {
        all.extend(in_parallel(16, quarter * 256..(quarter + 1) * 256, start).concat());
        let requests = proxy.take_seen().len();
        assert!(
            requests <= 512 * 5 / 4,
            "quarter {quarter} made {requests} requests for 512 addresses"
        );
    }
    assert_eq!(BTreeSet::from_iter(&all).len(), 2048);
    assert_eq!(rig.held(), sorted(all));
}

#[test]
fn churn_at_nine_tenths_full_never_doubles_an_address_or_says_exhausted() {
    const PODS: usize = 54;
    const ROUNDS: usize = 8;
    for rig in Rig::both() {
        let (pod, live) = (Pod::create(), Mutex::new(BTreeSet::new()));
        let keys = json!({"range": "10.40.0.1-10.40.0.60/24", "timeout": 35});
        let call = |round: usize, position: usize| {
            as_pod(
                &rig.call_on(&format!("node-{}", position % 8), &keys, &pod),
                &format!("job-{round}-{position}"),
            )
        };
        let mut job = vec![None; PODS];
        for round in 1..=ROUNDS {
            // Each pod of the old job goes as one of the new job comes. The last job has no successor.
            job = in_parallel(16, job.into_iter().enumerate(), |(position, old)| {
                if let Some(address) = old {
                    live.lock().unwrap().remove(&address);
                    call(round - 1, position).del().ok();
                }
                let new = (round < ROUNDS).then(|| given(call(round, position).add())[0]);
                assert!(
                    new.is_none_or(|address| live.lock().unwrap().insert(address)),
                    "{new:?} is live twice"
                );
                new
            });
        }
        rig.assert_empty();
    }
}
