//! `"reserve": "device"`: a device keeps its address, and hands it from pod to pod without a request.

use std::fs;

use addresses::lease::Lease;
use addresses::node::DeviceRecord;
use addresses::protocol::Repair;
use serde_json::{Value, json};
use support::rig::merged;
use support::{Invocation, Pod, kill};

use crate::proxy::Fate::Pass;
use crate::proxy::{Proxy, SERVER_ERROR};
use crate::rig::{EXHAUSTED, NODE, Rig, given, ip};

const VF: &str = "0000:3b:00.2";
const OTHER_VF: &str = "0000:3b:00.3";

fn one() -> Value {
    json!({"range": "10.40.0.7/32"})
}

fn two() -> Value {
    json!({"range": "10.40.0.6/31"})
}

fn on_device(rig: &Rig, device: &str, keys: &Value, pod: &Pod) -> Invocation {
    let keys = merged(json!({"reserve": "device", "timeout": 2}), keys);
    rig.call(&keys, pod).with("deviceID", json!(device))
}

fn users(rig: &Rig) -> Vec<Option<String>> {
    let user = |lease: &Lease| Some(lease.user()?.pod.clone()?.name);
    rig.leases().iter().map(user).collect()
}

#[test]
fn after_its_first_add_a_device_hands_its_addresses_over_with_no_request_even_with_no_api_server() {
    let (rig, pods) = (Rig::on_cluster(), [(); 4].map(|()| Pod::create()));
    let proxy = Proxy::before(&rig);
    let dual_stack = json!({"ipRanges": [{"range": "10.40.0.0/24"}, {"range": "fd40::/64"}]});
    let [first, second, third, last] = pods
        .each_ref()
        .map(|pod| on_device(&rig, VF, &dual_stack, pod));
    let result = first.add().ok();
    assert_eq!(proxy.take_methods(), ["POST", "POST"]);
    first.check(&result).ok();
    let leases = rig.leases();

    proxy.take_methods();
    proxy.set(|_| SERVER_ERROR);
    second
        .add()
        .refused(11, &[&pods[0].name, VF, "end that pod"]);
    second.del().ok();
    assert_eq!(first.add().ok(), result);
    first.del().ok();
    assert_eq!(second.add().ok(), result);
    // A late or repeated DEL leaves the next pod alone.
    first.clone().with("prevResult", result.clone()).del().ok();
    third.add().refused(11, &[&pods[1].name]);
    pods[1].crash();
    assert_eq!(third.add().ok(), result);
    third.del().ok();
    assert_eq!(proxy.take_methods(), [""; 0]);
    assert_eq!(rig.leases(), leases);

    proxy.set(|_| Pass);
    third.check(&result).refused(100, &["replace the pod"]);
    let kubeconfig = fs::read_to_string(rig.kubeconfig()).unwrap();
    let nobody_listens = kubeconfig.replacen("127.0.0.1", "127.0.0.9", 1);
    assert_ne!(kubeconfig, nobody_listens);
    fs::write(rig.kubeconfig(), nobody_listens).unwrap();
    assert_eq!(last.add().ok(), result);
    last.del().ok();
}

#[test]
fn after_a_reboot_or_too_long_a_silence_an_add_confirms_and_never_takes_what_was_given_away() {
    let changes: [fn(&mut DeviceRecord); 2] = [
        |record| record.holder.boot_id = "an earlier boot".into(),
        |record| record.confirmed_until = sandbox::uptime().unwrap().as_secs(),
    ];
    for change in changes {
        let (rig, [pod, far]) = (Rig::on_cluster(), [(); 2].map(|()| Pod::create()));
        let (proxy, call) = (Proxy::before(&rig), on_device(&rig, VF, &two(), &pod));
        let address = given(call.add())[0];
        call.del().ok();
        rig.edit_device(NODE, VF, change);
        proxy.set(|_| SERVER_ERROR);
        call.add().refused(11, &["API server"]);
        call.del().ok();

        proxy.set(|_| Pass);
        proxy.take_methods();
        for _ in 0..2 {
            assert_eq!(given(call.add()), [address]);
            call.del().ok();
        }
        assert_eq!(proxy.take_methods(), ["GET", "PUT"]);

        rig.edit_device(NODE, VF, change);
        rig.remove_lease(address);
        let requesting = rig.call_on("node-b", &two(), &far);
        requesting
            .with("runtimeConfig", json!({"ips": [address]}))
            .add()
            .ok();
        assert_ne!(given(call.add()), [address]);
    }
}

#[test]
fn a_repair_names_the_pod_and_renews_the_confirmation_and_otherwise_asks_nothing() {
    let (rig, [first, second]) = (Rig::on_cluster(), [(); 2].map(|()| Pod::create()));
    let proxy = Proxy::before(&rig);
    let repair = || {
        proxy.take_methods();
        assert_eq!(rig.repair(NODE).unwrap(), []);
        proxy.take_methods().split_off(1)
    };
    on_device(&rig, VF, &one(), &first).add().ok();
    assert_eq!(
        (repair(), users(&rig)),
        (vec![], vec![Some(first.name.clone())])
    );
    on_device(&rig, VF, &one(), &first).del().ok();
    assert_eq!(repair(), ["PUT"]);
    assert_eq!(users(&rig), [None]);

    rig.edit_device(NODE, VF, |record| record.confirmed_until = 0);
    assert_eq!(repair(), ["GET"]);
    on_device(&rig, VF, &one(), &second).add().ok();
    assert_eq!(proxy.take_methods(), [""; 0]);
    repair();
    assert_eq!(
        (repair(), users(&rig)),
        (vec![], vec![Some(second.name.clone())])
    );
}

