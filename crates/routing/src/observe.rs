//! Reads a pod's links, rules, routes and sysctls. The calling thread must be in the pod's namespace.

use std::net::IpAddr;

use anyhow::Result;
use ipnetwork::IpNetwork;
use model::InterfaceName;
use netlink::{Address, MAIN_TABLE, Netlink, Route, RouteKind, Rule, Sysctl};

use crate::config::Sysctls;

/// The name that every Kubernetes runtime gives to the pod network's link.
pub const POD_LINK: &str = "eth0";

pub const ARP_IGNORE: Sysctl = Sysctl::Ipv4("arp_ignore");

/// The sysctls that a rail needs. The kernel takes the greater of a link's value and `all`'s, so these override the host's.
pub const RAIL_SYSCTLS: [(Sysctl, i32); 4] = [
    // Answer only for this link's own addresses, and ask only with them.
    (ARP_IGNORE, 1),
    (Sysctl::Ipv4("arp_announce"), 2),
    // Loose mode, because 0 would lose to a strict `all`.
    (Sysctl::Ipv4("rp_filter"), 2),
    // A packet from one of the pod's rails to another arrives with a local source address.
    (Sysctl::Ipv4("accept_local"), 1),
];

#[derive(Clone, Debug, Default)]
pub struct RulesAndRoutes {
    pub rules: Vec<Rule>,
    pub routes: Vec<Route>,
}

impl RulesAndRoutes {
    /// The tables that hold a route which is not Railyard's.
    pub fn foreign_tables(&self) -> impl Iterator<Item = u32> {
        self.routes
            .iter()
            .filter(|route| !route.protocol.is_ours())
            .map(|route| route.table)
    }
}

/// A link in the pod.
#[derive(Clone, Debug)]
pub struct ObservedLink {
    pub index: u32,
    pub is_up: bool,
    pub addresses: Vec<Address>,
}

impl ObservedLink {
    fn read(pod: &Netlink, name: &str) -> Result<Option<Self>> {
        // An alternative name finds a link too, but sysctls and rules go by the primary name.
        let Some(link) = pod.link_named(name)?.filter(|link| link.name == name) else {
            return Ok(None);
        };
        Ok(Some(Self {
            index: link.index,
            is_up: link.is_up,
            addresses: pod.addresses_of(link.index)?,
        }))
    }

    /// An imagined link that is up and has these addresses.
    pub fn with_addresses(index: u32, addresses: impl Iterator<Item = IpNetwork>) -> Self {
        let on_link = |address| Address {
            link: index,
            address,
            is_global: true,
            is_permanent: true,
        };
        Self {
            index,
            is_up: true,
            addresses: addresses.map(on_link).collect(),
        }
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        self.addresses
            .iter()
            .any(|address| address.address.ip() == ip)
    }

    pub fn global_addresses(&self) -> impl Iterator<Item = IpNetwork> {
        self.addresses
            .iter()
            .filter(|address| address.is_global)
            .map(|address| address.address)
    }
}

/// Everything about a pod that planning for one interface needs.
#[derive(Clone, Debug, Default)]
pub struct ObservedPod {
    /// The name of the interface to route.
    pub name: String,
    pub link: Option<ObservedLink>,
    /// `eth0`, unless that is the interface to route.
    pub pod_link: Option<ObservedLink>,
    /// Every rule and route of the pod.
    pub routing: RulesAndRoutes,
    /// The link's values of [`RAIL_SYSCTLS`], in that order; empty with [`Sysctls::Untouched`].
    pub sysctls: Vec<i32>,
    /// `conf.all.arp_ignore`; 0 with [`Sysctls::Untouched`].
    pub arp_ignore_of_all: i32,
}

impl ObservedPod {
    pub fn read(pod: &Netlink, ifname: &InterfaceName, sysctls: Sysctls) -> Result<Self> {
        let name = ifname.as_str();
        let mut observed = Self {
            name: name.to_owned(),
            link: ObservedLink::read(pod, name)?,
            ..Self::default()
        };
        if name != POD_LINK {
            observed.pod_link = ObservedLink::read(pod, POD_LINK)?;
        }
        observed.routing.rules = pod.rules()?;
        observed.routing.routes = pod.routes()?;
        if sysctls == Sysctls::Managed && observed.link.is_some() {
            observed.sysctls = read_sysctls(name)?;
            observed.arp_ignore_of_all = ARP_IGNORE.read("all")?;
        }
        Ok(observed)
    }

    /// The sysctls that a link gets on entering the pod; empty if the link's own sysctls were not read.
    pub fn default_sysctls(&self) -> Result<Vec<i32>> {
        if self.sysctls.is_empty() {
            Ok(Vec::new())
        } else {
            read_sysctls("default")
        }
    }

    /// Whether the interface to route has this address.
    pub fn link_has(&self, ip: IpAddr) -> bool {
        self.link.as_ref().is_some_and(|link| link.has(ip))
    }

    /// The routes that others have given to a link in `main`, apart from the one that every IPv6 link has.
    pub fn main_routes_of(&self, link: &ObservedLink) -> impl Iterator<Item = &Route> {
        self.routing.routes.iter().filter(|route| {
            route.table == MAIN_TABLE
                && route.link == Some(link.index)
                && route.kind == RouteKind::UNICAST
                && !route.protocol.is_ours()
                && !is_link_local(route.destination.ip())
        })
    }
}

fn read_sysctls(link: &str) -> Result<Vec<i32>> {
    RAIL_SYSCTLS
        .iter()
        .map(|(sysctl, _)| sysctl.read(link))
        .collect()
}

/// Whether the address is in `fe80::/10`, which is on every link.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
