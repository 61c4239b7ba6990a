//! From a request and what was observed to a list of changes. Nothing here touches the kernel.

mod pod_network;
mod rail;
mod routes;
mod rules;
mod subnet;

use std::net::IpAddr;

use anyhow::Result;
use model::{ErrorKind, WithKind};
use netlink::{MAIN_TABLE, Protocol, Route};

use crate::change::{self, Change};
use crate::claim::Claim;
use crate::config::CompatMode;
use crate::observe::{ARP_IGNORE, Interface, Observed, RAIL_SYSCTLS, Routing};
use crate::request::Request;
pub use pod_network::unguarded;
use rail::Rail;

/// Above this, `arp_ignore` answers for other links' addresses again (3), or for none (8).
const STRICTEST_ARP_IGNORE: i32 = 2;

/// What ADD has to do.
pub fn attach(request: &Request, observed: &Observed) -> Result<Vec<Change>> {
    // Upstream moves the routes that it finds, and never reads the result's.
    converge(
        request,
        observed,
        request.config.compat_mode == CompatMode::Railyard,
    )
}

/// What is not as ADD left it. Under either name, the result's routes have to be there.
pub fn verify(request: &Request, observed: &Observed) -> Result<Vec<Change>> {
    converge(request, observed, true)
}

fn converge(
    request: &Request,
    observed: &Observed,
    with_result_routes: bool,
) -> Result<Vec<Change>> {
    let link = usable_link(request, observed)?;
    let claim = Claim::find(observed, &[]);
    let rail = Rail::new(request, observed, link, &claim, with_result_routes);
    let subnets = subnet::all(&rail, &claim).with_kind(ErrorKind::InvalidConfig)?;
    let routes = match request.config.table {
        Some(_) => rail
            .routes
            .iter()
            .filter(|route| !route.protocol.is_ours())
            .cloned()
            .collect(),
        None => routes::all(&rail, &subnets, observed).with_kind(ErrorKind::InvalidConfig)?,
    };
    let wanted = Routing {
        rules: rules::all(&observed.name, claim.block(), &subnets, &routes),
        routes,
    };

    let mut changes = change::between(&present(observed, &claim), &wanted);
    if request.config.guards_pod_network() {
        changes.extend(pod_network::guard(observed, &request.config));
    }
    changes.extend(tune(observed));
    Ok(changes)
}

/// What DEL has to do. `addresses` are `prevResult`'s, if there is one.
pub fn detach(addresses: &[IpAddr], observed: &Observed, default_sysctls: &[i32]) -> Vec<Change> {
    let claim = Claim::find(observed, addresses);
    if is_a_successors(&claim, addresses, observed) {
        return Vec::new();
    }
    let mut changes = if claim.made.rules.is_empty() {
        Vec::new()
    } else {
        untune(observed, default_sysctls)
    };
    let routes = observed
        .link
        .iter()
        .flat_map(|link| rail::original_routes(observed, link, &claim))
        .collect();
    changes.extend(change::between(
        &present(observed, &claim),
        &Routing {
            rules: Vec::new(),
            routes,
        },
    ));
    if !claim.has_neighbours() {
        changes.extend(pod_network::release(observed));
    }
    changes
}

/// A late DEL can find another pod under its namespace's path, with an interface of the same name.
fn is_a_successors(claim: &Claim<'_>, addresses: &[IpAddr], observed: &Observed) -> bool {
    let sources = || {
        claim
            .made
            .rules
            .iter()
            .filter_map(|rule| rule.source)
            .map(|source| source.ip())
    };
    let is_in_use = observed
        .link
        .as_ref()
        .is_some_and(|link| sources().any(|source| link.has(source)));
    is_in_use && !addresses.is_empty() && !sources().any(|source| addresses.contains(&source))
}

fn usable_link<'a>(request: &Request, observed: &'a Observed) -> Result<&'a Interface> {
    let name = &observed.name;
    let Some(link) = &observed.link else {
        return Err(ErrorKind::BadEnvironment.error(format_args!(
            "CNI_IFNAME is {name:?}, but the pod has no such link: list this plugin after the one that makes it"
        )));
    };
    if !link.is_up && request.config.table.is_none() {
        return Err(ErrorKind::InvalidConfig.error(format_args!(
            "{name} is down, so it can have no routes: set it up"
        )));
    }
    match request.ips.iter().find(|ip| !link.has(ip.address.ip())) {
        Some(ip) => Err(ErrorKind::InvalidConfig.error(format_args!(
            "prevResult.ips has {}, but {name} does not: list this plugin after the one that gives it the address",
            ip.address
        ))),
        None => Ok(link),
    }
}

/// All that a plan for this interface may remove: what we made for it, and its routes in `main`.
fn present(observed: &Observed, claim: &Claim<'_>) -> Routing {
    let mut present = claim.made.clone();
    present.routes.extend(
        observed
            .link
            .iter()
            .flat_map(|link| observed.main_routes_of(link))
            .cloned(),
    );
    present
}

/// A route of `main`, for one of our tables.
fn copy_into(table: u32, protocol: Protocol, route: &Route) -> Route {
    // The kernel renews such a route in `main` alone, so a copy with the same lifetime would lapse.
    let is_renewed = route.table == MAIN_TABLE
        && [Protocol::KERNEL, Protocol::ADVERTISED].contains(&route.protocol);
    Route {
        table,
        protocol,
        expires: route.expires.filter(|_| !is_renewed),
        ..route.clone()
    }
}

fn tune(observed: &Observed) -> Vec<Change> {
    let wrong = RAIL_SYSCTLS
        .iter()
        .zip(&observed.sysctls)
        .filter(|((_, wanted), present)| wanted != *present);
    let mut changes: Vec<Change> = wrong
        .map(|(&(sysctl, to), &from)| Change::Set {
            link: observed.name.clone(),
            sysctl,
            from,
            to,
        })
        .collect();
    if observed.arp_ignore_of_all > STRICTEST_ARP_IGNORE {
        changes.push(Change::Set {
            link: "all".into(),
            sysctl: ARP_IGNORE,
            from: observed.arp_ignore_of_all,
            to: 1,
        });
    }
    changes
}

/// A value that someone has changed since ADD is theirs, and stays.
fn untune(observed: &Observed, defaults: &[i32]) -> Vec<Change> {
    let values = RAIL_SYSCTLS.iter().zip(&observed.sysctls).zip(defaults);
    let ours =
        values.filter(|(((_, set), present), default)| set == *present && present != default);
    ours.map(|((&(sysctl, from), _), &to)| Change::Set {
        link: observed.name.clone(),
        sysctl,
        from,
        to,
    })
    .collect()
}
