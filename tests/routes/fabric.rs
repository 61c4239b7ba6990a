//! Two racks of one node and two ToRs each. The ToRs route every subnet, the pod network's too, over a backbone.
//!
//! ```text
//!   pod --eth0-- node --pf0-- ToR of rail 0 --+-- backbone --+-- the other rack
//!    | |           +----pf1-- ToR of rail 1 --+
//!    | +--net1-- (ToR of rail 0)
//!    +----net2-- (ToR of rail 1)
//! ```

use std::net::IpAddr;

use serde_json::{Value, json};
use support::Netns;

use crate::guest::{Guest, Port, cable, ip, prepare, set};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

pub const FAMILIES: [Family; 2] = [Family::Ipv4, Family::Ipv6];
const RACKS_AND_RAILS: [(u8, u8); 4] = [(0, 0), (0, 1), (1, 0), (1, 1)];

/// How the rails are numbered. The subnets follow each other: rack 0's two, then rack 1's.
#[derive(Clone, Copy)]
pub struct Numbering {
    first_subnet: [u8; 3],
    pub gateway: u8,
    pub node: u8,
}

/// 192.168.8.0/24 and up, with the node at .1.
pub const NODE_FIRST: Numbering = Numbering {
    first_subnet: [192, 168, 8],
    gateway: 30,
    node: 1,
};
/// 10.40.4.0/24 and up, with the ToR at .1 and the node at .2.
pub const TOR_FIRST: Numbering = Numbering {
    first_subnet: [10, 40, 4],
    gateway: 1,
    node: 2,
};

pub struct Fabric {
    pub numbering: Numbering,
    pub nodes: [Netns; 2],
    tors: [[Netns; 2]; 2],
    _backbone: Netns,
}

fn router(prefix: &str, rp_filter: i32) -> Netns {
    let netns = Netns::new(prefix);
    prepare(&netns, rp_filter);
    set(
        &netns,
        &[("ipv4/ip_forward", 1), ("ipv6/conf/all/forwarding", 1)],
    );
    netns
}

impl Family {
    pub fn pick(self, ipv4: String, ipv6: String) -> String {
        if self == Self::Ipv4 { ipv4 } else { ipv6 }
    }

    fn subnet(self, address: IpAddr) -> String {
        self.pick(format!("{address}/24"), format!("{address}/64"))
    }
}

/// The address of a pod's `eth0`.
pub fn pod_address(family: Family, rack: u8, host: u8) -> IpAddr {
    family
        .pick(
            format!("10.244.{rack}.{host}"),
            format!("fd44:{rack}::{host}"),
        )
        .parse()
        .unwrap()
}

fn uplink_address(family: Family, rack: u8, rail: u8) -> IpAddr {
    family
        .pick(
            format!("172.16.0.1{rack}{rail}"),
            format!("fd16::1{rack}{rail}"),
        )
        .parse()
        .unwrap()
}

impl Fabric {
    pub fn build(numbering: Numbering) -> Self {
        let backbone = router("backbone", 0);
        ip(&backbone, "link add lan up type bridge mcast_snooping 0");
        let tors = [(); 2].map(|()| [(); 2].map(|()| router("tor", 0)));
        for tor in tors.iter().flatten() {
            ip(
                tor,
                "link add lan address 02:00:00:00:00:fe up type bridge mcast_snooping 0",
            );
            cable(tor, "uplink", &backbone, Some("lan"));
        }
        let fabric = Self {
            numbering,
            nodes: [(); 2].map(|()| router("node", 1)),
            tors,
            _backbone: backbone,
        };
        for (rack, rail) in RACKS_AND_RAILS {
            cable(
                fabric.node(rack),
                &format!("pf{rail}"),
                fabric.tor(rack, rail),
                Some("lan"),
            );
            ip(
                fabric.tor(rack, rail),
                &FAMILIES
                    .map(|family| fabric.tor_lines(family, rack, rail))
                    .concat(),
            );
            ip(
                fabric.node(rack),
                &FAMILIES
                    .map(|family| fabric.node_lines(family, rack, rail))
                    .concat(),
            );
        }
        fabric
    }

