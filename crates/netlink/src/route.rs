//! Routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, NewRoute};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteProtocol};
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE};

use crate::Netlink;

/// The table that `ip route` shows.
pub const MAIN_TABLE: u32 = 254;

/// A route through one link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// Where it leads.
    pub destination: IpNetwork,
    /// The link's index.
    pub link: Option<u32>,
    /// The next hop.
    pub gateway: Option<IpAddr>,
    /// Its table.
    pub table: u32,
    /// Its metric.
    pub priority: Option<u32>,
    /// Its scope; when adding, none means global with a gateway and link without.
    pub scope: Option<u8>,
    /// The path's MTU.
    pub mtu: Option<u32>,
    /// The segment size that TCP advertises.
    pub advmss: Option<u32>,
}

impl Route {
    /// A route in `main` straight onto a link.
    pub fn new(destination: IpNetwork, link: u32) -> Self {
        let link = Some(link);
        Self {
            destination,
            link,
            gateway: None,
            table: MAIN_TABLE,
            priority: None,
            scope: None,
            mtu: None,
            advmss: None,
        }
    }

    fn encode(&self) -> Result<RouteMessage> {
        let mut builder = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(self.destination.network(), self.destination.prefix())?
            .table_id(self.table)
            .protocol(RouteProtocol::Boot)
            .scope(self.scope.unwrap_or(if self.gateway.is_some() { 0 } else { 253 }).into());
        if let Some(gateway) = self.gateway {
            builder = builder.gateway(gateway)?;
        }
        let mut message = builder.build();
        let metrics: Vec<_> =
            self.mtu.map(RouteMetric::Mtu).into_iter().chain(self.advmss.map(RouteMetric::Advmss)).collect();
        message.attributes.extend(self.link.map(RouteAttribute::Oif));
        message.attributes.extend(self.priority.map(RouteAttribute::Priority));
        message.attributes.extend((!metrics.is_empty()).then_some(RouteAttribute::Metrics(metrics)));
        Ok(message)
    }

    fn decode(message: &RouteMessage) -> Option<Self> {
        let mut destination: IpAddr = match message.header.address_family {
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let mut route =
            Self { link: None, scope: Some(message.header.scope.into()), ..Self::new(destination.into(), 0) };
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(address) => destination = ip_of(address)?,
                RouteAttribute::Gateway(address) => route.gateway = ip_of(address),
                RouteAttribute::Oif(link) => route.link = Some(*link),
                RouteAttribute::Table(table) => route.table = *table,
                RouteAttribute::Priority(priority) => route.priority = Some(*priority),
                RouteAttribute::Metrics(metrics) => {
                    for metric in metrics {
                        match metric {
                            RouteMetric::Mtu(mtu) => route.mtu = Some(*mtu),
                            RouteMetric::Advmss(advmss) => route.advmss = Some(*advmss),
                            _ => {}
                        }
                    }
                }
                _ => {}
            }
        }
        route.destination = IpNetwork::new(destination, message.header.destination_prefix_length).ok()?;
        Some(route)
    }
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}

impl Netlink {
    /// The IPv4 and IPv6 routes of every table.
    pub fn routes(&self) -> Result<Vec<Route>> {
        let replies: Vec<RouteMessage> = self.list(GetRoute(RouteMessage::default())).context("cannot list routes")?;
        Ok(replies.iter().filter_map(Route::decode).collect())
    }

    /// Adds a route after any others to the same destination.
    pub fn add_route(&self, route: &Route) -> Result<()> {
        self.change(NewRoute(route.encode()?), NLM_F_CREATE | NLM_F_APPEND)
            .with_context(|| format!("cannot add the route to {}", route.destination))
    }
}
