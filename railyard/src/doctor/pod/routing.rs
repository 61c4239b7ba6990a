//! An interface's rules and gateway, by asking the kernel which way packets would take.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use addresses::config::{RangeSource, Tor};
use addresses::plan::Pool;
use anyhow::Result;
use netlink::{MAIN_TABLE, NeighbourSocket, RouteKind, Rule};

use super::{PodInterface, REPLACE};
use crate::host::pod_namespace::PodNamespace;
use crate::host::rails::addresses_of;
use crate::report::finding::{Finding, Topic, listed, some_of};

const GATEWAY_TIMEOUT: Duration = Duration::from_millis(1500);

/// An address that is set aside for documentation, so only a default route leads there.
fn far_from(address: IpAddr) -> IpAddr {
    if address.is_ipv4() {
        Ipv4Addr::new(203, 0, 113, 1).into()
    } else {
        Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into()
    }
}

pub fn check(interface: &PodInterface, pools: &[Pool]) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for &address in &interface.addresses {
        findings.push(check_rules(interface, address)?);
        let configured = pools
            .iter()
            .filter_map(|pool| pool.gateway)
            .find(|gateway| gateway.is_ipv4() == address.is_ipv4());
        findings.push(check_gateway(interface, address, configured)?);
    }
    Ok(findings)
}

/// RDMA's connection manager looks a peer up with no source, so only a route of `main` leads to another rack.
pub fn check_other_racks(interface: &PodInterface) -> Result<Option<Finding>> {
    let (Some(ipam), Some(_)) = (interface.ipam(), interface.rail()) else {
        return Ok(None);
    };
    let RangeSource::Tors(tors) = &ipam.addressing.source else {
        return Ok(None);
    };
    let holds = |tor: &Tor, ip: IpAddr| tor.ranges.iter().any(|range| range.subnet.contains(ip));
    let Some(own) = tors
        .iter()
        .find(|tor| interface.addresses.iter().any(|&ip| holds(tor, ip)))
    else {
        return Ok(None);
    };
    let on_node = interface.node.host.netlink.addresses()?;
    let mut routes = interface.netlink.routes()?;
    routes.retain(|route| route.table == MAIN_TABLE && route.link == Some(interface.link.index));
    let mut far = Vec::new();
    let mut reached = 0;
    for tor in tors {
        let is_same_rail = own.rail.is_none() || tor.rail == own.rail;
        let is_local =
            tor.name == own.name || on_node.iter().any(|held| holds(tor, held.address.ip()));
        if !is_same_rail || is_local {
            continue;
        }
        far.push(&tor.name);
        if routes.iter().any(|route| {
            tor.ranges
                .iter()
                .any(|range| route.destination.contains(range.subnet.ip()))
        }) {
            reached += 1;
        }
    }
    let topic = interface.topic("racks");
    let network = &interface.attachment.owner.network;
    Ok((!far.is_empty()).then(|| match reached {
        0 => topic.warning(
            format!(
                "RDMA's connection manager has no route by it to {}",
                some_of(far)
            ),
            format!("give each ToR of network {network} its rail and its gateway, and {REPLACE}"),
        ),
        _ => topic.ok(format!(
            "unbound traffic reaches {reached} other ToRs by it"
        )),
    }))
}