    fn tor_lines(&self, family: Family, rack: u8, rail: u8) -> String {
        let pods = |rack| family.subnet(pod_address(family, rack, 0));
        let mut lines = format!(
            "address add {} dev lan\naddress add {} dev uplink\nroute add {} via {}\nroute add {} via {}\n",
            family.subnet(self.address(family, rack, rail, self.numbering.gateway)),
            family.subnet(uplink_address(family, rack, rail)),
            pods(rack),
            self.address(family, rack, rail, self.numbering.node),
            pods(1 - rack),
            uplink_address(family, 1 - rack, rail),
        );
        for (rack, rail) in RACKS_AND_RAILS
            .into_iter()
            .filter(|&other| other != (rack, rail))
        {
            lines += &format!(
                "route add {} via {}\n",
                self.prefix(family, rack, rail),
                uplink_address(family, rack, rail)
            );
        }
        lines
    }

    fn node_lines(&self, family: Family, rack: u8, rail: u8) -> String {
        let beyond = if rail == 0 {
            "default".to_owned()
        } else {
            self.prefix(family, 1 - rack, rail)
        };
        format!(
            "address add {} dev pf{rail}\nroute add {beyond} via {}\n",
            family.subnet(self.address(family, rack, rail, self.numbering.node)),
            self.address(family, rack, rail, self.numbering.gateway),
        )
    }

    pub fn node(&self, rack: u8) -> &Netns {
        &self.nodes[usize::from(rack)]
    }

    fn tor(&self, rack: u8, rail: u8) -> &Netns {
        &self.tors[usize::from(rack)][usize::from(rail)]
    }

    pub fn address(&self, family: Family, rack: u8, rail: u8, host: u8) -> IpAddr {
        let [first, second, third] = self.numbering.first_subnet;
        let third = third + 2 * rack + rail;
        family
            .pick(
                format!("{first}.{second}.{third}.{host}"),
                format!("fd40:{third}::{host}"),
            )
            .parse()
            .unwrap()
    }

    pub fn prefix(&self, family: Family, rack: u8, rail: u8) -> String {
        family.subnet(self.address(family, rack, rail, 0))
    }

    /// A pod with only `eth0`, set up as Calico does it. The node's end has no IPv4 address, and answers by proxy.
    pub fn pod(&self, rack: u8, host: u8) -> Guest {
        let (guest, node) = (Guest::bare(), self.node(rack));
        let [ipv4, ipv6] = FAMILIES.map(|family| pod_address(family, rack, host).to_string());
        let end = guest.add_eth0(node, &ipv4, &ipv6);
        ip(
            node,
            &format!(
                "address add fe80::1/64 dev {end}\nroute add {ipv4} dev {end}\nroute add {ipv6} dev {end}"
            ),
        );
        let (conf, neigh) = (format!("ipv4/conf/{end}"), format!("ipv4/neigh/{end}"));
        set(
            node,
            &[
                (&format!("{conf}/proxy_arp"), 1),
                (&format!("{neigh}/proxy_delay"), 0),
            ],
        );
        set(node, &[(&format!("{neigh}/retrans_time_ms"), 100)]);
        guest
    }

    /// Cables a link of the pod to a ToR, and gives it an address of each family, with or without the gateway.
    pub fn plug(
        &self,
        guest: &Guest,
        name: &str,
        (rack, rail): (u8, u8),
        host: u8,
        with_gateway: bool,
    ) -> Port {
        cable(&guest.pod.netns, name, self.tor(rack, rail), Some("lan"));
        let ips = FAMILIES.map(|family| {
            let address = family.subnet(self.address(family, rack, rail, host));
            let gateway = self.address(family, rack, rail, self.numbering.gateway);
            if with_gateway {
                format!("{address} via {gateway}")
            } else {
                address
            }
        });
        guest.address(name, &[&ips[0], &ips[1]])
    }

    /// A pod with `net1` on rail 0 and `net2` on rail 1, each told of the same rail in the other rack.
    pub fn two_rail_pod(&self, rack: u8, host: u8, keys: &Value) -> Guest {
        let guest = self.pod(rack, host);
        for rail in [0, 1] {
            let port = self.plug(
                &guest,
                &format!("net{}", rail + 1),
                (rack, rail),
                host,
                true,
            );
            let mut keys = keys.clone();
            keys["remotePrefixes"] =
                json!(FAMILIES.map(|family| self.prefix(family, 1 - rack, rail)));
            guest.attach(&port, keys);
        }
        guest
    }
}
