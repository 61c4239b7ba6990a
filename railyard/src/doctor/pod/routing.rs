//! An interface's rules and gateway, by asking the kernel which way packets would take.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use addresses::config::{RangeSource, Tor};
use anyhow::Result;
use netlink::{MAIN_TABLE, NeighbourSocket, RouteKind, Rule};

use super::{Interface, REPLACE};
use crate::host::pod_namespace::PodNamespace;
use crate::host::rails::addresses_of;
use crate::report::finding::{Finding, Topic, listed, some_of};

const GATEWAY_TIMEOUT: Duration = Duration::from_millis(1500);

/// An address that is set aside for documentation, so only a default route leads to it.
fn far_from(address: IpAddr) -> IpAddr {
    if address.is_ipv4() {
        Ipv4Addr::new(203, 0, 113, 1).into()
    } else {
        Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into()
    }
}

impl Interface<'_> {
    /// `configured` are the gateways that the IPAM's config names.
    pub fn check_routing(&self, configured: &[IpAddr]) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for &address in &self.addresses {
            findings.push(self.check_rules(address)?);
            let configured = configured
                .iter()
                .find(|gateway| gateway.is_ipv4() == address.is_ipv4());
            findings.push(self.check_gateway(address, configured)?);
        }
        Ok(findings)
    }

    /// RDMA's connection manager looks a peer up with no source, so only a route of `main` takes it to another rack.
    pub fn check_other_racks(&self) -> Result<Option<Finding>> {
        let ipam = self.ipam().filter(|_| self.rail().is_some());
        let Some(RangeSource::Tors(tors)) = ipam.as_ref().map(|ipam| &ipam.addressing.source)
        else {
            return Ok(None);
        };
        let holds =
            |tor: &Tor, ip: IpAddr| tor.ranges.iter().any(|range| range.subnet.contains(ip));
        let Some(own) = tors
            .iter()
            .find(|tor| self.addresses.iter().any(|&ip| holds(tor, ip)))
        else {
            return Ok(None);
        };
        let (on_node, routes) = (
            self.node.host.netlink.addresses()?,
            self.inside.side.netlink.routes()?,
        );
        let is_far = |tor: &&Tor| {
            tor.name != own.name && on_node.iter().all(|it| !holds(tor, it.address.ip()))
        };
        let far: Vec<&Tor> = tors
            .iter()
            .filter(|tor| own.rail.is_none() || tor.rail == own.rail)
            .filter(is_far)
            .collect();
        let is_reached = |tor: &&&Tor| {
            let by_link = routes
                .iter()
                .filter(|it| it.table == MAIN_TABLE && it.link == Some(self.link.index));
            by_link.clone().any(|route| {
                tor.ranges
                    .iter()
                    .any(|range| route.destination.contains(range.subnet.ip()))
            })
        };
        let (topic, reached) = (self.topic("racks"), far.iter().filter(is_reached).count());
        Ok((!far.is_empty()).then(|| match reached {
            0 => topic.warning(
                format!(
                    "RDMA's connection manager has no route by it to {}",
                    some_of(far.iter().map(|tor| &tor.name))
                ),
                format!(
                    "give each ToR of network {} its rail and its gateway, and {REPLACE}",
                    self.attachment.owner.network
                ),
            ),
            _ => topic.ok(format!(
                "unbound traffic reaches {reached} other ToRs by it"
            )),
        }))
    }

    fn check_rules(&self, address: IpAddr) -> Result<Finding> {
        let (topic, netlink, name) = (
            self.topic("rules"),
            &self.inside.side.netlink,
            &self.link.name,
        );
        let rules: Vec<Rule> = netlink
            .rules()?
            .into_iter()
            .filter(|rule| rule.is_ipv6 == address.is_ipv6())
            .collect();
        let by_source = rules
            .iter()
            .find(|rule| rule.source.is_some_and(|source| source.contains(address)));
        let by_link = rules
            .iter()
            .find(|rule| rule.output_link.as_ref() == Some(name) && rule.destination.is_none());
        let routes = netlink.routes()?;
        let leads_here = |rule: &Rule| {
            let mut of_table = routes.iter().filter(|route| route.table == rule.table);
            of_table.any(|route| {
                route.link == Some(self.link.index) && route.destination.is_ipv6() == rule.is_ipv6
            })
        };
        Ok(match (by_source, by_link) {
            (None, None) => topic.warning(
                format!("no rule is for {address}, so its traffic may leave by another interface"),
                "list cni-sbr in the network's plugins, after the one that makes the interface",
            ),
            (None, Some(_)) => topic.fault(format!("the rule from {address} is gone"), REPLACE),
            (Some(rule), _) if !leads_here(rule) => topic.fault(
                format!("{rule}, but that table has no route by {name}, as after it was down"),
                REPLACE,
            ),
            (Some(rule), None) => topic.warning(
                format!("{rule}, but no rule is for senders that are bound to {name}"),
                format!("see that the network uses Railyard's cni-sbr, and {REPLACE}"),
            ),
            (Some(by_source), Some(by_link)) => topic.ok(format!("{by_source}; {by_link}")),
        })
    }

    fn check_gateway(&self, address: IpAddr, configured: Option<&IpAddr>) -> Result<Finding> {
        const NAME_ONE: &str = "to reach other racks, set ipam.gateway, and chain cni-sbr";
        let (topic, netlink) = (self.topic("gateway"), &self.inside.side.netlink);
        let route = netlink.route_for(address, None, far_from(address))?;
        let (link, gateway) = route.map_or((None, None), |route| (route.link, route.gateway));
        Ok(match (link, gateway, configured) {
            (Some(link), ..) if link != self.link.index => {
                let other = netlink
                    .link_at(link)?
                    .map(|link| link.name)
                    .unwrap_or_default();
                topic.warning(
                    format!("what {address} sends to other subnets leaves by {other}"),
                    NAME_ONE,
                )
            }
            (_, Some(gateway), _) => self.ask_gateway(&topic, address, gateway)?,
            (_, None, Some(gateway)) => topic.fault(
                format!("its range has the gateway {gateway}, and {address} has no default route"),
                format!("see that the network chains cni-sbr, and {REPLACE}"),
            ),
            (_, None, None) => topic.note(format!("{address} has no default route"), NAME_ONE),
        })
    }

    fn ask_gateway(&self, topic: &Topic, address: IpAddr, gateway: IpAddr) -> Result<Finding> {
        let link = &self.link;
        let wire = self
            .inside
            .side
            .namespace
            .run(|| NeighbourSocket::open(link))?;
        let Some(wire) = wire.filter(|_| self.link.has_carrier) else {
            let message = format!(
                "{gateway} is not asked, since that needs an Ethernet or IPoIB link with carrier"
            );
            return Ok(topic.note(
                message,
                format!("run `ping -I {} {gateway}` in the pod", self.link.name),
            ));
        };
        Ok(match wire.ask(&[gateway], &[address], GATEWAY_TIMEOUT)?.get(&gateway) {
            Some(mac) => topic.ok(format!("{gateway} answers from {mac}")),
            None => topic.fault(
                format!("{gateway} does not answer"),
                "see that the network's VLAN and gateway are those of the switch that this PF is cabled to",
            ),
        })
    }
}

