//! Seeded operations from several nodes under every fault at once, and a check of what they did.
//!
//! `RAILYARD_HISTORY_OPERATIONS` and `RAILYARD_HISTORY_SEED` scale and vary the run. The seed fixes each node's
//! choices and the order of faults; how they interleave is the scheduler's.

mod device;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Mutex;

use fastrand::Rng;
use support::SpareServer;
use support::rig::scale;

use crate::proxy::Fate::{self, Delay, LandAndFail, LoseReply, Pass, Stall, Throttle};
use crate::proxy::{EXPIRED_TOKEN, Proxy, Request, SERVER_ERROR, UNAUTHORIZED};
use crate::rig::Rig;
use workload::{Event, Workload};

/// One request in five meets one of these.
const FAULTS: [Fate; 12] = [
    LoseReply,
    LoseReply,
    LoseReply,
    Delay,
    Delay,
    Delay,
    LandAndFail,
    Throttle(0),
    Throttle(1),
    SERVER_ERROR,
    UNAUTHORIZED,
    Stall,
];

fn inject_faults(proxy: &Proxy, seed: u64, faults: &'static [Fate], tamper: fn(&mut Request)) {
    let random = Mutex::new(Rng::with_seed(seed));
    proxy.set(move |request| {
        tamper(request);
        request.shrink_pages();
        let mut random = random.lock().unwrap();
        match request.is_later_page() {
            true if random.u8(..16) == 0 => EXPIRED_TOKEN,
            false if random.u8(..5) == 0 => *random.choice(faults).unwrap(),
            _ => Pass,
        }
    });
}

/// The first address that was given while another pod was using it.
fn duplicate_in(history: &[Event]) -> Option<String> {
    let mut users = BTreeMap::<IpAddr, &str>::new();
    for (time, event) in history.iter().enumerate() {
        match event {
            Event::Ended(pod) => users.retain(|_, user| user != pod),
            Event::Declined => {}
            Event::Given(pod, addresses) => {
                for address in addresses {
                    if let Some(user) = users.insert(*address, pod).filter(|user| user != pod) {
                        return Some(format!(
                            "event {time}: {pod} was given {address}, which {user} was using"
                        ));
                    }
                }
            }
        }
    }
    None
}

/// The first pod whose repeated ADD gave other addresses than it had.
fn changed_pod_in(history: &[Event]) -> Option<&String> {
    let mut given = BTreeMap::new();
    history.iter().find_map(|event| match event {
        Event::Ended(pod) => given.remove(pod).and(None),
        Event::Declined => None,
        Event::Given(pod, addresses) => given
            .insert(pod, addresses)
            .filter(|had| *had != addresses)
            .map(|_| pod),
    })
}

#[test]
fn under_every_fault_no_address_is_held_twice_and_none_is_leaked() {
    let (operations, seed) = (
        scale("RAILYARD_HISTORY_OPERATIONS", 800),
        scale("RAILYARD_HISTORY_SEED", 1),
    );
    let (rig, mut server) = (Rig::on_cluster(), SpareServer::start(&[]));
    let proxy = Proxy::before_port(&rig, SpareServer::PORT);
    server.wait_until_ready();
    inject_faults(&proxy, seed, &FAULTS, |_| {});
    let mut workload = Workload::new(&rig, &proxy, seed);
    workload.run(operations / 2, || {});
    workload.run(operations / 8, || server.restart());
    server.wait_until_ready();
    workload.run(operations - operations / 2 - operations / 8, || {});

    proxy.set(|_| Pass);
    proxy.deliver(|| true);
    let history = workload.history();
    assert_eq!(duplicate_in(&history), None);
    assert_eq!(changed_pod_in(&history), None);
    let in_use = workload.sweep_what_is_not_in_use();
    let held = BTreeSet::from_iter(
        rig.leases()
            .iter()
            .map(|lease| (lease.holder.to_string(), lease.address_key.address)),
    );
    assert!(
        in_use.is_subset(&held),
        "{in_use:?} are in use, and the Leases are {held:?}"
    );
    workload.crash_and_sweep();
    rig.assert_empty();

    let mut fates = BTreeMap::<Fate, usize>::new();
    proxy
        .take_seen()
        .into_iter()
        .for_each(|(_, fate)| *fates.entry(fate).or_default() += 1);
    let successes = history
        .iter()
        .filter(|event| matches!(event, Event::Given(..)))
        .count();
    println!(
        "{operations} operations with seed {seed}: {successes} ADDs succeeded; requests: {fates:?}"
    );
    assert!(
        FAULTS
            .iter()
            .chain([&EXPIRED_TOKEN])
            .all(|fault| fates.contains_key(fault))
            && successes >= 20
    );
}

