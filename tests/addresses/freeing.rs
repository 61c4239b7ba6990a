//! Giving back what a dead pod held, and nothing else.

use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc;
use std::{fs, thread};

use addresses::lease::{Holder, Lease, PodHolder};
use addresses::store::Query;
use serde_json::{Value, json};
use support::rig::merged;
use support::{Pod, kill, wait_until};

use crate::proxy::{Fate, Proxy};
use crate::rig::{EXHAUSTED, NODE, Rig, given, ip};

fn only_address() -> Value {
    json!({"range": "10.40.1.17-10.40.1.17/24"})
}

/// Rewrites the store's one Lease, for what the lab cannot do to its own machine: reboot it, or replace it.
fn rewrite_pod_holder(rig: &Rig, change: impl FnOnce(&mut PodHolder)) {
    rig.session(async |session| {
        let stored = session.list(&Query::All).await.unwrap().remove(0);
        let mut pod_holder = stored.lease.pod_holder().unwrap().clone();
        change(&mut pod_holder);
        let lease = Lease {
            holder: Holder::Pod(Box::new(pod_holder)),
            ..stored.lease
        };
        session
            .replace(&lease, &stored.revision)
            .await
            .unwrap()
            .unwrap();
    });
}

fn from_an_earlier_boot(pod_holder: &mut PodHolder) {
    pod_holder.sandbox.as_mut().unwrap().boot_id = "earlier".into();
}

#[test]
fn fifty_dels_without_a_namespace_leave_nothing() {
    for rig in Rig::both() {
        for _ in 0..50 {
            let pod = Pod::create();
            rig.call(&only_address(), &pod).add().ok();
            pod.netns.destroy();
            rig.call(&only_address(), &pod)
                .env("CNI_NETNS", "")
                .del()
                .ok();
        }
        rig.assert_empty();
    }
}

#[test]
fn an_add_that_finds_its_range_full_frees_what_is_dead_and_not_what_lives() {
    for rig in Rig::both() {
        let (first, second) = (Pod::create(), Pod::create());
        rig.call(&only_address(), &first).add().ok();
        rig.call(&only_address(), &second)
            .add()
            .refused(EXHAUSTED, &[]);
        first.crash();
        assert_eq!(
            given(rig.call(&only_address(), &second).add()),
            [ip("10.40.1.17")]
        );
        rig.call(&only_address(), &second).del().ok();
        rig.assert_empty();
    }
}

#[test]
fn no_sweep_frees_an_unmounted_sandbox_that_a_process_or_a_socket_keeps_alive() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    rig.call(&only_address(), &pod).add().ok();
    let mut process = pod
        .netns
        .enter(|| Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
    let socket = pod
        .netns
        .enter(|| std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
    pod.netns.unmount();
    assert_eq!(rig.sweep(NODE).unwrap().freed, []);
    process.wait().unwrap();
    wait_until("the sweep says why it cannot tell", || {
        rig.sweep(NODE).unwrap().unknown.len() == 1
    });
    assert_eq!(rig.held().len(), 1);
    drop(socket);
    wait_until("the sweep frees it", || {
        rig.sweep(NODE).is_ok() && rig.node_files().is_empty()
    });
    for _ in 0..2 {
        rig.call(&only_address(), &pod).del().ok();
    }
    rig.assert_empty();
}

#[test]
fn a_reboot_frees_by_the_lease_alone_but_another_machine_of_the_same_name_does_not() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    rig.call(&only_address(), &pod).add().ok();
    rig.lose_records();
    rewrite_pod_holder(&rig, |pod_holder| {
        from_an_earlier_boot(pod_holder);
        (pod_holder.machine_id, pod_holder.product_uuid) = (Some("another".into()), None);
    });
    assert_eq!(rig.sweep(NODE).unwrap().unknown.len(), 1);
    rig.call(&only_address(), &pod)
        .with_none_valid()
        .run("GC")
        .ok();
    assert_eq!(rig.held().len(), 1);
    rewrite_pod_holder(&rig, |pod_holder| {
        pod_holder.machine_id =
            Some(sandbox::machine_id().expect("this test needs /etc/machine-id"))
    });
    assert_eq!(rig.sweep(NODE).unwrap().freed.len(), 1);
    rig.assert_empty();
}

#[test]
fn del_and_a_repeated_add_work_from_a_record_that_is_missing_empty_or_cut() {
    let keys = json!({"range": "10.40.1.0/24"});
    for rig in Rig::both() {
        for kept_bytes in [None, Some(0), Some(40)] {
            let (old, new) = (Pod::named("worker"), Pod::named("worker"));
            let damage = || match (kept_bytes, &rig.node_files()[0]) {
                (Some(length), file) => {
                    fs::write(file, &fs::read(file).unwrap()[..length]).unwrap()
                }
                (None, _) => rig.lose_records(),
            };
            let address = given(rig.call(&keys, &old).add());
            if kept_bytes.is_some() {
                damage();
                assert_eq!(given(rig.call(&keys, &old).add()), address);
            }
            damage();
            rewrite_pod_holder(&rig, from_an_earlier_boot);
            rig.call(&keys, &old).del().ok();
            assert_eq!(given(rig.call(&keys, &new).add()), rig.held());
            rig.call(&keys, &new).del().ok();
            rig.assert_empty();
        }
    }
}

