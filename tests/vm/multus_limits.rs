//! The chain within what thick Multus's pod allows, on an emulated CPU that is itself many times slower than a node's.
//!
//! So a call that runs out of time is repeated, as by the kubelet. `tests/bench upstream DIRECTORY multus` allows no such thing.

use serde_json::{Value, json};
use support::cgroup::within_multus_limits;
use support::host::{self, PfAddresses, Vf};
use support::rig::merged;
use support::{Invocation, Pod, lab};

use crate::chain::installed_cluster;

#[test]
fn eight_rails_come_and_go_within_a_tenth_of_a_cpu_and_50_mib() {
    let (_pfs, cluster, before, pod) = (
        PfAddresses::add(),
        installed_cluster(),
        host::snapshot(),
        Pod::create(),
    );
    let plugins = lab::two_rails_without_reserve()["plugins"].take();
    let chain = |(number, vf): (usize, &Vf)| {
        [&plugins[0], &plugins[1]].map(|plugin| {
            let config = merged(
                json!({"cniVersion": "1.0.0", "name": "rails", "deviceID": vf.address}),
                plugin,
            );
            Invocation::new(plugin["type"].as_str().unwrap(), &config)
                .pod(&pod)
                .ifname(&format!("net{number}"))
        })
    };
    let rails: Vec<[Invocation; 2]> = (1..).zip(&Vf::all()).map(chain).collect();

    let attach = |device: &Invocation| {
        (0..3)
            .map(|_| device.add())
            .find(|reply| reply.body["code"] != 11)
            .unwrap()
            .ok()
    };
    let add = |[device, routes]: &[Invocation; 2]| {
        routes.clone().with("prevResult", attach(device)).add().ok()
    };
    let (results, adding): (Vec<Value>, _) =
        within_multus_limits(|| rails.iter().map(add).collect());
    assert_eq!(
        (
            pod.netns.enter(host::rdma_devices).len(),
            cluster.holders().len()
        ),
        (8, 8)
    );

    let ((), deleting) = within_multus_limits(|| {
        for (chain, result) in rails.iter().zip(results).rev() {
            chain
                .iter()
                .rev()
                .for_each(|call| _ = call.clone().with("prevResult", result.clone()).del().ok());
        }
    });
    assert_eq!(host::snapshot(), before);
    support::wait_until("every address is free", || {
        rails.iter().all(|chain| chain[0].del().succeeded) && cluster.holders().is_empty()
    });
    for usage in [adding, deleting] {
        assert!(usage.throttled > 0 && usage.killed == 0, "{usage:?}");
    }
}
