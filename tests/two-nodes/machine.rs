//! A VM with a kubelet, whose PFs are cabled to a rack's leaves.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use support::fabric::Switches;
use support::{Process, lab, sh, wait_until};
use tempfile::TempDir;

/// The node `gpu-N` is on this port plus N of its leaves, and has that number in each of their subnets.
const FIRST_PORT: u8 = 10;

pub struct Machine {
    pub port: u8,
    files: TempDir,
    _vm: Process,
}

impl Machine {
    pub fn start(number: u8, switches: &Switches, rack: usize) -> Self {
        let (port, files) = (FIRST_PORT + number, tempfile::tempdir().unwrap());
        sh(&format!(
            "for tap in rail0 rail1 mgmt; do ip tuntap add m{number}-$tap mode tap; ip link set m{number}-$tap up; done
             ip link set m{number}-mgmt master mgmt; ip route add 10.244.{number}.0/24 via 10.0.2.{}",
            15 + number
        ));
        let addresses = [0, 1].map(|rail| {
            format!(
                "ip address add {}.{port}/24 dev rail{rail}",
                switches.leaf(rack, rail).subnet
            )
        });
        let (scripts, multus) = (
            lab::repository("tests/lab"),
            env!("CARGO_BIN_EXE_multus-stand-in"),
        );
        let in_vm = format!(
            "{}; tail -F /run/kubelet.log & exec {scripts:?}/node {multus}",
            addresses.join("; ")
        );
        let vm = Process::contained(&format!(
            "cd {:?}; LAB_MACHINE={number} LAB_MACHINE_FILES=$PWD exec {scripts:?}/vm --kernel new sh -ec '{in_vm}' >log 2>&1",
            files.path()
        ));
        // QEMU finds the taps only in its own namespace, and keeps them wherever they go afterwards.
        wait_until("QEMU has the taps", || {
            sh(&format!("ip link show m{number}-mgmt")).contains("LOWER_UP")
        });
        for rail in 0..2 {
            switches.plug(
                None,
                &format!("m{number}-rail{rail}"),
                switches.leaf(rack, rail),
                port,
            );
        }
        Self {
            port,
            files,
            _vm: vm,
        }
    }

    /// A tap does not tell the emulated NIC that its other end is down.
    pub fn set_carrier(&self, rail: usize, state: &str) {
        let mut monitor = UnixStream::connect(self.files.path().join("monitor")).unwrap();
        writeln!(monitor, "set_link rail{rail} {state}").unwrap();
        let (mut printed, mut chunk) = (String::new(), [0; 4096]);
        while printed.matches("(qemu)").count() < 2 {
            let length = monitor.read(&mut chunk).unwrap();
            assert_ne!(length, 0, "{printed}");
            printed += &String::from_utf8_lossy(&chunk[..length]);
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.files.path().join("log")).unwrap_or_default();
            let lines = Vec::from_iter(log.lines());
            eprintln!(
                "the end of the VM's output:\n{}",
                lines[lines.len().saturating_sub(20)..].join("\n")
            );
        }
    }
}
