//! How much of each range is used, and how much is free.

use std::collections::{BTreeMap, BTreeSet};

use addresses::config::{Addressing, RangeSource};
use addresses::lease::{AddressKey, Lease, PfAddress};
use addresses::plan::{ObservedNode, ObservedPf, Pool};
use ipnetwork::IpNetwork;
use serde::Serialize;

use super::leases::LeaseEntry;
use super::nad::networks::{self, Network};

/// The part of a Lease that counting needs.
#[derive(Clone, Debug)]
pub struct Taken {
    pub address_key: AddressKey,
    is_excluded: bool,
    is_devices: bool,
    pf: Option<Box<PfAddress>>,
}

impl From<&LeaseEntry> for Taken {
    fn from(LeaseEntry { stored, .. }: &LeaseEntry) -> Self {
        Self {
            address_key: stored.lease.address_key.clone(),
            is_excluded: stored.lease.is_exclusion(),
            is_devices: stored.lease.device_holder().is_some(),
            pf: stored.lease.pf.clone(),
        }
    }
}

/// The use of one range.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct RangeUsage<'a> {
    pub space: String,
    pub range: IpNetwork,
    pub tor: Option<String>,
    /// What the config leaves for pods: the sum of `used`, `excluded` and `free`.
    pub size: u128,
    pub used: u128,
    /// How many of the used addresses are devices', with or without a pod.
    #[serde(skip)]
    pub reserved: u128,
    /// Excluded by Leases. The config's own exclusions are not part of `size`.
    pub excluded: u128,
    pub free: u128,
    /// The NADs that have this range.
    pub networks: Vec<&'a str>,
}

/// Which of a cluster's addresses are taken, in order.
pub struct TakenAddresses(Vec<Taken>);

impl FromIterator<Taken> for TakenAddresses {
    fn from_iter<I: IntoIterator<Item = Taken>>(taken: I) -> Self {
        let mut taken = Vec::from_iter(taken);
        taken.sort_unstable_by(|one, other| one.address_key.cmp(&other.address_key));
        Self(taken)
    }
}

impl TakenAddresses {
    pub fn from_leases(entries: &[LeaseEntry]) -> Self {
        entries.iter().map(Taken::from).collect()
    }

