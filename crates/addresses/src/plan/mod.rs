//! From a config and what was seen of the node to the pools that an ADD draws from. Only [`ObservedNode::observe`] does I/O.

mod observe;
mod pf_subnet;
#[cfg(test)]
mod tests;
mod tors;

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnetwork::IpNetwork;
use model::{Dns, ErrorKind, IpConfig, NetworkResult, Route, WithKind};

use crate::config::{
    AddressRequest, Addressing, Range, RangeSource, RequestedAddress, Tor, in_family,
};
use crate::set::{AddressSet, Span};
use crate::some_of;
pub use observe::{ObservedNode, ObservedPf};

/// The addresses that one range has for pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    /// The ToR that the pool belongs to, if any.
    pub tor: Option<String>,
    /// The range's subnet.
    pub subnet: IpNetwork,
    /// The range's bounds, less every exclusion that is not a Lease.
    pub usable: AddressSet,
    /// The subnet's router.
    pub gateway: Option<IpAddr>,
    /// The range's own routes.
    pub routes: Vec<Route>,
}

impl Display for Pool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "range {}", self.subnet)?;
        if let Some(tor) = &self.tor {
            write!(formatter, " of ToR {tor}")?;
        }
        Ok(())
    }
}

/// One address to take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    /// The pool to take the address from.
    pub pool: Pool,
    /// The usable address that the pod has asked for, if any.
    pub requested: Option<IpAddr>,
}

/// What an ADD is to give.
#[derive(Clone, Debug)]
pub struct AddressPlan {
    /// The addresses that need Leases.
    pub wants: Vec<Want>,
    statics: Vec<IpConfig>,
    routes: Vec<Route>,
    dns: Dns,
}

impl AddressPlan {
    /// The result, once each want has its address.
    pub fn result(self, addresses: &[IpAddr]) -> Result<NetworkResult> {
        let mut ips = Vec::new();
        for (Want { pool, .. }, &address) in self.wants.iter().zip(addresses) {
            let address = IpNetwork::new(address, pool.subnet.prefix())?;
            ips.push(IpConfig {
                address,
                gateway: pool.gateway,
                interface: None,
            });
        }
        ips.extend(self.statics);
        Ok(NetworkResult {
            interfaces: Vec::new(),
            ips,
            routes: self.routes,
            dns: self.dns,
        })
    }
}

impl Addressing {
    /// The pool of one range, without the addresses that are known to be `in_use` on the host.
    pub fn pool(&self, range: &Range, tor: Option<&str>, in_use: &[IpAddr]) -> Pool {
        let gateway = range.gateway.or(in_family(self.gateway, range.subnet));
        // A range made from a PF's subnet has routers of its own.
        let own_routers = range
            .routes
            .iter()
            .filter_map(|route| route.gw)
            .chain(gateway);
        let routers = self
            .routers
            .range(range.bounds.first()..=range.bounds.last())
            .copied()
            .chain(own_routers);
        let statics = self.statics.iter().map(|ip| ip.address.ip());
        let single = routers
            .chain(statics)
            .chain(in_use.iter().copied())
            .map(Span::from);
        let excluded = self
            .exclude
            .reaching_into(range.bounds)
            .iter()
            .chain(&range.exclude)
            .copied()
            .chain(single);
        Pool {
            tor: tor.map(str::to_owned),
            subnet: range.subnet,
            usable: AddressSet::from(range.bounds).without(excluded),
            gateway,
            routes: range.routes.clone(),
        }
    }

    /// The pools of a ToR's ranges.
    pub fn pools_of(&self, tor: &Tor, in_use: &[IpAddr]) -> Vec<Pool> {
        tor.ranges
            .iter()
            .map(|range| self.pool(range, Some(&tor.name), in_use))
            .collect()
    }

    /// Whether the choice of ranges depends on the PF.
    pub fn needs_pf(&self) -> bool {
        match &self.source {
            RangeSource::Ranges(_) => false,
            RangeSource::Tors(tors) => tors.iter().any(Tor::depends_on_pf),
            RangeSource::PfSubnets(_) => true,
        }
    }

