//! A MAC or an RDMA name that a pod asks for is on one function of the node.

use serde_json::{Value, json};
use support::host::{self, Vf};
use support::rig::{Rig, bury, host_link};
use support::{Pod, in_parallel};

use super::MAC;

fn with_mac(mac: &str) -> Value {
    json!({"runtimeConfig": {"mac": mac}, "ipam": {}})
}

#[test]
fn a_dead_holder_is_undone_first() {
    let (rig, old_vf, new_vf) = (Rig::start(), Vf::new(0, 0), Vf::new(0, 1));
    for keys in [
        with_mac(MAC),
        json!({"rdma": {"name": "fixed"}, "ipam": {}}),
    ] {
        let (old, new) = (Pod::create(), Pod::create());
        rig.call(&old_vf, &old, &keys).add().ok();
        bury(&old, &[&old_vf]);
        let call = rig.call(&new_vf, &new, &keys);
        call.add().ok();
        assert_eq!(
            host::snapshot()[&old_vf.address],
            rig.before[&old_vf.address]
        );
        call.del().ok();
        rig.assert_clean(&format!("after {keys}"));
    }
}

#[test]
fn among_pods_that_ask_at_once_one_gets_it_and_the_others_are_told_its_name() {
    let (rig, vfs, pods) = (
        Rig::start(),
        &Vf::all()[2..6],
        [(); 4].map(|()| Pod::create()),
    );
    let calls: Vec<_> = vfs
        .iter()
        .zip(&pods)
        .map(|(vf, pod)| rig.call(vf, pod, &with_mac(MAC)))
        .collect();
    let replies = in_parallel(4, &calls, |call| call.add());
    let winners: Vec<&Pod> = pods
        .iter()
        .zip(&replies)
        .filter(|(_, outcome)| outcome.succeeded)
        .map(|(pod, _)| pod)
        .collect();
    let [winner] = winners[..] else {
        panic!("{replies:?}")
    };
    for reply in replies.into_iter().filter(|reply| !reply.succeeded) {
        reply.refused(11, &[MAC, &format!("pod default/{} ", winner.name)]);
    }
    calls.iter().for_each(|call| _ = call.del().ok());
    rig.assert_clean("at the end");
}

#[test]
fn another_functions_own_mac_is_refused_even_while_a_pod_has_that_function() {
    let (rig, vf, other, pod, neighbour) = (
        Rig::start(),
        Vf::new(1, 0),
        Vf::new(0, 3),
        Pod::create(),
        Pod::create(),
    );
    let of_other = host_link(&other).unwrap().mac().unwrap().to_string();
    let of_pf = support::sh("cat /sys/class/net/rail0/address");
    rig.call(&vf, &pod, &with_mac(&of_other))
        .add()
        .refused(7, &[&of_other, &other.address]);
    rig.call(&vf, &pod, &with_mac(&of_pf))
        .add()
        .refused(7, &[&of_pf, "as its own"]);
    let holding = rig.call(&other, &neighbour, &with_mac(MAC));
    holding.add().ok();
    rig.call(&vf, &pod, &with_mac(&of_other))
        .add()
        .refused(11, &[&of_other, &neighbour.name]);
    holding.del().ok();
    let own = rig.call(&other, &pod, &with_mac(&of_other));
    own.add().ok();
    own.del().ok();
    rig.assert_clean("at the end");
}

#[test]
fn one_pods_vfs_of_two_pfs_may_share_a_mac_as_a_bonds_ports_do() {
    let (rig, pod) = (Rig::start(), Pod::create());
    let port = |rail, index| {
        rig.call(&Vf::new(rail, index), &pod, &with_mac(MAC))
            .ifname(&format!("port{rail}{index}"))
    };
    port(0, 0).add().ok();
    port(1, 0).add().ok();
    port(1, 1).add().refused(11, &[MAC]);
    _ = [port(0, 0), port(1, 0)].map(|call| call.del().ok());
    rig.assert_clean("at the end");
}
