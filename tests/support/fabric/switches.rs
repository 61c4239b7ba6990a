//! Leaves and a spine, in namespaces. A leaf is a bridge that routes to the spine, and it runs `lldpd`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Netns, Process, lab, sh};

/// One leaf. Its ports are named `swpN`.
pub struct Leaf {
    /// `leaf-a`, `leaf-b` and so on.
    pub name: String,
    /// The first three bytes of its subnet, such as `192.168.8`.
    pub subnet: String,
    /// The leaf's links.
    pub netns: Netns,
    lldpd: Option<Process>,
    files: TempDir,
}

impl Leaf {
    /// Starts `lldpd`, in place of any earlier one. A frame holds for four intervals.
    pub fn start_lldp(&mut self, name: &str, interval: u32) {
        self.stop_lldp();
        let (files, lldpd, client) = (
            self.files.path(),
            lab::server("sbin/lldpd"),
            lab::server("sbin/lldpcli"),
        );
        let name = name.replace('\\', "\\\\");
        let config = format!(
            "configure system hostname '{name}'\nconfigure lldp portidsubtype ifname\nconfigure lldp tx-interval {interval}\n"
        );
        fs::write(files.join("config"), config).unwrap();
        // The user that Debian's package would have added.
        fs::write(files.join("passwd"), "_lldpd:x:0:0::/:/bin/false\n").unwrap();
        fs::write(files.join("group"), "_lldpd:x:0:\n").unwrap();
        let (netns, libraries) = (self.netns.name(), lab::server("lib/x86_64-linux-gnu"));
        self.lldpd = Some(Process::contained(&format!(
            "cd {files:?}; mount --bind passwd /etc/passwd; mount --bind group /etc/group; export LD_LIBRARY_PATH={libraries:?}
             exec ip netns exec {netns} sh -c 'mount -t tmpfs run /run; exec {lldpd:?} -d -I swp* -L {client:?} -O config' 2>log"
        )));
    }

    /// Ends `lldpd` with no farewell.
    pub fn stop_lldp(&mut self) {
        self.lldpd = None;
    }

    /// Drops the frames to and from ports that match an nftables expression, such as `udp dport 9479`.
    pub fn drop_frames(&self, ports: &[u8], matching: &str) {
        for (port, hook) in ports
            .iter()
            .flat_map(|port| [(port, "ingress"), (port, "egress")])
        {
            let chain = format!(
                "chain {hook}{port} {{ type filter hook {hook} device swp{port} priority 0; {matching} drop; }}"
            );
            self.netns
                .sh(&format!("nft 'table netdev filters {{ {chain}; }}'"));
        }
    }

    /// Removes all filters.
    pub fn pass_frames(&self) {
        self.netns.sh("nft flush ruleset");
    }
}

/// All switches. Each rack has a leaf for each rail.
pub struct Switches {
    /// The rails of the first rack, then those of the second.
    pub leaves: Vec<Leaf>,
    /// The router between the leaves. Each of its links is named after a leaf.
    pub spine: Netns,
    /// The number of rails.
    pub rails: usize,
    /// The MTU of every link.
    pub mtu: u32,
}

impl Switches {
    /// Two racks, whose subnets go on from those of the examples.
    pub fn build(rails: usize, mtu: u32, lldp_interval: u32) -> Self {
        let spine = Netns::new("spine");
        spine.sh("sysctl -q net.ipv4.ip_forward=1");
        let build_leaf = |(number, letter): (usize, char)| {
            let (name, subnet, netns) = (
                format!("leaf-{letter}"),
                format!("192.168.{}", 8 + number),
                Netns::new("leaf"),
            );
            netns.sh(&format!(
                "sysctl -q net.ipv4.ip_forward=1; ip link add ports mtu 1280 up type bridge
                 # Unless its MTU has been changed, a bridge takes that of its smallest port.
                 ip link set ports mtu {mtu} address 02:00:00:00:{number:02x}:30
                 ip address add {subnet}.30/24 dev ports
                 ip link add uplink mtu {mtu} up type veth peer name {name} mtu {mtu} netns {}
                 ip address add 172.16.{number}.1/24 dev uplink; ip route add default via 172.16.{number}.2",
                spine.name()
            ));
            spine.sh(&format!(
                "ip link set {name} up; ip address add 172.16.{number}.2/24 dev {name}
                 ip route add {subnet}.0/24 via 172.16.{number}.1"
            ));
            let mut leaf = Leaf {
                name: name.clone(),
                subnet,
                netns,
                lldpd: None,
                files: tempfile::tempdir().unwrap(),
            };
            leaf.start_lldp(&name, lldp_interval);
            leaf
        };
        let leaves = (0..2 * rails).zip('a'..).map(build_leaf).collect();
        Self {
            leaves,
            spine,
            rails,
            mtu,
        }
    }

    /// The leaf of a rack's rail.
    pub fn leaf(&self, rack: usize, rail: usize) -> &Leaf {
        &self.leaves[rack * self.rails + rail]
    }

    /// Makes a link of a namespace, or of the test's own, a port of a leaf.
    pub fn plug(&self, from: Option<&Netns>, link: &str, leaf: &Leaf, port: u8) {
        let options = from.map_or(String::new(), |netns| format!("-n {}", netns.name()));
        sh(&format!(
            "ip {options} link set {link} down; ip {options} link set {link} netns {} name swp{port}",
            leaf.netns.name()
        ));
        leaf.netns.sh(&format!(
            "ip link set swp{port} mtu {} master ports up",
            self.mtu
        ));
    }

    /// Each leaf as an entry of `ipam.tors`.
    pub fn tors(&self) -> Vec<Value> {
        let tor = |(number, leaf): (usize, &Leaf)| {
            let subnet = &leaf.subnet;
            json!({
                "name": leaf.name.replace("leaf", "tor"), "rail": format!("rail{}", number % self.rails),
                "range": format!("{subnet}.0/24"), "gateway": format!("{subnet}.30"), "exclude": [format!("{subnet}.0/27")],
            })
        };
        self.leaves.iter().enumerate().map(tor).collect()
    }
}