    /// Whether the choice of ranges depends on the Node's labels, on this host.
    pub fn needs_labels(&self, host: &ObservedNode) -> bool {
        let RangeSource::Tors(tors) = &self.source else {
            return false;
        };
        tors.iter()
            .any(|tor| !tor.node_labels.is_empty() && tors::fits_but_for_labels(tor, host))
    }

    /// Whether some ToR matches by its switch's name.
    pub fn needs_switch(&self) -> bool {
        matches!(&self.source, RangeSource::Tors(tors) if tors.iter().any(|tor| !tor.switches.is_empty()))
    }

    /// Whether the ranges cannot be chosen on this host until the PF's switch is heard.
    pub fn awaits_switch(&self, host: &ObservedNode) -> bool {
        matches!(&self.source, RangeSource::Tors(all) if tors::await_switch(all, host))
    }

    /// The pools for this host. An attachment takes one address from each.
    pub fn pools(&self, host: &ObservedNode) -> Result<Vec<Pool>> {
        if self.awaits_switch(host) {
            return Err(ErrorKind::TryLater.error(format_args!(
                "ipam.tors matches by switches, and the switch of {host} is unknown, or was last heard too long ago or \
                 before the link went down: see that the switch sends LLDP with its name, and that Railyard's agent runs"
            )));
        }
        let pool = |range: &Range| self.pool(range, None, &host.addresses);
        let pools = || match &self.source {
            _ if self.needs_pf() && host.pf.is_none() => bail!(
                "deviceID and master are both missing, so no PF can choose the range: annotate the \
                 NetworkAttachmentDefinition with k8s.v1.cni.cncf.io/resourceName, or name the PF in master"
            ),
            RangeSource::Ranges(ranges) => Ok(ranges.iter().map(pool).collect()),
            RangeSource::Tors(all) => {
                let chosen = tors::choose(all, host)?.into_iter();
                Ok(chosen
                    .flat_map(|tor| self.pools_of(tor, &host.addresses))
                    .collect())
            }
            RangeSource::PfSubnets(families) => {
                let from_pf = |pf| {
                    families
                        .iter()
                        .map(move |family| Ok(pool(&pf_subnet::range(family, pf)?)))
                };
                host.pf.iter().flat_map(from_pf).collect()
            }
        };
        pools().with_kind(ErrorKind::InvalidConfig)
    }

    /// The plan for one ADD into these pools.
    pub fn plan(
        &self,
        pools: Vec<Pool>,
        request: &AddressRequest,
        host: &ObservedNode,
    ) -> Result<AddressPlan> {
        let mut requested: Vec<Option<IpAddr>> = vec![None; pools.len()];
        let mut statics = self.statics.clone();
        for &wanted in &request.addresses {
            let address = wanted.address;
            let Some(first) = pools.iter().find(|pool| pool.usable.contains(address)) else {
                statics.push(
                    self.unmanaged(wanted, &pools, host)
                        .with_kind(ErrorKind::InvalidConfig)?,
                );
                continue;
            };
            if requested.contains(&Some(address)) {
                continue;
            }
            // A pool gives one requested address, or a pod's author could empty a range.
            let is_open = |&index: &usize| {
                pools[index].usable.contains(address) && requested[index].is_none()
            };
            let Some(index) = (0..pools.len()).find(is_open) else {
                return Err(ErrorKind::InvalidConfig.error(format_args!(
                    "the requested address {address} is a second one of {first}: request one"
                )));
            };
            requested[index] = Some(address);
        }
        for ip in &mut statics {
            ip.gateway = request
                .gateways
                .iter()
                .copied()
                .find(|&gateway| ip.address.contains(gateway))
                .or(ip.gateway);
        }
        let mut seen: HashSet<&Route> = self.routes.iter().collect();
        let of_pools = pools
            .iter()
            .flat_map(|pool| &pool.routes)
            .filter(|route| seen.insert(route));
        let mut routes: Vec<Route> = self.routes.iter().chain(of_pools).copied().collect();
        let mut routed: HashSet<IpNetwork> = routes.iter().map(|route| route.dst).collect();
        routed.extend(pools.iter().map(|pool| pool.subnet));
        let to_other_racks = pools.iter().flat_map(|pool| self.routes_along_rail(pool));
        routes.extend(to_other_racks.filter(|route| routed.insert(route.dst)));
        let mut wants = Vec::new();
        for (mut pool, &own) in pools.into_iter().zip(&requested) {
            let others = requested
                .iter()
                .flatten()
                .copied()
                .filter(|&address| Some(address) != own);
            pool.usable = pool.usable.without(others);
            wants.push(Want {
                pool,
                requested: own,
            });
        }
        Ok(AddressPlan {
            wants,
            statics,
            routes,
            dns: self.dns.clone(),
        })
    }

