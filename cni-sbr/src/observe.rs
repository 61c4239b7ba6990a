//! What is in the pod now. Everything here runs inside its namespace.

use std::net::IpAddr;

use anyhow::Result;
use model::InterfaceName;
use netlink::{Address, MAIN_TABLE, Netlink, Route, RouteKind, Rule, Sysctl};

/// The name that every Kubernetes runtime gives to the pod network's link.
pub const POD_LINK: &str = "eth0";

pub const ARP_IGNORE: Sysctl = Sysctl::Ipv4("arp_ignore");

/// What a rail needs. The kernel takes the greater of a link's value and `all`'s, so these win over the host's.
pub const RAIL_SYSCTLS: [(Sysctl, i32); 4] = [
    // Answer only for this link's own addresses, and ask only with them.
    (ARP_IGNORE, 1),
    (Sysctl::Ipv4("arp_announce"), 2),
    // Loose. Off would lose to a strict `all`.
    (Sysctl::Ipv4("rp_filter"), 2),
    // What one rail of the pod sends to another arrives with a source that is the pod's own.
    (Sysctl::Ipv4("accept_local"), 1),
];

/// Some rules and routes.
#[derive(Clone, Debug, Default)]
pub struct Routing {
    pub rules: Vec<Rule>,
    pub routes: Vec<Route>,
}

/// A link that exists.
#[derive(Clone, Debug)]
pub struct Interface {
    pub index: u32,
    pub is_up: bool,
    pub addresses: Vec<Address>,
}

#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The name of the call's interface.
    pub name: String,
    pub link: Option<Interface>,
    /// `eth0`, unless that is the call's interface.
    pub pod_link: Option<Interface>,
    /// Every rule and route of the pod.
    pub routing: Routing,
    /// The link's values of [`RAIL_SYSCTLS`], in that order; empty if they are not ours to set.
    pub sysctls: Vec<i32>,
    /// `all`'s value, or 0 if it is not ours to set.
    pub arp_ignore_of_all: i32,
}

impl Observed {
    pub fn read(pod: &Netlink, ifname: &InterfaceName, with_sysctls: bool) -> Result<Self> {
        let name = ifname.to_string();
        let link = Interface::read(pod, &name)?;
        let pod_link = if name == POD_LINK {
            None
        } else {
            Interface::read(pod, POD_LINK)?
        };
        let routing = Routing {
            rules: pod.rules()?,
            routes: pod.routes()?,
        };
        let (sysctls, arp_ignore_of_all) = if with_sysctls && link.is_some() {
            (sysctls_of(&name)?, ARP_IGNORE.read("all")?)
        } else {
            (vec![], 0)
        };
        Ok(Self {
            name,
            link,
            pod_link,
            routing,
            sysctls,
            arp_ignore_of_all,
        })
    }

    /// The values that the link got when it came into the pod; empty if its own were not read.
    pub fn default_sysctls(&self) -> Result<Vec<i32>> {
        if self.sysctls.is_empty() {
            Ok(Vec::new())
        } else {
            sysctls_of("default")
        }
    }

    /// The routes that others have given to a link in `main`, apart from the one that every IPv6 link has.
    pub fn main_routes_of(&self, link: &Interface) -> impl Iterator<Item = &Route> {
        self.routing.routes.iter().filter(|route| {
            route.table == MAIN_TABLE
                && route.link == Some(link.index)
                && route.kind == RouteKind::UNICAST
                && !route.protocol.is_ours()
                && !is_link_local(route.destination.ip())
        })
    }
}

impl Interface {
    fn read(pod: &Netlink, name: &str) -> Result<Option<Self>> {
        // An alternative name finds a link too, but neither its sysctls nor its rules.
        let Some(link) = pod.link_named(name)?.filter(|link| link.name == name) else {
            return Ok(None);
        };
        Ok(Some(Self {
            index: link.index,
            is_up: link.is_up,
            addresses: pod.addresses_of(link.index)?,
        }))
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        self.addresses
            .iter()
            .any(|address| address.address.ip() == ip)
    }
}

fn sysctls_of(link: &str) -> Result<Vec<i32>> {
    RAIL_SYSCTLS
        .iter()
        .map(|(sysctl, _)| sysctl.read(link))
        .collect()
}

/// Whether it is in `fe80::/10`, which is on every link.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
