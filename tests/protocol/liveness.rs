//! Proving a sandbox alive or gone.

use std::net::UdpSocket;
use std::process::{Command, Stdio};

use netlink::Netlink;
use sandbox::{Liveness, Observer, Sandbox};
use support::{Netns, sh, wait_until};

fn identified(netns: &Netns) -> Sandbox {
    Observer::new()
        .unwrap()
        .identify(&netns.open(), netns.path())
        .unwrap()
}

fn liveness(sandbox: &Sandbox) -> Liveness {
    Observer::new().unwrap().liveness(sandbox)
}

#[track_caller]
fn assert_alive(sandbox: &Sandbox) {
    let Liveness::Alive(namespace) = liveness(sandbox) else {
        panic!("it is {:?}", liveness(sandbox))
    };
    assert_eq!(
        Netlink::open_in(&namespace).unwrap().cookie().unwrap(),
        sandbox.cookie
    );
}

#[track_caller]
fn wait_until_gone(sandbox: &Sandbox) {
    wait_until("the sandbox is gone", || {
        matches!(liveness(sandbox), Liveness::Gone)
    });
}

#[test]
fn a_sandbox_is_gone_once_its_namespace_is_even_if_another_takes_its_path() {
    let first = Netns::new("reused");
    let sandbox = identified(&first);
    assert_alive(&sandbox);
    first.destroy();
    let _second = Netns::named(first.name());
    wait_until_gone(&sandbox);
}

#[test]
fn a_process_keeps_an_unmounted_sandbox_alive() {
    let netns = Netns::new("held");
    let sandbox = identified(&netns);
    let mut process = netns.enter(|| Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
    netns.unmount();
    assert_alive(&sandbox);
    process.wait().unwrap();
    wait_until_gone(&sandbox);
}

#[test]
fn an_open_file_or_a_mount_elsewhere_keeps_it_alive() {
    let netns = Netns::new("open");
    let sandbox = identified(&netns);
    let elsewhere = format!("{}-elsewhere", netns.path().display());
    let handle = netns.open();
    sh(&format!(
        "touch {elsewhere}; mount --bind {} {elsewhere}",
        netns.path().display()
    ));
    netns.destroy();
    assert_alive(&sandbox);
    sh(&format!("umount --lazy {elsewhere}"));
    assert_alive(&sandbox);
    drop(handle);
    wait_until_gone(&sandbox);
}

#[test]
fn a_sandbox_that_only_a_socket_holds_is_not_gone() {
    let netns = Netns::new("socket");
    let sandbox = identified(&netns);
    let socket = netns.enter(|| UdpSocket::bind("127.0.0.1:0").unwrap());
    netns.destroy();
    // Another test's search may have it open for a moment, and so make it findable.
    wait_until("it is unknown", || match liveness(&sandbox) {
        Liveness::Gone => panic!("a live namespace was called gone"),
        Liveness::Alive(_) => false,
        Liveness::Unknown(reason) => reason.contains("socket"),
    });
    drop(socket);
    wait_until_gone(&sandbox);
}

#[test]
fn a_sandbox_whose_number_went_to_another_namespace_is_gone() {
    let host = Netns::new("host");
    let (first, second) = (Netns::new("first"), Netns::new("second"));
    host.enter(|| {
        sh(&format!("ip netns set {} 7", first.name()));
        let sandbox = identified(&first);
        first.destroy();
        wait_until("the number is free", || {
            support::try_sh(&format!("ip netns set {} 7", second.name())).is_ok()
        });
        assert!(matches!(liveness(&sandbox), Liveness::Gone));
    });
}

#[test]
fn an_observer_outside_the_hosts_namespace_proves_nothing_gone() {
    let netns = Netns::new("unseen");
    let sandbox = identified(&netns);
    netns.destroy();
    wait_until_gone(&sandbox);
    let seen_by_agent = Netns::new("agent").enter(|| liveness(&sandbox));
    assert!(matches!(seen_by_agent, Liveness::Unknown(reason) if reason.contains("hostNetwork")));
}

#[test]
fn a_sandbox_of_an_earlier_boot_is_gone() {
    let netns = Netns::new("rebooted");
    assert!(matches!(
        liveness(&Sandbox {
            boot_id: "earlier".into(),
            ..identified(&netns)
        }),
        Liveness::Gone
    ));
}