#[test]
fn a_crashed_nodes_lease_stays_until_it_is_released_and_its_old_del_spares_the_next_holder() {
    let (rig, on_a, on_b) = (
        Rig::on_cluster(),
        Pod::named("worker"),
        Pod::named("worker"),
    );
    let (a, b) = (
        rig.call(&only_address(), &on_a),
        rig.call_on("node-b", &only_address(), &on_b),
    );
    a.add().ok();
    on_a.crash();
    assert_eq!(rig.sweep("node-b").unwrap().freed, []);
    b.add().refused(EXHAUSTED, &[]);
    rig.remove_lease(ip("10.40.1.17"));
    let result = b.add().ok();
    let leases = rig.cluster().leases();
    for _ in 0..2 {
        a.del().ok();
    }
    assert_eq!(rig.cluster().leases(), leases);
    b.check(&result).ok();
}

#[test]
fn a_late_del_at_any_step_of_the_next_holders_add_leaves_that_its_address() {
    for rig in Rig::both() {
        for step in 0.. {
            let (old, new) = (Pod::named("worker"), Pod::named("worker"));
            let (late, next) = (
                rig.call(&only_address(), &old),
                rig.call(&only_address(), &new),
            );
            let result = late.add().ok();
            old.crash();
            // The ADD may be stopped while it holds a lock that the DEL needs, so the DEL's time is short.
            let hurried = rig.call(&merged(only_address(), &json!({"timeout": 0.2})), &old);
            let mut steps = 0;
            let ending = kill::trace(&next, "ADD", |_| {
                _ = (steps == step).then(|| hurried.del());
                steps += 1;
                false
            });
            assert_eq!(
                ending,
                kill::Ending::Finished { succeeded: true },
                "step {step}"
            );
            late.del().ok();
            next.check(&result).ok();
            next.del().ok();
            rig.assert_empty();
            if step >= steps {
                break;
            }
        }
    }
}

/// Sweeps, and does `meanwhile` before the sweep's request of this number. False if it made fewer.
fn sweep_paused_at(rig: &Rig, proxy: &Proxy, request: usize, meanwhile: impl FnOnce()) -> bool {
    let ((paused, is_paused), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
    let (ended, count, resumed) = (paused.clone(), Mutex::new(0..), Mutex::new(resumed));
    proxy.set(move |_| {
        if count.lock().unwrap().next() == Some(request) {
            _ = paused.send(true);
            _ = resumed.lock().unwrap().recv();
        }
        Fate::Pass
    });
    thread::scope(|scope| {
        scope.spawn(move || ended.send(rig.sweep(NODE).map(|_| false).unwrap()));
        let was_paused = is_paused.recv().unwrap();
        was_paused.then(meanwhile);
        drop(resume);
        was_paused
    })
}

#[test]
fn a_pod_that_is_born_at_any_step_of_a_sweep_keeps_its_lease() {
    let rig = Rig::on_cluster();
    let proxy = Proxy::before(&rig);
    for request in 0.. {
        let (dead, newborn) = (Pod::create(), Pod::create());
        let result = rig.call(&only_address(), &dead).add().ok();
        dead.crash();
        let call = rig.call(&only_address(), &newborn);
        if !sweep_paused_at(&rig, &proxy, request, || _ = call.add().ok()) {
            assert_eq!(request, 3, "a list, the Lease's delete and the record's");
            break;
        }
        call.check(&result).ok();
        call.del().ok();
    }
}

#[test]
fn a_sweep_at_any_step_of_an_add_frees_nothing() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let call = rig.call(
        &json!({"range": "10.40.1.17/32", "ipRanges": [{"range": "fd40::/64"}]}),
        &pod,
    );
    let ending = kill::trace(&call, "ADD", |_| !rig.sweep(NODE).unwrap().freed.is_empty());
    assert_eq!(
        (ending, rig.held().len()),
        (kill::Ending::Finished { succeeded: true }, 2)
    );
    call.del().ok();
    rig.assert_empty();
}

#[test]
fn a_gc_that_lists_nothing_at_all_frees_only_what_is_proven_dead() {
    let (rig, pod) = (Rig::on_files(), Pod::create());
    let call = rig.call(&only_address(), &pod);
    call.add().ok();
    call.run("GC").ok();
    assert_eq!(rig.held().len(), 1);
    pod.crash();
    call.run("GC").ok();
    rig.assert_empty();
}
