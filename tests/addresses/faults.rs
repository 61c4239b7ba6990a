//! One fault at a time between the plugin and the API server.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::rig::merged;
use support::{Pod, sh};

use crate::proxy::Fate::{self, Delay, LandAndFail, LoseReply, Page, Pass, Stall, Throttle};
use crate::proxy::{EXPIRED_TOKEN, Proxy, SERVER_ERROR, UNAUTHORIZED};
use crate::rig::{EXHAUSTED, NODE, Rig, as_pod, given, ip};

fn range() -> Value {
    json!({"range": "10.40.0.0/24"})
}

fn hurried(keys: &Value) -> Value {
    merged(keys.clone(), &json!({"timeout": 1}))
}

fn rig_with_proxy() -> (Rig, Proxy, Pod) {
    let rig = Rig::on_cluster();
    let proxy = Proxy::before(&rig);
    (rig, proxy, Pod::create())
}

#[test]
fn a_passing_fault_costs_neither_the_call_nor_a_second_address() {
    let (rig, proxy, pod) = rig_with_proxy();
    let call = rig.call(&range(), &pod);
    for fault in [
        LoseReply,
        LandAndFail,
        Delay,
        Throttle(0),
        SERVER_ERROR,
        Page(404),
        Page(409),
        Page(502),
        Page(200),
    ] {
        for verb in ["ADD", "ADD", "DEL"] {
            // A repeated ADD's write is its second request.
            let is_repeat = verb == "ADD" && !rig.held().is_empty();
            proxy.script(&[Pass, fault, Pass][usize::from(!is_repeat)..]);
            call.run(verb).ok();
            proxy.deliver(|| true);
            assert_eq!(
                rig.held().len(),
                usize::from(verb == "ADD"),
                "{verb} after {fault:?}"
            );
        }
        rig.assert_empty();
    }
}

#[test]
fn retry_after_is_heeded() {
    let (rig, proxy, pod) = rig_with_proxy();
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let noted = arrivals.clone();
    proxy.set(move |_| {
        let mut noted = noted.lock().unwrap();
        noted.push(Instant::now());
        if noted.len() == 1 { Throttle(2) } else { Pass }
    });
    rig.call(&range(), &pod).add().ok();
    let arrivals = arrivals.lock().unwrap();
    assert!(arrivals[1] - arrivals[0] >= Duration::from_secs(2));
}

#[test]
fn a_server_that_stalls_throttles_or_fails_gives_try_later_in_every_verb() {
    for (fault, cause) in [
        (Stall, "no answer"),
        (Throttle(30), "429"),
        (SERVER_ERROR, "500"),
        (UNAUTHORIZED, "401"),
    ] {
        let (rig, proxy, pod) = rig_with_proxy();
        let result = rig.call(&range(), &pod).add().ok();
        proxy.script(&[fault]);
        let call = rig.call(&hurried(&range()), &pod);
        let message = call.add().body["msg"].to_string();
        assert!(
            message.contains(cause) || message.contains("time limit"),
            "{message}"
        );
        as_pod(&call, "new")
            .add()
            .refused(11, &["API server", "try again"]);
        call.check(&result).refused(11, &["try again"]);
        call.run("STATUS").refused(50, &["API server"]);
        call.del().refused(11, &["later call", "try again"]);
        call.with_none_valid().run("GC").refused(11, &["try again"]);
    }
}

#[test]
fn a_server_that_is_down_is_named_and_nothing_is_kept() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    // Nothing listens there, in the lab's own network namespace.
    fs::write(
        rig.kubeconfig(),
        fs::read_to_string(rig.kubeconfig())
            .unwrap()
            .replace(":6443", ":9"),
    )
    .unwrap();
    let keys = merged(range(), &json!({"timeout": 3}));
    rig.call(&keys, &pod).add().refused(
        11,
        &[
            "127.0.0.1:9",
            rig.kubeconfig().to_str().unwrap(),
            "try again",
        ],
    );
    rig.assert_empty();
}

#[test]
fn any_later_call_finishes_a_del_or_a_failed_add_that_could_not_reach_the_server() {
    let (rig, proxy, pod) = rig_with_proxy();
    let call = rig.call(&range(), &pod);
    for (verb, fates) in [
        ("DEL", &[UNAUTHORIZED][..]),
        ("ADD", &[LoseReply, UNAUTHORIZED]),
    ] {
        for later in ["ADD", "DEL"] {
            if verb == "DEL" {
                call.add().ok();
            }
            proxy.script(fates);
            call.run(verb).refused(11, &[]);
            assert_eq!(rig.held().len(), 1);
            assert!(rig.node_files()[0].parent().unwrap().ends_with("released"));
            proxy.script(&[Pass]);
            let other = as_pod(&call, "other").with("name", json!("another-network"));
            other.run(later).ok();
            assert!(
                rig.leases()
                    .iter()
                    .all(|lease| !lease.holder.to_string().contains(&pod.name))
            );
            other.del().ok();
            rig.assert_empty();
        }
    }
}