#[test]
fn an_add_never_gives_an_address_that_its_config_no_longer_allows_and_a_running_pod_keeps_its_own()
{
    let (rig, [first, second]) = (Rig::on_cluster(), [(); 2].map(|()| Pod::create()));
    let old = given(on_device(&rig, VF, &two(), &first).add())[0];
    let without_it = merged(two(), &json!({"exclude": [old]}));
    assert_eq!(given(on_device(&rig, VF, &without_it, &first).add()), [old]);
    on_device(&rig, VF, &without_it, &first).del().ok();
    for changed in [without_it, json!({"range": "10.41.0.0/24"})] {
        let call = on_device(&rig, VF, &changed, &second);
        assert_ne!(given(call.add()), [old]);
        call.del().ok();
    }
    let in_another_space = merged(two(), &json!({"network_name": "blue"}));
    on_device(&rig, VF, &in_another_space, &second).add().ok();
    assert_eq!(rig.leases().len(), 4);
    rig.give_back(NODE, VF).unwrap();
    assert_eq!(rig.leases()[0].address_key.space, "blue");
}

#[test]
fn both_modes_share_a_range_and_neither_gc_nor_a_sweep_nor_a_lost_lease_costs_a_device_its_address()
{
    let (rig, [first, plain, late]) = (Rig::on_cluster(), [(); 3].map(|()| Pod::create()));
    let call = on_device(&rig, VF, &two(), &first);
    let kept = given(call.add())[0];
    call.with_none_valid().run("GC").ok();
    first.crash();
    rig.sweep(NODE).unwrap();
    assert_ne!(given(rig.call(&two(), &plain).add()), [kept]);
    call.run("STATUS").ok();
    for is_lost in [false, true] {
        if is_lost {
            rig.remove_lease(kept);
        }
        for call in [
            rig.call(&two(), &late),
            on_device(&rig, OTHER_VF, &two(), &late),
        ] {
            call.add().refused(EXHAUSTED, &["1 by devices"]);
        }
    }
    assert!(matches!(
        rig.repair(NODE).unwrap()[..],
        [Repair::Recreated(_)]
    ));
    assert_eq!(given(on_device(&rig, VF, &two(), &late).add()), [kept]);
}

#[test]
fn an_idle_device_that_has_lost_its_address_takes_another_and_a_busy_one_reports_a_conflict() {
    let (rig, [pod, far]) = (Rig::on_cluster(), [(); 2].map(|()| Pod::create()));
    let call = on_device(&rig, VF, &one(), &pod);
    call.add().ok();
    rig.remove_lease(ip("10.40.0.7"));
    rig.call_on("node-b", &one(), &far).add().ok();
    for _ in 0..2 {
        assert!(matches!(
            rig.repair(NODE).unwrap()[..],
            [Repair::Conflict(..)]
        ));
    }
    call.del().ok();
    call.add().refused(EXHAUSTED, &["1 by pods"]);

    rig.call_on("node-b", &one(), &far).del().ok();
    call.add().ok();
    call.del().ok();
    rig.remove_lease(ip("10.40.0.7"));
    rig.call_on("node-b", &one(), &far).add().ok();
    assert!(matches!(rig.repair(NODE).unwrap()[..], [Repair::Lost(..)]));
    assert_eq!(
        given(on_device(&rig, VF, &two(), &pod).add()),
        [ip("10.40.0.6")]
    );
}

#[test]
fn a_node_that_has_lost_its_records_gets_them_back_from_the_leases_with_the_pod() {
    let (rig, [first, second]) = (Rig::on_cluster(), [(); 2].map(|()| Pod::create()));
    let dual_stack = json!({"ipRanges": [{"range": "10.40.0.0/24"}, {"range": "fd40::/64"}]});
    let [first, second] = [&first, &second].map(|pod| on_device(&rig, VF, &dual_stack, pod));
    let result = first.add().ok();
    rig.lose_records();
    assert!(matches!(
        rig.repair(NODE).unwrap()[..],
        [Repair::Recorded(_), Repair::Recorded(_)]
    ));
    rig.give_back(NODE, VF).unwrap();
    first.check(&result).ok();
    first.del().ok();
    assert_eq!(second.add().ok(), result);
    second.del().ok();
    rig.give_back(NODE, VF).unwrap();
    rig.assert_empty();
}