/// Where RDMA from each rail to each other one would go: RoCE looks its route up with the sender's address and link.
pub fn rail_to_rail(inside: &PodNamespace) -> Result<Vec<Finding>> {
    let (topic, netlink) = (Topic::new("pod", "rail-to-rail"), &inside.side.netlink);
    let mut ends = Vec::new();
    for rail in inside
        .rails
        .iter()
        .filter(|rail| rail.is_roce() && rail.link.is_up)
    {
        ends.extend(
            addresses_of(netlink, &rail.link)?
                .into_iter()
                .map(|address| (&rail.link, address)),
        );
    }
    let mut findings = Vec::new();
    for (family, is_ipv4) in [("IPv4", true), ("IPv6", false)] {
        let ends = || {
            ends.iter()
                .filter(|(_, address)| address.is_ipv4() == is_ipv4)
        };
        let pairs = ends().flat_map(|from| {
            ends()
                .filter(|to| to.0.index != from.0.index)
                .map(move |to| (from, to))
        });
        let (mut count, mut off_the_wire) = (0, Vec::new());
        for (&(link, source), &(other, destination)) in pairs {
            let route = netlink.route_for(source, Some(link.index), destination)?;
            count += 1;
            if !route.is_some_and(|route| {
                route.kind == RouteKind::UNICAST && route.link == Some(link.index)
            }) {
                off_the_wire.push(format!("{} to {}", link.name, other.name));
            }
        }
        findings.extend((count > 0).then(|| match off_the_wire.as_slice() {
            [] => {
                topic.ok(format!("over {family}, RDMA that names its device goes from one rail to another by the wire"))
            }
            pairs => topic.note(
                format!("over {family}, RDMA does not connect from {}: the kernel keeps it off the wire", listed(pairs)),
                "other pods are reached all the same; inside one, use IPv4 and a gateway, or see Routing limits in docs/network-config.md",
            ),
        }));
    }
    Ok(findings)
}