#[test]
fn a_delete_that_lands_late_spares_the_next_holder_even_if_that_is_the_same_attachment() {
    for next in ["same", "other"] {
        let (rig, proxy, pod) = rig_with_proxy();
        let call = |name| as_pod(&rig.call(&json!({"range": "10.40.0.7/32"}), &pod), name);
        call("same").add().ok();
        proxy.script(&[Delay, UNAUTHORIZED, Pass]);
        call("same").del().refused(11, &[]);
        let result = call(next).add().ok();
        assert_eq!(proxy.deliver(|| true), 1);
        call(next).check(&result).ok();
    }
}

#[test]
fn a_create_that_lands_after_the_del_is_freed_by_the_sweep() {
    let (rig, proxy, pod) = rig_with_proxy();
    proxy.script(&[Delay, Pass]);
    rig.call(&range(), &pod).add().ok();
    rig.call(&range(), &pod).del().ok();
    proxy.deliver(|| true);
    assert_eq!(rig.held().len(), 1);
    pod.crash();
    rig.sweep(NODE).unwrap();
    rig.assert_empty();
}

#[test]
fn a_list_whose_token_expires_starts_again() {
    let (rig, proxy, pod) = rig_with_proxy();
    let call = rig.call(&json!({"range": "10.40.0.0/29"}), &pod);
    (0..6).for_each(|number| _ = as_pod(&call, &format!("pod-{number}")).add().ok());
    let has_expired = AtomicBool::new(false);
    proxy.take_seen();
    proxy.set(move |request| {
        request.shrink_pages();
        if request.is_later_page() && !has_expired.swap(true, Ordering::Relaxed) {
            EXPIRED_TOKEN
        } else {
            Pass
        }
    });
    call.add().refused(EXHAUSTED, &["6 by pods"]);
    let lists: Vec<Fate> = proxy
        .take_seen()
        .into_iter()
        .filter(|(method, _)| method == "LIST")
        .map(|(_, fate)| fate)
        .collect();
    assert_eq!(lists[..5], [Pass, EXPIRED_TOKEN, Pass, Pass, Pass]);
}

#[test]
fn a_rotated_token_is_used_at_once_and_a_dead_one_is_named() {
    let (rig, first, second) = (Rig::on_cluster(), Pod::create(), Pod::create());
    let kubectl = |arguments: &str| {
        sh(&format!(
            "kubectl --namespace {} {arguments}",
            rig.cluster().namespace
        ))
    };
    let kubeconfig = fs::read_to_string(rig.kubeconfig()).unwrap();
    fs::write(
        rig.kubeconfig(),
        format!(
            "{}tokenFile: token}}}}]",
            kubeconfig.split_once("token: ").unwrap().0
        ),
    )
    .unwrap();
    let install = |token: &str| fs::write(rig.path("token"), format!("{token}\n")).unwrap();
    kubectl("create serviceaccount plugin");
    kubectl("create secret generic anchor");
    let dying =
        kubectl("create token plugin --bound-object-kind Secret --bound-object-name anchor");
    kubectl("delete secret anchor");
    let [one, other] = [(&first, "10.40.0.1/32"), (&second, "10.40.0.2/32")]
        .map(|(pod, range)| rig.call(&json!({"range": range}), pod));

    install(&kubectl("create token plugin"));
    one.add().refused(11, &["403", "leases", "grant"]);
    kubectl("create role plugin --resource leases --verb create,get,list,update,delete");
    kubectl(&format!(
        "create rolebinding plugin --role plugin --serviceaccount {}:plugin",
        rig.cluster().namespace
    ));
    support::wait_until("the role is in force", || one.add().succeeded);

    install(&dying);
    other
        .add()
        .refused(11, &["401", rig.kubeconfig().to_str().unwrap(), "renew"]);
    one.del().refused(11, &["401", "renew"]);
    assert_eq!(rig.held(), [ip("10.40.0.1")]);

    install(&kubectl("create token plugin"));
    assert_eq!(given(other.add()), rig.held());
    other.add().ok();
    other.del().ok();
    rig.assert_empty();
}