#[test]
fn a_pod_whose_own_record_is_lost_keeps_the_address_until_its_del() {
    let (rig, [first, second]) = (Rig::on_cluster(), [(); 2].map(|()| Pod::create()));
    let [first, second] = [&first, &second].map(|pod| on_device(&rig, VF, &one(), pod));
    let result = first.add().ok();
    fs::remove_dir_all(rig.data_dir(NODE).join("ipam/attached")).unwrap();
    rig.give_back(NODE, VF).unwrap();
    second.add().refused(11, &["may still be using"]);
    first.check(&result).ok();
    first.del().ok();
    assert_eq!(second.add().ok(), result);
}

#[test]
fn a_sweep_leaves_alone_the_addresses_of_a_network_with_another_data_dir() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let call = on_device(
        &rig,
        VF,
        &merged(one(), &json!({"dataDir": rig.path("other")})),
        &pod,
    );
    call.add().ok();
    call.del().ok();
    assert_eq!(rig.repair(NODE).unwrap(), []);
    rig.give_back(NODE, VF).unwrap();
    assert_eq!(rig.held(), [ip("10.40.0.7")]);
}

#[test]
fn an_address_that_is_to_be_excluded_goes_to_no_further_pod_even_if_the_device_is_never_idle() {
    let (rig, [first, second]) = (Rig::on_cluster(), [(); 2].map(|()| Pod::create()));
    let [first, second] = [&first, &second].map(|pod| on_device(&rig, VF, &two(), pod));
    let unwanted = given(first.add())[0];
    rig.session(async |session| {
        session
            .exclude("", unwanted.into(), "a printer")
            .await
            .unwrap()
    });
    assert_eq!(rig.repair(NODE).unwrap(), []);
    assert_eq!(given(first.add()), [unwanted]);
    assert_eq!(rig.repair(NODE).unwrap(), []);
    first.del().ok();
    assert_ne!(given(second.add()), [unwanted]);
    assert!(matches!(
        rig.repair(NODE).unwrap()[..],
        [Repair::Excluded(_)]
    ));
    let mut exclusions = rig.leases();
    exclusions.retain(Lease::is_exclusion);
    assert_eq!(exclusions[0].address_key.address, unwanted);
}

#[test]
fn a_declined_address_leaves_its_device_and_a_requested_one_ends_with_its_pod() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let call = on_device(&rig, VF, &json!({"range": "10.40.0.0/24"}), &pod);
    let declined = given(call.add())[0];
    let answer = json!([{"address": declined, "mac": "02:00:00:00:00:01"}]).to_string();
    let kept = given(call.clone().env("RAILYARD_DECLINED", answer).add())[0];
    assert_ne!(kept, declined);
    call.del().ok();
    let held = rig.held();

    let free = ["10.40.0.1", "10.40.0.2", "10.40.0.3"].map(ip);
    let free = free.iter().find(|address| !held.contains(address)).unwrap();
    let requesting = call.clone().with("runtimeConfig", json!({"ips": [free]}));
    assert_eq!(given(requesting.add()), [*free]);
    requesting.del().ok();
    assert_eq!((given(call.add()), rig.held()), (vec![kept], held));
}

#[test]
fn an_add_that_is_killed_at_any_step_leaves_the_device_one_address_for_the_next_pod() {
    let rig = Rig::on_cluster();
    for step in 0.. {
        let [killed, next] = [(); 2].map(|()| Pod::create());
        let range = json!({"range": "10.40.0.0/24"});
        let [killed, next] = [&killed, &next].map(|pod| on_device(&rig, VF, &range, pod));
        let was_killed = matches!(
            kill::before_step(&killed, "ADD", step),
            kill::Ending::Killed(_)
        );
        killed.del().ok();
        assert_eq!(given(next.add()), rig.held(), "step {step}");
        next.del().ok();
        rig.give_back(NODE, VF).unwrap();
        assert_eq!(rig.held().len(), 0, "step {step}");
        if !was_killed {
            return assert!(step > 5);
        }
    }
}

#[test]
fn reserve_is_read_in_any_letter_case_and_its_mistakes_are_named_and_change_nothing() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    let with = |keys: Value| on_device(&rig, VF, &merged(one(), &keys), &pod);
    let cases: [(Invocation, &[&str]); 5] = [
        (
            with(json!({"reserve": "vf"})),
            &["ipam.reserve", "vf", "pod or device"],
        ),
        (with(json!({"reserve": true})), &["ipam.reserve", "true"]),
        (
            with(json!({"datastore": "file"})),
            &["ipam.reserve", "ipam.datastore"],
        ),
        (
            with(json!({})).with("deviceID", Value::Null),
            &["deviceID is missing", "resourceName"],
        ),
        (
            with(json!({})).with("deviceID", json!("../3")),
            &["ipam.reserve", "../3", "PCI address"],
        ),
    ];
    for (call, parts) in cases {
        call.add().refused(7, parts);
        call.del().ok();
        rig.assert_empty();
    }
    for (reserve, left) in [(Value::Null, 0), (json!("Pod"), 0), (json!("DEVICE"), 1)] {
        let call = with(json!({"reserve": reserve}));
        call.add().ok();
        call.del().ok();
        assert_eq!(rig.leases().len(), left, "{reserve}");
    }
    // The same device, as lspci writes it.
    with(json!({}))
        .with("deviceID", json!("3B:00.2"))
        .add()
        .ok();
}
