//! ADD when it is repeated, fails, is killed, or runs beside others.

use std::thread;

use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use support::kill::{self, Ending};
use support::{in_parallel, lab, sh};

use crate::guest::Guest;

/// Each name of the plugin, with the keys that change what it makes.
pub fn every_layout() -> [(&'static str, Value); 6] {
    [
        (
            "cni-sbr",
            json!({"remotePrefixes": ["10.40.8.0/24", "fd40:8::/64"]}),
        ),
        ("cni-sbr", json!({"unbound": "eth0"})),
        ("cni-sbr", json!({"table": 5000})),
        ("cni-sbr", json!({"addSourceHints": true})),
        ("sbr", json!({})),
        ("sbr", json!({"addSourceHints": true})),
    ]
}

#[test]
fn a_repeated_add_changes_nothing() {
    for (name, keys) in every_layout() {
        let guest = Guest::new();
        let call = guest.call_of(lab::executable(name), &guest.routed_rail(), keys.clone());
        let (result, state) = (call.add().ok(), guest.state());
        let mut steps = Vec::new();
        let ending = kill::trace(&call, "ADD", |step| {
            steps.push(step.to_owned());
            false
        });
        assert_eq!(
            (ending, steps),
            (Ending::Finished { succeeded: true }, vec!["exit".into()]),
            "{name} {keys}"
        );
        assert_eq!((call.add().ok(), guest.state()), (result, state));
    }
}

#[test]
fn an_add_with_another_config_gives_what_a_first_one_would() {
    let guest = Guest::new();
    let port = guest.routed_rail();
    let own = || {
        every_layout()
            .into_iter()
            .filter(|(name, _)| *name == "cni-sbr")
            .map(|(_, keys)| keys)
    };
    for keys in own() {
        let call = guest.attach(&port, keys.clone());
        let fresh = guest.state();
        for other in own() {
            guest.attach(&port, other.clone());
            call.add().ok();
            assert_eq!(guest.state(), fresh, "{other}, then {keys}");
        }
        call.del().ok();
    }
}

#[test]
fn a_new_link_under_an_old_name_takes_over_its_rules() {
    let guest = Guest::new();
    guest.attach(&guest.usual_rail(), json!({}));
    guest.ip("link del net1");
    guest.attach(
        &guest.rail("net1", &["10.40.7.70/24 via 10.40.7.1"]),
        json!({}),
    );
    assert_eq!(
        guest.way("10.9.9.9 oif net1"),
        "net1 via 10.40.7.1 table 100"
    );
    let left = guest.marked().join("\n");
    assert!(
        !left.contains("10.40.4.") && !left.contains("fd40:4:") && !left.contains(" 101"),
        "{left}"
    );
}

#[test]
fn an_add_whose_route_the_kernel_refuses_undoes_itself() {
    let guest = Guest::new();
    let call = guest.call_of(lab::executable("sbr"), &guest.routed_rail(), json!({}));
    // No rule names this table, so `sbr` takes it.
    guest.ip("route add fd40:6::/64 via fd40:4::2 table 101");
    let before = guest.state();
    call.add()
        .refused(999, &["fd40:6::/64 via fd40:4::2 table 101", "EEXIST"]);
    assert_eq!(guest.state(), before);
}

#[test]
fn an_add_that_fails_at_its_last_step_undoes_itself() {
    for (name, mut keys) in every_layout() {
        let guest = Guest::new();
        keys["sysctls"] = json!(true);
        let call = guest.call_of(lab::executable(name), &guest.routed_rail(), keys.clone());
        let before = guest.state();
        let with_read_only_sysctls = || {
            unshare(CloneFlags::CLONE_NEWNS).unwrap();
            sh("mount --bind -o ro /proc/sys /proc/sys");
            call.add()
        };
        let reply = thread::scope(|scope| scope.spawn(with_read_only_sysctls).join().unwrap());
        reply.refused(
            999,
            &["arp_ignore of net1", "Read-only", "\"sysctls\": false"],
        );
        assert_eq!(guest.state(), before, "{name} {keys}");
    }
}

#[test]
fn a_call_killed_at_any_step_is_finished_by_add_and_undone_by_del() {
    let guest = Guest::new();
    let call = guest.call(&guest.routed_rail(), json!({"unbound": "eth0"}));
    let before = guest.state();
    call.add().ok();
    let after = guest.state();
    for (killed, start) in [("ADD", "DEL"), ("DEL", "ADD")] {
        for (next, expected) in [("ADD", &after), ("DEL", &before)] {
            let mut steps = 0;
            while let (_, Ending::Killed(step)) = (
                call.run(start).ok(),
                kill::before_step(&call, killed, steps),
            ) {
                call.run(next).ok();
                assert_eq!(
                    &guest.state(),
                    expected,
                    "{killed} killed before step {steps} ({step}), then {next}"
                );
                steps += 1;
            }
            assert!(steps > 25, "{killed} had only {steps} steps");
        }
    }
}

#[test]
fn sixteen_interfaces_added_at_once_get_a_table_each() {
    let guest = Guest::new();
    let rail = |n| {
        guest.rail(
            &format!("net{n}"),
            &[&format!("10.40.{n}.50/24 via 10.40.{n}.1")],
        )
    };
    let calls: Vec<_> = (1..=16).map(|n| guest.call(&rail(n), json!({}))).collect();
    in_parallel(16, &calls, |call| call.add().ok());
    let table_of = |n| {
        let way = guest.way(&format!("10.9.9.9 from 10.40.{n}.50"));
        way.strip_prefix(&format!("net{n} via 10.40.{n}.1 table "))
            .unwrap()
            .parse()
            .unwrap()
    };
    let mut tables: Vec<u32> = (1..=16).map(table_of).collect();
    tables.sort_unstable();
    assert_eq!(tables, (100..116).collect::<Vec<_>>());
    in_parallel(16, &calls, |call| call.del().ok());
    assert_eq!(guest.marked(), [""; 0]);
}