#[test]
fn a_clone_a_deleted_node_and_restores_leave_each_address_one_user_and_that_users_lease() {
    let (rig, seed) = (Rig::on_cluster(), scale("RAILYARD_HISTORY_SEED", 1));
    let proxy = Proxy::before(&rig);
    let mut workload = Workload::new(&rig, &proxy, seed);
    let assert_whole = |workload: &Workload| {
        assert_eq!(duplicate_in(&workload.history()), None);
        let held = BTreeSet::from_iter(
            rig.leases()
                .iter()
                .map(|lease| (lease.holder.to_string(), lease.address_key.address)),
        );
        let in_use = workload.sweep_what_is_not_in_use();
        assert!(
            !in_use.is_empty() && in_use.is_subset(&held),
            "{in_use:?} are in use, and the Leases are {held:?}"
        );
    };
    inject_faults(&proxy, seed, &[LoseReply, Delay, LandAndFail], |_| {});
    workload.run(48, || {});
    let clone = workload.clone_a_node();
    workload.run(48, clone);
    let cluster_sweep = workload.lose_a_node();
    workload.run(48, cluster_sweep);
    assert_eq!(duplicate_in(&workload.history()), None);

    workload.has_probe = true;
    let has_declined = |workload: &Workload| {
        workload
            .history()
            .iter()
            .any(|event| matches!(event, Event::Declined))
    };
    let restore = || {
        rig.held()
            .into_iter()
            .for_each(|address| rig.remove_lease(address))
    };
    assert!((0..20).any(|_| {
        workload.run(48, restore);
        has_declined(&workload)
    }));
    proxy.set(|_| Pass);
    proxy.deliver(|| true);
    workload.sweep_what_is_not_in_use();
    workload.repair();
    assert_whole(&workload);
}

#[test]
fn with_both_modes_on_one_range_reboots_releases_and_restores_leave_no_duplicate_and_no_leak() {
    const ROUND: u64 = 2000;
    let (operations, seed) = (
        scale("RAILYARD_HISTORY_OPERATIONS", 800),
        scale("RAILYARD_HISTORY_SEED", 1),
    );
    let rig = Rig::on_cluster();
    let proxy = Proxy::before(&rig);
    let mut workload = Workload::new(&rig, &proxy, seed).with_devices();
    let remove_all = || {
        rig.held()
            .into_iter()
            .for_each(|address| rig.remove_lease(address))
    };
    let mut requests = 0;
    for round in 0..operations.div_ceil(ROUND) {
        inject_faults(
            &proxy,
            seed + round,
            &[LoseReply, Delay, LandAndFail],
            |_| {},
        );
        // Only a restore needs the probe, which would hide any other duplicate.
        workload.has_probe = false;
        workload.run(operations.min(ROUND) * 9 / 10, || {});
        workload.has_probe = true;
        workload.run(operations.min(ROUND) / 10, remove_all);
        proxy.set(|_| Pass);
        proxy.deliver(|| true);
        workload.empty_the_nodes();
        remove_all();
        requests += proxy.take_seen().len();
    }
    let history = workload.history();
    assert_eq!(duplicate_in(&history), None);
    let count = |is_counted: fn(&&Event) -> bool| history.iter().filter(is_counted).count();
    let successes = count(|event| matches!(event, Event::Given(..)));
    let declines = count(|event| matches!(event, Event::Declined));
    println!(
        "{operations} operations with seed {seed}: {successes} ADDs succeeded, {declines} declined, {requests} requests"
    );
    assert!(successes as u64 >= operations / 20);
}

#[test]
fn without_a_deletes_preconditions_the_same_check_finds_a_duplicate() {
    let rig = Rig::on_cluster();
    let proxy = Proxy::before(&rig);
    inject_faults(&proxy, 1, &[Delay], |request| {
        if request.method == "DELETE" {
            request.body = b"{}".into();
        }
    });
    let mut workload = Workload::new(&rig, &proxy, 1);
    let duplicate = (0..60).find_map(|_| {
        workload.run(80, || {});
        duplicate_in(&workload.history())
    });
    println!(
        "{}",
        duplicate.expect("the check missed a protocol that is known to be broken")
    );
}
