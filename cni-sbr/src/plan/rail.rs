//! An interface as it would be without us, so that a first ADD and a repeated one plan from the same ground.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::{IpNetwork, Ipv4Network, Ipv6Network};
use model::IpConfig;
use netlink::{MAIN_TABLE, Protocol, Route};

use crate::claim::Claim;
use crate::config::{CompatMode, subnet_of};
use crate::observe::{Interface, Observed, is_link_local};
use crate::request::Request;

/// The metric of the routes that the kernel makes for IPv6 subnets.
const IPV6_SUBNET_PRIORITY: u32 = 256;

pub struct Rail<'a> {
    pub request: &'a Request,
    pub name: &'a str,
    pub link: u32,
    pub ips: Vec<IpConfig>,
    /// Its routes, as in `main`. Those that only the result names carry our mark.
    pub routes: Vec<Route>,
}

impl<'a> Rail<'a> {
    pub fn new(
        request: &'a Request,
        observed: &'a Observed,
        link: &Interface,
        claim: &Claim<'_>,
        with_result_routes: bool,
    ) -> Self {
        let is_railyard = request.config.compat_mode == CompatMode::Railyard;
        // Where the result and the link differ on a prefix length, the kernel goes by the link's.
        let as_on_link = |ip: &IpConfig| {
            let held = link
                .addresses
                .iter()
                .map(|held| held.address)
                .filter(|held| held.ip() == ip.address.ip());
            IpConfig {
                address: held
                    .max_by_key(|held| *held == ip.address)
                    .unwrap_or(ip.address),
                ..*ip
            }
        };
        let (ips, routes) = (
            request.ips.iter().map(as_on_link).collect(),
            original_routes(observed, link, claim),
        );
        let mut rail = Self {
            request,
            name: &observed.name,
            link: link.index,
            ips,
            routes,
        };
        if is_railyard && request.may_omit_addresses {
            rail.add_unlisted_addresses(link);
        }
        if request.config.table.is_none() {
            if is_railyard || !claim.made.rules.is_empty() {
                rail.add_lost_subnets();
            }
            if with_result_routes {
                rail.add_result_routes();
            }
        }
        rail
    }

    fn add_unlisted_addresses(&mut self, link: &Interface) {
        for address in link
            .addresses
            .iter()
            .filter(|address| address.is_global)
            .map(|address| address.address)
        {
            if !self.ips.iter().any(|ip| ip.address.ip() == address.ip()) {
                self.ips.push(IpConfig {
                    address,
                    gateway: None,
                    interface: None,
                });
            }
        }
    }

    fn add_lost_subnets(&mut self) {
        for address in self.ips.iter().map(|ip| ip.address) {
            let subnet = subnet_of(address);
            if subnet != IpNetwork::from(address.ip())
                && !self.routes.iter().any(|route| route.destination == subnet)
            {
                let (source, priority) = if subnet.is_ipv4() {
                    (Some(address.ip()), None)
                } else {
                    (None, Some(IPV6_SUBNET_PRIORITY))
                };
                let protocol = Protocol::KERNEL;
                self.routes.push(Route {
                    source,
                    priority,
                    protocol,
                    ..Route::new(subnet, self.link)
                });
            }
        }
    }

    fn add_result_routes(&mut self) {
        let installed: HashSet<IpNetwork> =
            self.routes.iter().map(|route| route.destination).collect();
        let lacking = self.request.routes.iter().filter(|route| {
            let is_usable =
                |gateway: IpAddr| gateway.is_ipv4() == route.dst.is_ipv4() && self.reaches(gateway);
            !installed.contains(&route.dst)
                && !is_link_local(route.dst.ip())
                && route.gw.is_none_or(is_usable)
        });
        let lacking: Vec<Route> = lacking
            .map(
                |&model::Route {
                     dst,
                     gw,
                     mtu,
                     advmss,
                     priority,
                     ..
                 }| Route {
                    mtu,
                    advmss,
                    priority,
                    ..self.route_to(dst, gw)
                },
            )
            .collect();
        self.routes.extend(lacking);
    }

    /// Whether the kernel will take this gateway on the link.
    pub fn reaches(&self, gateway: IpAddr) -> bool {
        let leads_there = |route: &Route| {
            (route.is_direct() && route.destination.contains(gateway))
                || route.gateway == Some(gateway)
        };
        is_link_local(gateway) || self.has_subnet_of(gateway) || self.routes.iter().any(leads_there)
    }

    pub fn has_subnet_of(&self, address: IpAddr) -> bool {
        self.ips.iter().any(|ip| ip.address.contains(address))
    }

    /// A route of our own making, in `main`.
    pub fn route_to(&self, destination: IpNetwork, gateway: Option<IpAddr>) -> Route {
        let is_onlink = gateway.is_some()
            && self
                .routes
                .iter()
                .any(|route| route.is_onlink && route.gateway == gateway);
        Route {
            gateway,
            is_onlink,
            protocol: Protocol::RAILYARD,
            ..Route::new(destination, self.link)
        }
    }
}

/// The link's routes in `main`, and those that we took from there.
pub fn original_routes(observed: &Observed, link: &Interface, claim: &Claim<'_>) -> Vec<Route> {
    let mut routes: Vec<Route> = observed.main_routes_of(link).cloned().collect();
    let key = |route: &Route| Route {
        table: MAIN_TABLE,
        protocol: Protocol::BOOT,
        ..route.identity()
    };
    let place = |route: &Route| (route.destination, route.gateway, route.priority);
    let refilled: HashSet<_> = routes.iter().map(place).collect();
    let mut seen = HashSet::new();
    for moved in claim
        .made
        .routes
        .iter()
        .filter(|route| route.protocol == Protocol::RAILYARD_MOVED)
    {
        if moved.link == Some(link.index)
            && !refilled.contains(&place(moved))
            && seen.insert(key(moved))
        {
            let is_subnet = link
                .addresses
                .iter()
                .any(|address| subnet_of(address.address) == moved.destination);
            let protocol = if is_subnet && moved.is_direct() {
                Protocol::KERNEL
            } else {
                Protocol::BOOT
            };
            routes.push(Route {
                table: MAIN_TABLE,
                protocol,
                ..moved.clone()
            });
        }
    }
    routes
}

/// The destination of a default route in the family of `like`.
pub fn everywhere(like: IpNetwork) -> IpNetwork {
    match like {
        IpNetwork::V4(_) => {
            const { Ipv4Network::new_checked(Ipv4Addr::UNSPECIFIED, 0).unwrap() }.into()
        }
        IpNetwork::V6(_) => {
            const { Ipv6Network::new_checked(Ipv6Addr::UNSPECIFIED, 0).unwrap() }.into()
        }
    }
}

/// Keeps `fe80::/64` from following a table's default route. The kernel's own appears only with carrier.
pub fn link_local_route(link: u32, table: u32) -> Route {
    let destination =
        const { Ipv6Network::new_checked(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 64).unwrap() };
    let priority = Some(IPV6_SUBNET_PRIORITY);
    Route {
        table,
        priority,
        protocol: Protocol::RAILYARD,
        ..Route::new(destination.into(), link)
    }
}
