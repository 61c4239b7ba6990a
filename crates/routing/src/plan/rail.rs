//! Reconstructs an interface as it was before source routing, so that a first and a repeated ADD plan alike.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::{IpNetwork, Ipv4Network, Ipv6Network};
use model::{IpConfig, subnet_of};
use netlink::{MAIN_TABLE, Protocol, Route};

use super::ResultRoutes;
use crate::config::RoutingCompatMode;
use crate::observe::{ObservedLink, ObservedPod, is_link_local};
use crate::owned::OwnedRules;
use crate::request::RoutingRequest;

/// The metric of the routes that the kernel makes for IPv6 subnets.
const IPV6_SUBNET_PRIORITY: u32 = 256;

pub struct Rail<'a> {
    pub request: &'a RoutingRequest,
    pub name: &'a str,
    /// False in upstream's compat mode.
    pub is_railyard: bool,
    pub link: u32,
    pub ips: Vec<IpConfig>,
    /// The link's routes, as in `main`. A route that only the result lists carries Railyard's mark.
    pub routes: Vec<Route>,
}

impl<'a> Rail<'a> {
    pub(super) fn new(
        request: &'a RoutingRequest,
        observed: &'a ObservedPod,
        link: &ObservedLink,
        owned: &OwnedRules<'_>,
        result_routes: ResultRoutes,
    ) -> Self {
        let is_railyard = request.config.compat_mode == RoutingCompatMode::Railyard;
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
        let mut rail = Self {
            request,
            name: &observed.name,
            is_railyard,
            link: link.index,
            ips: request.ips.iter().map(as_on_link).collect(),
            routes: original_routes(observed, link, owned),
        };
        if is_railyard && request.may_omit_addresses {
            rail.add_unlisted_addresses(link);
        }
        if request.config.table.is_none() {
            if is_railyard || !owned.installed.rules.is_empty() {
                rail.add_missing_subnet_routes();
            }
            if result_routes == ResultRoutes::Include {
                rail.add_result_routes();
            }
        }
        rail
    }

    fn add_unlisted_addresses(&mut self, link: &ObservedLink) {
        for address in link.global_addresses() {
            if !self.ips.iter().any(|ip| ip.address.ip() == address.ip()) {
                self.ips.push(IpConfig {
                    address,
                    gateway: None,
                    interface: None,
                });
            }
        }
    }

    fn add_missing_subnet_routes(&mut self) {
        for address in self.ips.iter().map(|ip| ip.address) {
            let subnet = subnet_of(address);
            if subnet != IpNetwork::from(address.ip())
                && !self.routes.iter().any(|route| route.destination == subnet)
            {
                let mut route = Route::new(subnet, self.link);
                route.protocol = Protocol::KERNEL;
                if subnet.is_ipv4() {
                    route.source = Some(address.ip());
                } else {
                    route.priority = Some(IPV6_SUBNET_PRIORITY);
                }
                self.routes.push(route);
            }
        }
    }

    fn add_result_routes(&mut self) {
        let installed: HashSet<IpNetwork> =
            self.routes.iter().map(|route| route.destination).collect();
        let missing = self.request.routes.iter().filter(|route| {
            let is_usable =
                |gateway: IpAddr| gateway.is_ipv4() == route.dst.is_ipv4() && self.reaches(gateway);
            !installed.contains(&route.dst)
                && !is_link_local(route.dst.ip())
                && route.gw.is_none_or(is_usable)
        });
        let missing: Vec<Route> = missing
            .map(|route| Route {
                mtu: route.mtu,
                advmss: route.advmss,
                priority: route.priority,
                ..self.route_to(route.dst, route.gw)
            })
            .collect();
        self.routes.extend(missing);
    }

    /// Whether the kernel will accept this gateway on the link.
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

    /// A new route in `main`, with Railyard's mark.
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

/// The link's routes in `main`, and those that an earlier ADD moved out of `main`.
pub fn original_routes(
    observed: &ObservedPod,
    link: &ObservedLink,
    owned: &OwnedRules<'_>,
) -> Vec<Route> {
    let mut routes: Vec<Route> = observed.main_routes_of(link).cloned().collect();
    let key = |route: &Route| Route {
        table: MAIN_TABLE,
        protocol: Protocol::BOOT,
        ..route.identity()
    };
    let path_of = |route: &Route| (route.destination, route.gateway, route.priority);
    let in_main: HashSet<_> = routes.iter().map(path_of).collect();
    let mut seen = HashSet::new();
    for moved in &owned.installed.routes {
        if moved.protocol == Protocol::RAILYARD_MOVED
            && moved.link == Some(link.index)
            && !in_main.contains(&path_of(moved))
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

/// The destination of a default route in the same address family as `family`.
pub fn default_destination(family: IpNetwork) -> IpNetwork {
    match family {
        IpNetwork::V4(_) => {
            const { Ipv4Network::new_checked(Ipv4Addr::UNSPECIFIED, 0).unwrap() }.into()
        }
        IpNetwork::V6(_) => {
            const { Ipv6Network::new_checked(Ipv6Addr::UNSPECIFIED, 0).unwrap() }.into()
        }
    }
}

/// Keeps `fe80::/64` from following a table's default route. The kernel adds its own such route only with carrier.
pub fn link_local_route(link: u32, table: u32) -> Route {
    let destination =
        const { Ipv6Network::new_checked(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 64).unwrap() };
    Route {
        table,
        priority: Some(IPV6_SUBNET_PRIORITY),
        protocol: Protocol::RAILYARD,
        ..Route::new(destination.into(), link)
    }
}
