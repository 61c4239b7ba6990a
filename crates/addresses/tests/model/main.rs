//! The protocol under a model checker: every interleaving, with lost replies, delayed requests and killed calls.
//!
//! `RAILYARD_MODEL_FAULTS` adds to each scenario's budget of faults.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a test panics to fail, and prints its count of states"
)]

mod calls;
mod devices;
mod replay;
mod system;
mod world;

use addresses::config::Reserve;
use stateright::{Checker, HasDiscoveries, Model};

use calls::Call::{self, Add, Del, Exclude, FinishReleased, FreeOrphans, Repair, Sweep, Unexclude};
use calls::Pod;
use replay::Position;
use system::{Event, NEVER_TWICE, System};
use world::Preconditions;

const ONE: &[&str] = &["10.0.0.1/32"];
const TWO: &[&str] = &["10.0.0.0/31"];
const DUAL_STACK: &[&str] = &["10.0.0.1/32", "fd00::1/128"];

const A: Pod = Pod {
    node: 0,
    container: 1,
    sandbox: 1,
    reserve: Reserve::Pod,
};
/// The same container ID in a new sandbox, as `cnitool` makes for a path that is used again.
const A_AGAIN: Pod = Pod { sandbox: 2, ..A };
const NEIGHBOUR: Pod = Pod {
    container: 2,
    sandbox: 3,
    ..A
};
const FAR: Pod = Pod {
    node: 1,
    container: 3,
    sandbox: 4,
    ..A
};
const FAR_SAME_ID: Pod = Pod {
    node: 1,
    sandbox: 5,
    ..A
};

fn call(call: Call) -> Event {
    Event::Call(Position::start(call))
}

fn calls<const N: usize>(calls: [Call; N]) -> Vec<Event> {
    calls.map(call).into()
}

fn verify(faults: u8, threads: Vec<Vec<Event>>) {
    verify_system(System::new(threads, faults, Preconditions::Both));
}

fn verify_system(mut system: System) {
    let more: u8 = std::env::var("RAILYARD_MODEL_FAULTS").map_or(0, |count| count.parse().unwrap());
    system.faults += more;
    let faults = system.faults;
    let checker = system.checker().spawn_dfs().join();
    println!(
        "{} states with up to {faults} faults",
        checker.unique_state_count()
    );
    checker.assert_properties();
}

/// The control: without the safeguard that a scenario is about, the checker must find a duplicate.
fn assert_has_duplicate(system: System) {
    system
        .checker()
        .finish_when(HasDiscoveries::AnyOf([NEVER_TWICE].into()))
        .spawn_dfs()
        .join()
        .assert_any_discovery(NEVER_TWICE);
}

fn add_del_add_beside_a_rival() -> Vec<Vec<Event>> {
    vec![
        calls([Add(A, ONE), Del(A), Add(A, ONE)]),
        calls([Add(FAR, ONE)]),
    ]
}

#[test]
fn late_messages_of_one_attachment_harm_neither_it_nor_a_rival() {
    verify(2, add_del_add_beside_a_rival());
}

#[test]
fn a_repeated_add_keeps_its_address_and_del_needs_no_record() {
    let mut own = calls([Add(A, TWO), Add(A, TWO)]);
    own.extend([Event::RecordIsLost(A), call(Del(A))]);
    verify(2, vec![own, calls([Add(FAR_SAME_ID, TWO)])]);
}

#[test]
fn a_sweep_spares_a_sandbox_that_is_born_meanwhile() {
    let reborn = vec![
        call(Add(A, ONE)),
        Event::SandboxDies(A),
        call(Add(A_AGAIN, ONE)),
    ];
    verify(2, vec![reborn, calls([Sweep(0)])]);
}

#[test]
fn an_add_into_a_full_range_takes_only_what_is_dead_or_released() {
    let dying = vec![call(Add(A, ONE)), Event::SandboxDies(A), call(Del(A))];
    verify(1, vec![dying, calls([Add(NEIGHBOUR, ONE)])]);
}

#[test]
fn finishing_a_del_spares_an_add_that_follows_it() {
    verify(
        2,
        vec![
            calls([Add(A, ONE), Del(A), Add(A, ONE)]),
            calls([FinishReleased(0)]),
        ],
    );
}

#[test]
fn a_dual_stack_add_undoes_only_its_own_half() {
    verify(
        2,
        vec![
            calls([Add(A, DUAL_STACK), Add(A, DUAL_STACK)]),
            calls([Add(FAR, &["fd00::1/128"])]),
        ],
    );
}

#[test]
fn an_exclusion_and_an_add_never_both_win() {
    verify(
        2,
        vec![
            calls([
                Exclude("10.0.0.1"),
                Unexclude("10.0.0.1"),
                Exclude("10.0.0.1"),
            ]),
            calls([Add(FAR, ONE)]),
        ],
    );
}

/// The backup has the Lease of a pod that has ended since, and lacks that of one that lives.
fn restore_beside_a_rival(rival: Pod) -> Vec<Vec<Event>> {
    let mut events = vec![
        call(Add(A, &["10.0.0.0/32"])),
        Event::Backup,
        call(Del(A)),
        call(Add(A_AGAIN, ONE)),
    ];
    events.extend([Event::Restore, call(Add(rival, ONE))]);
    vec![events, calls([Repair(0)])]
}

#[test]
fn after_a_restore_the_probe_keeps_another_nodes_pod_off_a_live_address() {
    let mut probed = System::new(restore_beside_a_rival(FAR), 1, Preconditions::Both);
    probed.has_probe = true;
    verify_system(probed);
    assert_has_duplicate(System::new(
        restore_beside_a_rival(FAR),
        0,
        Preconditions::Both,
    ));
}

#[test]
fn after_a_restore_the_records_keep_a_neighbour_off_it_with_no_probe() {
    verify(1, restore_beside_a_rival(NEIGHBOUR));
}

#[test]
fn a_repair_beside_a_del_leaves_nothing_even_if_it_has_written_the_record() {
    verify(
        1,
        vec![
            vec![
                call(Add(A, ONE)),
                Event::RecordIsLost(A),
                call(Del(A)),
                call(Add(FAR, ONE)),
            ],
            calls([Repair(0), Repair(0)]),
        ],
    );
}

#[test]
fn a_clone_of_a_nodes_disk_frees_nothing_of_that_node() {
    let mut clone = vec![Event::DiskIsCloned];
    clone.extend(calls([
        Sweep(1),
        Repair(1),
        Del(FAR_SAME_ID),
        Add(FAR_SAME_ID, ONE),
    ]));
    verify(1, vec![calls([Add(A, ONE), Del(A), Add(A, ONE)]), clone]);
}

#[test]
fn a_deleted_node_that_comes_back_spares_the_next_holder_of_its_address() {
    let mut lost = vec![call(Add(A, ONE)), Event::SandboxDies(A)];
    lost.extend(calls([
        FreeOrphans(A),
        Repair(0),
        Del(A),
        Add(NEIGHBOUR, ONE),
    ]));
    verify(1, vec![lost, calls([Add(FAR, ONE)])]);
}

#[test]
fn without_either_precondition_the_checker_finds_a_duplicate() {
    for weakened in [Preconditions::Neither, Preconditions::UidOnly] {
        assert_has_duplicate(System::new(add_del_add_beside_a_rival(), 1, weakened));
    }
}