    /// The usage of each range of these networks. A range that several networks share is counted once.
    pub fn usages<'a>(
        &self,
        networks: impl IntoIterator<Item = &'a Network>,
    ) -> Vec<RangeUsage<'a>> {
        let mut usages = BTreeMap::new();
        for copies in networks::grouped(networks) {
            let addressing = &copies[0].addressing;
            for pool in self.pools(addressing) {
                let key = (
                    &addressing.space,
                    pool.subnet,
                    pool.tor.clone(),
                    pool.usable.extent(),
                    pool.usable.size(),
                );
                let usage = usages
                    .entry(key)
                    .or_insert_with(|| self.usage(&addressing.space, &pool));
                usage
                    .networks
                    .extend(copies.iter().map(|network| network.definition.as_str()));
            }
        }
        for usage in usages.values_mut() {
            usage.networks.sort_unstable();
            usage.networks.dedup();
        }
        usages.into_values().collect()
    }

    /// The pods' Leases that were taken on one of these networks, each with its `name`, and that none of them gives now.
    pub fn outside<'a>(
        &self,
        networks: &[(&str, &Addressing)],
        entries: &'a [LeaseEntry],
    ) -> Vec<&'a Lease> {
        let mut pools = BTreeMap::<_, Vec<Pool>>::new();
        // The ranges of `pf_subnet` are known only as far as the agents have published them.
        let mut partly_known = BTreeSet::new();
        for &(name, addressing) in networks {
            pools
                .entry((name, &*addressing.space))
                .or_default()
                .extend(self.pools(addressing));
            if matches!(addressing.source, RangeSource::PfSubnets(_)) {
                partly_known.insert(name);
            }
        }
        let mut outside = Vec::new();
        for entry in entries {
            let lease = &entry.stored.lease;
            let name = lease
                .user()
                .map_or("", |holder| holder.owner.network.as_str());
            let address = lease.address_key.address;
            if let Some(pools) = pools.get(&(name, &*lease.address_key.space))
                && pools.iter().all(|pool| !pool.usable.contains(address))
                && (!partly_known.contains(name)
                    || pools.iter().any(|pool| pool.subnet.contains(address)))
            {
                outside.push(lease);
            }
        }
        outside
    }

    /// The usage of one pool.
    pub fn usage(&self, space: &str, pool: &Pool) -> RangeUsage<'static> {
        let (mut used, mut reserved, mut excluded) = (0, 0, 0);
        if let Some(extent) = pool.usable.extent() {
            let first = AddressKey::new(space, extent.first());
            let last = AddressKey::new(space, extent.last());
            let start = self.0.partition_point(|taken| taken.address_key < first);
            for taken in self.0[start..]
                .iter()
                .take_while(|taken| taken.address_key <= last)
            {
                let count = if taken.is_excluded {
                    &mut excluded
                } else {
                    &mut used
                };
                if pool.usable.contains(taken.address_key.address) {
                    *count += 1;
                    reserved += u128::from(taken.is_devices);
                }
            }
        }
        let size = pool.usable.size();
        RangeUsage {
            space: space.into(),
            range: pool.subnet,
            tor: pool.tor.clone(),
            size,
            used,
            reserved,
            excluded,
            free: size - used - excluded,
            networks: Vec::new(),
        }
    }

    /// A config's pools on any node. The pools of `pf_subnet` follow from the PF addresses that agents have excluded.
    pub fn pools(&self, addressing: &Addressing) -> Vec<Pool> {
        match &addressing.source {
            RangeSource::Ranges(ranges) => ranges
                .iter()
                .map(|range| addressing.pool(range, None, &[]))
                .collect(),
            RangeSource::Tors(tors) => tors
                .iter()
                .flat_map(|tor| addressing.pools_of(tor, &[]))
                .collect(),
            RangeSource::PfSubnets(_) => self
                .hosts()
                .filter_map(|host| addressing.pools(&host).ok())
                .flatten()
                .collect(),
        }
    }

    fn hosts(&self) -> impl Iterator<Item = ObservedNode> {
        let mut pfs = BTreeMap::<_, ObservedPf>::new();
        for PfAddress { node, pf, address } in self.0.iter().filter_map(|taken| taken.pf.as_deref())
        {
            pfs.entry((node, pf)).or_default().addresses.push(*address);
        }
        pfs.into_values().map(|pf| ObservedNode {
            pf: Some(pf),
            ..ObservedNode::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::nad::networks::tests::networks_of_nad;

    fn usages(ipam: &str, taken: Vec<Taken>) -> Vec<(String, [u128; 3])> {
        let networks = networks_of_nad(
            "a",
            &format!(r#"{{"ipam": {{"type": "ipam-whereabouts-rs", {ipam}}}}}"#),
        );
        let usages = TakenAddresses::from_iter(taken)
            .usages(&networks)
            .into_iter();
        usages
            .map(|usage| {
                (
                    usage.range.to_string(),
                    [usage.used, usage.excluded, usage.free],
                )
            })
            .collect()
    }

    fn used(space: &str, address: &str) -> Taken {
        Taken {
            address_key: AddressKey::new(space, address.parse().unwrap()),
            is_excluded: false,
            is_devices: false,
            pf: None,
        }
    }

    #[test]
    fn only_usable_addresses_of_the_same_space_count() {
        let ipam = r#""range": "fd00::/64", "exclude": ["fd00::5"], "network_name": "b""#;
        let taken = [
            ("a", "fd00::1"),
            ("b", "fd00::1"),
            ("b", "fd00::5"),
            ("b", "fd01::1"),
            ("c", "fd00::2"),
        ];
        let taken = taken.map(|(space, address)| used(space, address)).into();
        assert_eq!(
            usages(ipam, taken),
            [("fd00::/64".into(), [1, 0, (1 << 64) - 4])]
        );
    }

    #[test]
    fn the_ranges_of_pf_subnet_follow_from_the_pfs_exclusions() {
        let from_pf = |node: &str, cidr: &str| {
            let pf = PfAddress {
                node: node.into(),
                pf: "rail0".into(),
                address: cidr.parse().unwrap(),
            };
            Taken {
                address_key: AddressKey::new("", pf.address.ip()),
                is_excluded: true,
                is_devices: false,
                pf: Some(pf.into()),
            }
        };
        let pfs = [
            from_pf("a", "10.0.0.1/24"),
            from_pf("b", "10.0.0.2/24"),
            from_pf("c", "10.0.1.1/28"),
        ];
        let taken = pfs.into_iter().chain([used("", "10.0.0.9")]).collect();
        assert_eq!(
            usages(r#""pf_subnet": {"ipv4": {}}"#, taken),
            [
                ("10.0.0.0/24".into(), [1, 2, 251]),
                ("10.0.1.0/28".into(), [0, 1, 13])
            ]
        );
    }
}