    /// The ToR that a pool belongs to.
    pub fn tor_of(&self, pool: &Pool) -> Option<&Tor> {
        let RangeSource::Tors(tors) = &self.source else {
            return None;
        };
        let has_range = |tor: &Tor| tor.ranges.iter().any(|range| range.subnet == pool.subnet);
        tors.iter()
            .find(|tor| pool.tor.as_ref() == Some(&tor.name) && has_range(tor))
    }

    /// RDMA's connection manager looks a peer up with no source address, so the rail's subnets need routes of their own.
    pub fn routes_along_rail(&self, pool: &Pool) -> Vec<Route> {
        let rail = self.tor_of(pool).and_then(|tor| tor.rail.as_ref());
        let (RangeSource::Tors(tors), Some(_), Some(_)) = (&self.source, rail, pool.gateway) else {
            return Vec::new();
        };
        let ranges = tors
            .iter()
            .filter(|tor| tor.rail.as_ref() == rail)
            .flat_map(|tor| &tor.ranges);
        let subnets = ranges
            .map(|range| range.subnet)
            .filter(|subnet| subnet.is_ipv4() == pool.subnet.is_ipv4());

        subnets.map(|dst| Route::new(dst, pool.gateway)).collect()
    }

    /// Accepts a requested address that no pool has, unless the address could belong to another host or pod.
    fn unmanaged(
        &self,
        wanted: RequestedAddress,
        pools: &[Pool],
        host: &ObservedNode,
    ) -> Result<IpConfig> {
        let RequestedAddress { address, cidr } = wanted;
        if let Some(pool) = pools.iter().find(|pool| pool.subnet.contains(address)) {
            bail!(
                "the requested address {address} is excluded from {pool}, or out of its bounds: request another"
            );
        }
        let is_spoken_for = self.is_in_a_range(address)
            || self.exclude.contains(address)
            || self
                .ranges()
                .iter()
                .flat_map(|range| &range.exclude)
                .any(|span| span.contains(address))
            || self.routers.contains(&address)
            || self.is_static(address)
            || host.addresses.contains(&address)
            || host
                .pf
                .iter()
                .flat_map(|pf| &pf.addresses)
                .any(|subnet| subnet.contains(address));
        if is_spoken_for || !self.allows_unmanaged {
            let other_remedy = if is_spoken_for {
                ""
            } else {
                ", or set ipam.allow_unmanaged_ips"
            };
            let ranges = some_of(pools);
            bail!(
                "the requested address {address} is outside this interface's ranges ({ranges}): request one inside{other_remedy}"
            );
        }
        let remedy = || {
            format!(
                "the requested address {address} is in no range: give it a prefix length, as in /24"
            )
        };
        Ok(IpConfig {
            address: cidr.with_context(remedy)?,
            gateway: None,
            interface: None,
        })
    }

    /// Whether the config gives the address to every pod, with no Lease.
    pub fn is_static(&self, address: IpAddr) -> bool {
        self.statics.iter().any(|ip| ip.address.ip() == address)
    }

    /// Whether the address lies in a subnet that the config spells out.
    pub fn is_in_a_range(&self, address: IpAddr) -> bool {
        self.ranges()
            .iter()
            .any(|range| range.subnet.contains(address))
    }
}
