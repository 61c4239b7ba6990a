//! A disk that is full or read-only, and files that are cut short, are named and cost no address.

use std::fs;

use serde_json::{Value, json};
use support::Pod;
use support::disk::{Disk, DiskFault, cut_short};
use support::kill::{self, Ending};

use crate::rig::{EXHAUSTED, NODE, Rig, given, ip};

fn two_addresses() -> Value {
    json!({"range": "10.40.0.6/31", "timeout": 30})
}

#[test]
fn a_faulty_disk_fails_add_and_a_del_that_it_fails_is_made_up_for_by_the_sweep() {
    for rig in Rig::both() {
        let (directory, disk) = (rig.data_dir(NODE), Disk::at(&rig.data_dir(NODE)));
        let named = [directory.to_str().unwrap(), "full or read-only"];
        for fault in [DiskFault::Full, DiskFault::OutOfInodes, DiskFault::ReadOnly] {
            let (attached, refused) = (Pod::create(), Pod::create());
            let call = |pod| rig.call(&two_addresses(), pod);
            let address = given(call(&attached).add());
            disk.suffer(fault);
            call(&refused).add().refused(5, &named);
            let del = call(&attached).del();
            disk.repair();
            if fault == DiskFault::Full {
                del.ok();
            } else {
                del.refused(5, &named);
                assert_eq!(rig.held(), address);
                // Multus sends no second DEL.
                attached.crash();
                rig.sweep(NODE).unwrap();
            }
            rig.assert_empty();
        }
    }
}

#[test]
fn a_disk_that_fills_at_any_step_leaves_add_with_all_or_nothing_and_does_not_stop_del() {
    let keys = json!({"range": "10.40.0.7/32", "ipRanges": [{"range": "fd40::7/128"}]});
    for rig in Rig::both() {
        let (disk, pod) = (Disk::at(&rig.data_dir(NODE)), Pod::create());
        let call = rig.call(&keys, &pod);
        let mut failed_adds = 0;
        for step in 0.. {
            let mut steps = 0..;
            let ending = kill::trace(&call, "ADD", |_| {
                steps
                    .next()
                    .filter(|&now| now == step)
                    .inspect(|_| disk.suffer(DiskFault::Full));
                false
            });
            let succeeded = ending == Ending::Finished { succeeded: true };
            assert_eq!(
                rig.held().len(),
                if succeeded { 2 } else { 0 },
                "step {step}"
            );
            failed_adds += usize::from(!succeeded);
            call.del().ok();
            disk.repair();
            rig.assert_empty();
            if steps.start <= step {
                break;
            }
        }
        assert!(failed_adds > 2, "only {failed_adds} ADDs met the full disk");
    }
}

#[test]
fn a_record_that_is_cut_short_keeps_a_live_pod_its_address_and_a_dead_one_loses_it() {
    for rig in Rig::both() {
        let (pod, next) = (Pod::create(), Pod::create());
        let call = |pod| rig.call(&json!({"range": "10.40.0.7/32"}), pod);
        let result = call(&pod).add().ok();
        cut_short(&rig.node_files()[0]);
        call(&pod).check(&result).ok();
        call(&next).add().refused(EXHAUSTED, &["1 by pods"]);
        pod.crash();
        assert_eq!(given(call(&next).add()), [ip("10.40.0.7")]);
        call(&pod).del().ok();
        assert_eq!(rig.held(), [ip("10.40.0.7")]);
        call(&next).del().ok();
        rig.assert_empty();
    }
}

#[test]
fn a_lease_file_that_is_cut_short_holds_its_address_and_is_named_until_it_is_deleted() {
    let (rig, pod, next) = (Rig::on_files(), Pod::create(), Pod::create());
    let (call, file) = (
        |pod| rig.call(&json!({"range": "10.40.0.7/32"}), pod),
        rig.data_dir(NODE).join("leases/10.40.0.7.json"),
    );
    call(&pod).add().ok();
    cut_short(&file);
    call(&pod).del().ok();
    call(&next)
        .add()
        .refused(EXHAUSTED, &["damaged", file.to_str().unwrap()]);
    fs::remove_file(file).unwrap();
    assert_eq!(given(call(&next).add()), [ip("10.40.0.7")]);
}
