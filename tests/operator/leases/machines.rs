//! The ways in which a machine comes to have a node's state, against each verb and sweep that could act on it.

use std::{fs, thread};

use nix::sched::{CloneFlags, unshare};
use support::operator::{Run, railyard};
use support::{Pod, sh};

use super::world::{World, only};

const STATE: &str = "/var/lib/cni/railyard/ipam";
const ONE: &str = "4c4c4544-0042-3510-8054-b4c04f4e3233";
const OTHER: &str = "4c4c4544-0042-3510-8054-b4c04f4e3234";
const PLACEHOLDER: &str = "03000200-0400-0500-0006-000700080009";

/// A node's name, its machine ID and its firmware's ID.
type Machine = (&'static str, &'static str, &'static str);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Disk {
    Same,
    /// The pod's DEL had begun.
    Released,
    Empty,
}

/// Each way, with the machine that takes an address, the one that boots later, and whether that may free it.
const WAYS: [(&str, Machine, Machine, Disk, bool); 13] = [
    (
        "rebooted",
        ("a", "m1", ONE),
        ("a", "m1", ONE),
        Disk::Same,
        true,
    ),
    (
        "rebooted, with no ID in its firmware",
        ("a", "m1", ""),
        ("a", "m1", ""),
        Disk::Same,
        true,
    ),
    (
        "rebooted, and first seeing that ID",
        ("a", "m1", ""),
        ("a", "m1", ONE),
        Disk::Same,
        true,
    ),
    (
        "restored from a snapshot of before the pod",
        ("a", "m1", ONE),
        ("a", "m1", ONE),
        Disk::Empty,
        true,
    ),
    (
        "reimaged, or diskless",
        ("a", "m1", ONE),
        ("a", "m2", ONE),
        Disk::Empty,
        true,
    ),
    (
        "reimaged, with a placeholder",
        ("a", "m1", PLACEHOLDER),
        ("a", "m2", PLACEHOLDER),
        Disk::Empty,
        false,
    ),
    (
        "renamed, or cloned with its firmware's ID",
        ("a", "m1", ONE),
        ("b", "m1", ONE),
        Disk::Same,
        false,
    ),
    (
        "replaced",
        ("a", "m1", ONE),
        ("a", "m2", OTHER),
        Disk::Empty,
        false,
    ),
    (
        "replaced from the same image",
        ("a", "m1", ONE),
        ("a", "m1", OTHER),
        Disk::Empty,
        false,
    ),
    (
        "cloned",
        ("a", "m1", ONE),
        ("b", "m1", OTHER),
        Disk::Same,
        false,
    ),
    (
        "cloned in the middle of a DEL",
        ("a", "m1", ONE),
        ("b", "m1", OTHER),
        Disk::Released,
        false,
    ),
    (
        "cloned, and still under the old name",
        ("a", "m1", ONE),
        ("a", "m1", OTHER),
        Disk::Same,
        false,
    ),
    (
        "cloned, with no ID in its firmware",
        ("a", "m1", ""),
        ("b", "m1", ""),
        Disk::Same,
        false,
    ),
];

/// Does `work` in a boot of that machine: in a mount namespace, since the lab's own IDs cannot be changed.
fn on<T: Send>(
    (_, machine_id, product_uuid): Machine,
    boot_id: &str,
    work: impl FnOnce() -> T + Send,
) -> T {
    let inside = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        sh(&format!(
            "mount -t tmpfs none /sys/class; mkdir -p /sys/class/dmi/id; cd /sys/class
             echo {product_uuid} >dmi/id/product_uuid; echo {machine_id} >id; mount --bind id /etc/machine-id
             echo {boot_id} >boot; mount --bind boot /proc/sys/kernel/random/boot_id"
        ));
        work()
    };
    thread::scope(|scope| scope.spawn(inside).join().unwrap())
}

#[test]
fn only_the_machine_that_took_an_address_frees_it_or_takes_it_over() {
    let (world, pod, other) = (World::create(), Pod::create(), Pod::create());
    let mut config = only("10.1.0.1");
    config["cniVersion"] = "1.1.0".into();
    let call = |(name, ..): Machine, pod: &Pod| world.ipam(&config, pod).env("NODENAME", name);
    for (way, first, later, disk, is_own) in WAYS {
        for action in [
            "DEL",
            "GC",
            "ADD of the same container",
            "ADD of another",
            "sweep",
        ] {
            world.delete_all(super::world::LEASES);
            _ = fs::remove_dir_all(STATE);
            on(first, "first", || call(first, &pod).add().ok());
            match disk {
                Disk::Same => {}
                Disk::Released => _ = sh(&format!("mv {STATE}/attached/* {STATE}/released")),
                Disk::Empty => fs::remove_dir_all(STATE).unwrap(),
            }
            let before = world.cluster.leases();
            let printed = on(later, "later", || match action {
                "DEL" => call(later, &pod).del().log,
                "GC" => call(later, &pod).with_none_valid().run("GC").log,
                "ADD of the same container" => call(later, &pod).add().log,
                "ADD of another" => call(later, &other).add().log,
                _ => {
                    let mut sweep = railyard(&format!(
                        "sweep --only node --node {} -n {}",
                        later.0, world.cluster.namespace
                    ));
                    Run::from_command(sweep.env("KUBECONFIG", world.agent_kubeconfig())).stdout
                }
            });
            assert_eq!(
                world.cluster.leases() != before,
                is_own,
                "{action} on a machine that is {way}: {printed}"
            );
            assert!(
                action != "sweep" || is_own || printed.contains("kept"),
                "the sweep of one that is {way}: {printed}"
            );
        }
    }
}
