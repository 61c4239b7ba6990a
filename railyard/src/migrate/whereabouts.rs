//! Whereabouts' objects, and the addresses that their names and offsets stand for.

use std::collections::BTreeMap;
use std::net::IpAddr;

use addresses::config::{parse_address, parse_cidr};
use addresses::lease::AddressKey;
use addresses::set::{above, number_of};
use ipnetwork::IpNetwork;
use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};
use serde::{Deserialize, Serialize};

pub const GROUP: &str = "whereabouts.cni.cncf.io";

#[derive(Clone, Copy)]
pub enum ObjectKind {
    IpPool,
    IpReservation,
}

impl ObjectKind {
    pub fn plural(self) -> &'static str {
        match self {
            Self::IpPool => "ippools",
            Self::IpReservation => "overlappingrangeipreservations",
        }
    }

    pub fn resource(self) -> ApiResource {
        let name = match self {
            Self::IpPool => "IPPool",
            Self::IpReservation => "OverlappingRangeIPReservation",
        };
        ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(GROUP, "v1alpha1", name),
            self.plural(),
        )
    }
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Object<Spec> {
    pub metadata: ObjectMeta,
    pub spec: Spec,
}

impl<Spec> Object<Spec> {
    pub fn new(name: &str, spec: Spec) -> Self {
        let metadata = ObjectMeta {
            name: Some(name.into()),
            ..ObjectMeta::default()
        };
        Self { metadata, spec }
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }
}

pub type IpPool = Object<PoolSpec>;
pub type IpReservation = Object<Allocation>;

impl IpPool {
    /// What the pool's name has before the range: the address space, a slice's node, both or nothing.
    pub fn prefix(&self) -> Option<&str> {
        let prefix = self
            .name()
            .strip_suffix(&self.spec.range.replace([':', '/'], "-"))?;
        Some(prefix.strip_suffix('-').unwrap_or(prefix))
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolSpec {
    pub range: String,
    /// The entries, by their decimal offset from the address in `range`.
    pub allocations: BTreeMap<String, Allocation>,
}

impl PoolSpec {
    pub fn subnet(&self) -> Option<IpNetwork> {
        parse_cidr(&self.range).ok()
    }

    pub fn address_at(&self, offset: &str) -> Option<IpAddr> {
        above(self.subnet()?.ip(), offset.parse().ok()?)
    }

    /// None for an offset beyond what whereabouts can read back.
    pub fn offset_of(&self, address: IpAddr) -> Option<String> {
        let offset = number_of(address).checked_sub(number_of(self.subnet()?.ip()))?;
        Some(i64::try_from(offset).ok()?.to_string())
    }
}

/// A pool's entry, or a reservation.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocation {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub id: String,
    /// A reservation's name for `id`, which older CRDs require.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub containerid: String,
    /// `namespace/pod`.
    pub podref: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ifname: String,
}

fn in_space(space: &str, text: String) -> String {
    let name = text.replace([':', '/'], "-");
    if space.is_empty() {
        name
    } else {
        format!("{space}-{name}")
    }
}

pub fn pool_name(space: &str, subnet: IpNetwork) -> String {
    in_space(space, subnet.to_string())
}

pub fn reservation_name(address_key: &AddressKey) -> String {
    let mut address = address_key.address.to_string();
    if address.ends_with(':') {
        address.push('0');
    }
    in_space(&address_key.space, address)
}

/// Each way to read a name as an address space and a rest, beginning with the default space.
pub fn splits(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let at_hyphens = name
        .match_indices('-')
        .map(|(at, _)| (&name[..at], &name[at + 1..]));
    [("", name)].into_iter().chain(at_hyphens)
}

/// Each address that a reservation's name could stand for: `a-fd00--7` is fd00::7 of space `a`, or a:fd00::7.
pub fn readings(name: &str) -> impl Iterator<Item = AddressKey> {
    splits(name).filter_map(|(space, rest)| {
        let address = parse_address(&rest.replace('-', ":")).ok()?;
        Some(AddressKey::new(space, address))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservations_name_can_be_read_back() {
        for (space, address, name) in [
            ("", "10.0.0.7", "10.0.0.7"),
            ("rail-0", "10.0.0.7", "rail-0-10.0.0.7"),
            ("", "fd00:1::", "fd00-1--0"),
            ("a", "fd00::7", "a-fd00--7"),
        ] {
            let address_key = AddressKey::new(space, address.parse().unwrap());
            assert_eq!(reservation_name(&address_key), name);
            assert!(
                readings(name).any(|reading| reading == address_key),
                "{name}"
            );
        }
        assert_eq!(readings("rail-0-10.0.0.7").count(), 1);
    }

    #[test]
    fn an_offset_is_one_that_whereabouts_can_read() {
        let pool = PoolSpec {
            range: "fd00::/64".into(),
            ..PoolSpec::default()
        };
        assert_eq!(
            pool.offset_of("fd00::100".parse().unwrap()).as_deref(),
            Some("256")
        );
        assert_eq!(pool.address_at("256"), "fd00::100".parse().ok());
        assert_eq!(pool.offset_of("fd00::8000:0:0:0".parse().unwrap()), None);
        assert_eq!(pool.address_at("-1"), None);
    }
}
