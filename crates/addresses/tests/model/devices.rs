//! Scenarios in which node 0's device keeps its address, beside pods that take their own from the same range.

use std::time::Duration;

use addresses::config::Reserve;
use addresses::node::{CONFIRMED_FOR, FREE_AFTER};

use crate::calls::Call::{Add, Del, Exclude, GiveBack, Repair, TakeAhead};
use crate::calls::{Pod, REBOOTED};
use crate::system::Event::{self, FreeMarked, Mark, Reboot, SandboxDies, TimePasses};
use crate::system::System;
use crate::world::Preconditions;
use crate::{A, FAR, NEIGHBOUR, ONE, assert_has_duplicate, call, calls, verify, verify_system};

const FIRST: Pod = Pod {
    container: 4,
    sandbox: 6,
    reserve: Reserve::Device,
    ..A
};
const SECOND: Pod = Pod {
    container: 5,
    sandbox: 7,
    ..FIRST
};
const AFTER_REBOOT: Pod = Pod {
    node: REBOOTED,
    container: 6,
    sandbox: 8,
    ..FIRST
};
const FAR_DEVICE: Pod = Pod {
    reserve: Reserve::Device,
    ..FAR
};

fn without_faults(threads: Vec<Vec<Event>>) -> System {
    System::new(threads, 0, Preconditions::Both)
}

#[test]
fn the_address_is_handed_over_only_after_the_last_holders_del_or_death() {
    for end in [call(Del(FIRST)), SandboxDies(FIRST)] {
        verify(
            1,
            vec![
                vec![call(Add(FIRST, ONE)), end],
                calls([Add(SECOND, ONE), Add(SECOND, ONE)]),
            ],
        );
    }
}

#[test]
fn late_messages_of_giving_back_harm_neither_the_next_pod_nor_a_rival() {
    verify(
        2,
        vec![
            calls([TakeAhead(0, ONE), GiveBack(0), Add(FIRST, ONE)]),
            calls([Add(FAR, ONE)]),
        ],
    );
}

#[test]
fn the_agent_never_gives_back_what_a_pod_is_being_given() {
    let pods = calls([TakeAhead(0, ONE), Add(FIRST, ONE), Add(NEIGHBOUR, ONE)]);
    verify(1, vec![pods, calls([GiveBack(0), Repair(0)])]);
}

/// The node starts one more pod after the mark, and is then out of touch for `time`.
fn declared_gone(time: Duration) -> Vec<Event> {
    vec![
        call(TakeAhead(0, ONE)),
        Mark,
        call(Add(FIRST, ONE)),
        SandboxDies(FIRST),
        TimePasses(time),
        FreeMarked,
        call(Add(SECOND, ONE)),
    ]
}

#[test]
fn a_node_that_was_declared_gone_never_comes_back_with_an_address_that_was_given_away() {
    verify(1, vec![declared_gone(FREE_AFTER), calls([Add(FAR, ONE)])]);
    let too_soon = declared_gone(CONFIRMED_FOR - Duration::from_secs(1));
    assert_has_duplicate(without_faults(vec![too_soon, calls([Add(FAR, ONE)])]));
}

#[test]
fn a_confirmation_that_overlaps_the_mark_does_not_outlast_the_wait() {
    let events = vec![
        call(TakeAhead(0, ONE)),
        TimePasses(CONFIRMED_FOR - Duration::from_secs(1)),
        Mark,
        TimePasses(FREE_AFTER),
        FreeMarked,
        call(Add(FIRST, ONE)),
        call(Add(FAR, ONE)),
    ];
    verify(1, vec![events, calls([Repair(0)])]);
}

#[test]
fn the_first_add_after_a_reboot_confirms_whatever_the_clock_says() {
    let events = vec![
        call(Add(FIRST, ONE)),
        Mark,
        Reboot,
        FreeMarked,
        call(Add(AFTER_REBOOT, ONE)),
    ];
    verify(1, vec![events, calls([Add(FAR_DEVICE, ONE)])]);
}

#[test]
fn a_lost_record_is_written_again_and_its_pods_address_is_not_given_back() {
    let mut events = vec![call(Add(FIRST, ONE)), Event::DeviceRecordIsLost];
    events.extend(calls([
        Repair(0),
        GiveBack(0),
        Del(FIRST),
        Add(SECOND, ONE),
    ]));
    verify(1, vec![events, calls([Add(FAR, ONE)])]);
}

#[test]
fn a_clone_of_the_nodes_disk_does_not_use_the_devices_address() {
    let clone = vec![
        Event::DiskIsCloned,
        call(Repair(1)),
        call(Add(FAR_DEVICE, ONE)),
    ];
    verify(1, vec![calls([TakeAhead(0, ONE), Add(FIRST, ONE)]), clone]);
}

#[test]
fn an_operators_exclusion_waits_for_the_devices_pod() {
    let pods = calls([Add(FIRST, ONE), Del(FIRST), Add(SECOND, ONE)]);
    verify(1, vec![pods, calls([Exclude("10.0.0.1"), Repair(0)])]);
}

/// The backup lacks the device's Lease.
fn restore_beside_a_rival(rival: Pod) -> Vec<Vec<Event>> {
    let mut events = vec![Event::Backup, call(TakeAhead(0, ONE)), Event::Restore];
    events.extend(calls([Add(rival, ONE), Add(FIRST, ONE)]));
    vec![events, calls([Repair(0)])]
}

#[test]
fn after_a_restore_the_records_keep_a_neighbour_off_the_address_and_the_probe_another_node() {
    verify(1, restore_beside_a_rival(NEIGHBOUR));
    let mut probed = System::new(restore_beside_a_rival(FAR), 1, Preconditions::Both);
    probed.has_probe = true;
    verify_system(probed);
    assert_has_duplicate(without_faults(restore_beside_a_rival(FAR)));
}
