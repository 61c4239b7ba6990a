//! `railyard doctor` on ACS and on GPU peer memory, with a stand-in for sysfs: the lab has neither.

use std::fs;

use support::Findings;
use support::operator::railyard;
use support::tree::Tree;

const REDIRECT: u16 = 0x1d;
const DIRECT_TRANSLATED: u16 = 0x40;

/// A bridge's config space, in which ACS is the second extended capability.
fn set_acs(tree: &Tree, path: &str, control: u16) {
    let mut config = vec![0; 4096];
    config[0x100..0x104].copy_from_slice(&0x1481_0001_u32.to_le_bytes());
    config[0x148..0x14c].copy_from_slice(&0x0001_000d_u32.to_le_bytes());
    config[0x14e..0x150].copy_from_slice(&control.to_le_bytes());
    fs::write(
        tree.add(path, ["060400", "1000", "c030", "pcieport"], 0)
            .join("config"),
        config,
    )
    .unwrap();
}

fn switch(number: u8) -> String {
    format!("0000:{number}0:00.0/0000:{number}1:00.0")
}

/// Three PCIe switches, each with a NIC and one of NVIDIA's GPUs.
fn node() -> Tree {
    let mut tree = Tree::default();
    for number in 1..=3 {
        let switch = switch(number);
        tree.add_nic(
            &format!("{switch}/0000:{number}2:00.0/0000:{number}3:00.0"),
            &format!("ens{number}"),
            1,
            0,
        );
        tree.add(
            &format!("{switch}/0000:{number}2:01.0/0000:{number}4:00.0"),
            ["030200", "10de", "2330", "nvidia"],
            0,
        );
        // Traffic within the switch never reaches the root port.
        set_acs(&tree, &format!("0000:{number}0:00.0"), REDIRECT);
    }
    tree
}

fn doctor(tree: &Tree) -> Findings {
    Findings::from_command(
        tree.command(&railyard("doctor --only node"))
            .env("NODENAME", "lab"),
    )
}

#[test]
fn a_rail_whose_path_to_its_gpu_is_redirected_is_named_among_its_siblings() {
    let tree = node();
    set_acs(
        &tree,
        &format!("{}/0000:12:00.0", switch(1)),
        REDIRECT | DIRECT_TRANSLATED,
    );
    doctor(&tree).has("ok node acs", &["all 3 rails have a direct path"]);
    set_acs(&tree, &format!("{}/0000:22:01.0", switch(2)), REDIRECT);
    doctor(&tree)
        .has("warning ens2 acs", &["ACS at 0000:22:01.0 sends"])
        .has(
            "warning ens2 acs",
            &["but 2 other rails have a direct path"],
        );
}

#[test]
fn nvidias_proprietary_driver_needs_a_module_to_lend_gpu_memory() {
    let tree = node();
    doctor(&tree).has("note node peer-memory", &["not loaded"]);
    for (module, taint, heading, part) in [
        ("nvidia", "OE", "ok", "DMA-BUF"),
        ("nvidia", "POE", "warning", "modprobe nvidia_peermem"),
        ("nvidia_peermem", "OE", "ok", "nvidia_peermem is loaded"),
    ] {
        Tree::write(&tree.path(&format!("sys/module/{module}/taint")), taint);
        doctor(&tree).has(&format!("{heading} node peer-memory"), &[part]);
    }
}
