//! What an ADD or a CHECK asks for: the config, and this interface's share of `prevResult`.

use anyhow::{Result, ensure};
use cni::Call;
use model::{ErrorKind, InterfaceName, IpConfig, NetworkResult, Route, Version, WithKind};
use netlink::MAIN_TABLE;

use crate::config::{Config, ensure_short, subnet_of};

#[derive(Clone, Debug)]
pub struct Request {
    pub config: Config,
    /// The interface's addresses; never none.
    pub ips: Vec<IpConfig>,
    /// The result's routes in `main` that may be this interface's, each with its gateway filled in.
    pub routes: Vec<Route>,
    /// Before 0.3.0 a result has room for only one address of each family.
    pub may_omit_addresses: bool,
}

impl Request {
    pub fn parse(call: &Call, result: &NetworkResult, ifname: &InterfaceName) -> Result<Self> {
        Self::new(Config::parse(call)?, result, ifname, call.version)
            .with_kind(ErrorKind::InvalidConfig)
    }

    fn new(
        config: Config,
        result: &NetworkResult,
        ifname: &InterfaceName,
        version: Version,
    ) -> Result<Self> {
        ensure_short("prevResult.ips", result.ips.len())?;
        ensure_short("prevResult.routes", result.routes.len())?;
        let ips: Vec<IpConfig> = result.ips_of(ifname).copied().collect();
        ensure!(
            !ips.is_empty(),
            "prevResult.ips has no address for {ifname}: give the plugin that makes the interface an ipam section"
        );
        // A route names no interface, so where the result has several only its gateway can tell whose it is.
        let is_only_interface = ips.len() == result.ips.len();
        let routes = result.routes.iter().filter(|route| {
            route
                .table
                .is_none_or(|table| [0, MAIN_TABLE].contains(&table))
                && (route.gw.is_some() || is_only_interface)
                && ips
                    .iter()
                    .any(|ip| ip.address.is_ipv4() == route.dst.is_ipv4())
        });
        let routes = routes.map(|route| {
            let is_routed = route.scope.is_none_or(|scope| scope == 0);
            let gw = route
                .gw
                .or_else(|| result.gateway_for(route.dst).filter(|_| is_routed));
            Route {
                dst: subnet_of(route.dst),
                gw: gw.filter(|gateway| !gateway.is_unspecified()),
                ..*route
            }
        });
        Ok(Self {
            config,
            routes: routes.collect(),
            ips,
            may_omit_addresses: version < Version::V0_3_0,
        })
    }
}