fn check_rules(interface: &PodInterface, address: IpAddr) -> Result<Finding> {
    let topic = interface.topic("rules");
    let name = &interface.link.name;
    let mut rules = interface.netlink.rules()?;
    rules.retain(|rule| rule.is_ipv6 == address.is_ipv6());
    let by_source = rules
        .iter()
        .find(|rule| rule.source.is_some_and(|source| source.contains(address)));
    let by_link = rules
        .iter()
        .find(|rule| rule.output_link.as_ref() == Some(name) && rule.destination.is_none());
    let routes = interface.netlink.routes()?;
    let leads_here = |rule: &Rule| {
        routes.iter().any(|route| {
            route.table == rule.table
                && route.link == Some(interface.link.index)
                && route.destination.is_ipv6() == rule.is_ipv6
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

fn check_gateway(
    interface: &PodInterface,
    address: IpAddr,
    configured: Option<IpAddr>,
) -> Result<Finding> {
    const SET_GATEWAY: &str = "to reach other racks, set ipam.gateway, and chain cni-sbr";
    let topic = interface.topic("gateway");
    let route = interface
        .netlink
        .route_for(address, None, far_from(address))?;
    let (link, gateway) = route.map_or((None, None), |route| (route.link, route.gateway));
    Ok(match (link, gateway, configured) {
        (Some(link), ..) if link != interface.link.index => {
            let other = interface
                .netlink
                .link_at(link)?
                .map(|link| link.name)
                .unwrap_or_default();
            topic.warning(
                format!("what {address} sends to other subnets leaves by {other}"),
                SET_GATEWAY,
            )
        }
        (_, Some(gateway), _) => ask_gateway(interface, &topic, address, gateway)?,
        (_, None, Some(gateway)) => topic.fault(
            format!("its range has the gateway {gateway}, and {address} has no default route"),
            format!("see that the network chains cni-sbr, and {REPLACE}"),
        ),
        (_, None, None) => topic.note(format!("{address} has no default route"), SET_GATEWAY),
    })
}

fn ask_gateway(
    interface: &PodInterface,
    topic: &Topic,
    address: IpAddr,
    gateway: IpAddr,
) -> Result<Finding> {
    let link = &interface.link;
    let socket = interface
        .inside
        .netns
        .namespace
        .run(|| NeighbourSocket::open(link))?;
    let (Some(socket), true) = (socket, link.has_carrier) else {
        let message = format!(
            "{gateway} is not asked, since that needs an Ethernet or IPoIB link with carrier"
        );
        return Ok(topic.note(
            message,
            format!("run `ping -I {} {gateway}` in the pod", link.name),
        ));
    };
    let remedy =
        "see that the network's VLAN and gateway are those of the switch that this PF is cabled to";
    let answers = socket.ask(&[gateway], &[address], GATEWAY_TIMEOUT)?;
    Ok(match answers.get(&gateway) {
        Some(mac) => topic.ok(format!("{gateway} answers from {mac}")),
        None => topic.fault(format!("{gateway} does not answer"), remedy),
    })
}

/// Where RDMA from each rail to each other one would go: RoCE looks its route up with the sender's address and link.
pub fn check_rail_to_rail(inside: &PodNamespace) -> Result<Vec<Finding>> {
    const REMEDY: &str = "other pods are reached all the same; inside one, use IPv4 and a gateway, \
                          or see Routing limits in docs/network-config.md";
    let topic = Topic::new("pod", "rail-to-rail");
    let netlink = &inside.netns.netlink;
    let mut ends = Vec::new();
    for rail in &inside.rails {
        if rail.is_roce() && rail.link.is_up {
            for address in addresses_of(netlink, &rail.link)? {
                ends.push((&rail.link, address));
            }
        }
    }
    let mut findings = Vec::new();
    for (family, is_ipv4) in [("IPv4", true), ("IPv6", false)] {
        let ends = ends
            .iter()
            .filter(|(_, address)| address.is_ipv4() == is_ipv4);
        let mut has_pairs = false;
        let mut blocked = Vec::new();
        for &(link, source) in ends.clone() {
            for &(other, destination) in ends.clone() {
                if other.index == link.index {
                    continue;
                }
                has_pairs = true;
                let route = netlink.route_for(source, Some(link.index), destination)?;
                if !route.is_some_and(|route| {
                    route.kind == RouteKind::UNICAST && route.link == Some(link.index)
                }) {
                    blocked.push(format!("{} to {}", link.name, other.name));
                }
            }
        }
        if !blocked.is_empty() {
            let message = format!(
                "over {family}, RDMA does not connect from {}: the kernel keeps it off the wire",
                listed(blocked)
            );
            findings.push(topic.note(message, REMEDY));
        } else if has_pairs {
            findings.push(topic.ok(format!(
                "over {family}, RDMA that names its device goes from one rail to another \
                 by the wire"
            )));
        }
    }
    Ok(findings)
}
