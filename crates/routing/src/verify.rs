//! Finds damage: any change that a repeated ADD would make, unless a route that others added later explains it.

use std::collections::HashSet;

use anyhow::Result;
use ipnetwork::IpNetwork;
use model::{ErrorKind, WithKind, subnet_of};
use netlink::{Route, RouteKind};

use crate::change::RoutingChange;
use crate::observe::ObservedPod;
use crate::plan;
use crate::request::RoutingRequest;

const MAX_REPORTED: usize = 8;

pub fn compare(request: &RoutingRequest, observed: &ObservedPod) -> Result<()> {
    let changes = plan::verify(request, observed).with_kind(ErrorKind::Damaged)?;
    let later = LaterRoutes::find(request, observed);
    let mut damage: Vec<String> = changes
        .iter()
        .filter(|change| !later.explains(change))
        .map(RoutingChange::to_string)
        .collect();
    if damage.is_empty() {
        return Ok(());
    }
    if damage.len() > MAX_REPORTED {
        let rest = damage.split_off(MAX_REPORTED);
        damage.push(format!("and {} more", rest.len()));
    }
    Err(ErrorKind::Damaged.error(format_args!(
        "the routing of {} has changed: {}. Repeat ADD, or recreate the pod",
        observed.name,
        damage.join("; ")
    )))
}

/// The routes in `main` that the request does not account for. A later plugin may have added them.
struct LaterRoutes<'a> {
    observed: &'a ObservedPod,
    routes: HashSet<(Option<u32>, IpNetwork)>,
}

impl<'a> LaterRoutes<'a> {
    fn find(request: &RoutingRequest, observed: &'a ObservedPod) -> Self {
        let subnets = request.ips.iter().map(|ip| subnet_of(ip.address));
        let known: HashSet<IpNetwork> = subnets
            .chain(request.routes.iter().map(|route| route.dst))
            .collect();
        let on_rail = observed
            .link
            .iter()
            .flat_map(|link| observed.main_routes_of(link));
        let on_rail = on_rail.filter(|route| !known.contains(&route.destination));
        let on_pod_link = observed
            .pod_link
            .iter()
            .flat_map(|link| observed.main_routes_of(link));
        let on_pod_link = on_pod_link.filter(|route| !route.is_direct() && !route.is_default());
        Self {
            observed,
            routes: on_rail
                .chain(on_pod_link)
                .map(|route| (route.link, route.destination))
                .collect(),
        }
    }

    fn explains(&self, change: &RoutingChange) -> bool {
        let is_later = |route: &Route| self.routes.contains(&(route.link, route.destination));
        match change {
            RoutingChange::AddRoute(route) => {
                is_later(route) && (!route.is_default() || self.has_default(route.table))
            }
            // Multus puts a default route into `main` after the chain, if the pod asks for one.
            RoutingChange::RemoveRoute(route) => {
                route.protocol.is_ours() || route.is_default() || is_later(route)
            }
            RoutingChange::AddRule(rule) => {
                let link = self.observed.link.as_ref().map(|link| link.index);
                rule.destination
                    .is_some_and(|destination| self.routes.contains(&(link, destination)))
            }
            RoutingChange::RemoveRule(_) => true,
            RoutingChange::SetSysctl { .. } => false,
        }
    }

    fn has_default(&self, table: u32) -> bool {
        let routes = &self.observed.routing.routes;
        routes.iter().any(|route| {
            route.table == table && route.is_default() && route.kind == RouteKind::UNICAST
        })
    }
}
