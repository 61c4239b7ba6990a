//! What a caller asks for: the config, and one interface's share of a result.

use anyhow::Result;
use model::{ErrorKind, InterfaceName, IpConfig, NetworkResult, Route, subnet_of};
use netlink::MAIN_TABLE;

use crate::config::RoutingConfig;

const MAX_LIST_LENGTH: usize = 1024;

/// The routing that one interface should have.
#[derive(Clone, Debug)]
pub struct RoutingRequest {
    pub(crate) config: RoutingConfig,
    pub(crate) ifname: InterfaceName,
    /// The interface's addresses; at least one.
    pub(crate) ips: Vec<IpConfig>,
    /// The result's routes in `main` that may be this interface's, each with its gateway filled in.
    pub(crate) routes: Vec<Route>,
    /// Whether the link may have addresses that the result lacks. Before CNI 0.3.0, a result held one per family.
    pub may_omit_addresses: bool,
}

impl RoutingRequest {
    /// Takes from `result` the addresses and routes that belong to `ifname`.
    pub fn new(
        config: RoutingConfig,
        result: &NetworkResult,
        ifname: &InterfaceName,
    ) -> Result<Self> {
        ensure_short("prevResult.ips", result.ips.len())?;
        ensure_short("prevResult.routes", result.routes.len())?;
        let ips: Vec<IpConfig> = result.ips_of(ifname).copied().collect();
        if ips.is_empty() {
            return Err(ErrorKind::InvalidConfig.error(format_args!(
                "prevResult.ips has no address for {ifname}: give the plugin that makes the interface an ipam section"
            )));
        }
        // A route names no interface, so in a result with several interfaces only the gateway shows the owner.
        let is_only_interface = ips.len() == result.ips.len();
        let mut routes = Vec::new();
        for route in &result.routes {
            let is_in_main = matches!(route.table, None | Some(0 | MAIN_TABLE));
            let has_family = ips
                .iter()
                .any(|ip| ip.address.is_ipv4() == route.dst.is_ipv4());
            if is_in_main && has_family && (route.gw.is_some() || is_only_interface) {
                let gateway = match route.scope {
                    None | Some(0) => route.gw.or(result.gateway_for(route.dst)),
                    Some(_) => route.gw,
                };
                routes.push(Route {
                    dst: subnet_of(route.dst),
                    gw: gateway.filter(|gateway| !gateway.is_unspecified()),
                    ..*route
                });
            }
        }
        Ok(Self {
            config,
            ifname: ifname.clone(),
            routes,
            ips,
            may_omit_addresses: false,
        })
    }
}

/// Refuses an overlong list in a config or a result.
pub fn ensure_short(key: &str, length: usize) -> Result<()> {
    if length <= MAX_LIST_LENGTH {
        return Ok(());
    }
    Err(ErrorKind::InvalidConfig.error(format_args!(
        "{key} has {length} entries: use at most {MAX_LIST_LENGTH}"
    )))
}
