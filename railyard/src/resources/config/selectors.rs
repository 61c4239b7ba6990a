//! Which devices a resource takes. Every key of a selector must match, by any one of its values.

use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use ipnetwork::IpNetwork;
use serde::Deserialize;
use topology::{DeviceId, PciAddress};

use crate::resources::hca::Hca;
use crate::resources::survey::{Function, Kind};

/// A vendor's or a device's number, or a partition key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct PciId(u16);

impl TryFrom<String> for PciId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let digits = text.trim().to_ascii_lowercase();
        let number = u16::from_str_radix(digits.trim_start_matches("0x"), 16);
        number.ok().map(Self).context("write up to four hex digits, such as \"15b3\"")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkType {
    Ether,
    Infiniband,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VdpaType {
    Vhost,
    Virtio,
}

/// A PF, and after `#` the numbers of some of its functions: `ens1#0,2-3`.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String", bound = "T: FromStr, T::Err: Into<Error>")]
struct Part<T> {
    pf: T,
    numbers: Vec<RangeInclusive<u32>>,
}

impl<T: FromStr<Err: Into<Error>>> TryFrom<String> for Part<T> {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
        };
        let (pf, numbers) = match text.split_once('#') {
            Some((pf, numbers)) => (pf, numbers.split(',').map(range).collect()),
            None => (text.as_str(), Some(Vec::new())),
        };
        let numbers = numbers.context("after # write the VFs' numbers, such as #0,2-3")?;
        Ok(Self { pf: pf.trim().parse().map_err(Into::into)?, numbers })
    }
}

impl<T> Part<T> {
    fn has(&self, number: Option<u32>) -> bool {
        any_or_none(&self.numbers, |range| number.is_some_and(|number| range.contains(&number)))
    }
}

#[derive(Debug, Deserialize)]
struct Subnet(#[serde(deserialize_with = "cni::text::cidr")] IpNetwork);

fn any_or_none<T>(values: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
}

fn allows<T: PartialEq>(values: &[T], found: Option<&T>) -> bool {
    any_or_none(values, |value| Some(value) == found)
}

fn allows_link_type(types: &[LinkType], is_infiniband: bool) -> bool {
    allows(types, Some(if is_infiniband { &LinkType::Infiniband } else { &LinkType::Ether }))
}

/// One object of a `resourceList` entry's `selectors`. `tors`, `pfSubnets` and `gpus` are Railyard's own.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    vendors: Vec<PciId>,
    devices: Vec<PciId>,
    drivers: Vec<String>,
    pci_addresses: Vec<PciAddress>,
    acpi_indexes: Vec<String>,
    pf_names: Vec<Part<String>>,
    root_devices: Vec<Part<PciAddress>>,
    link_types: Vec<LinkType>,
    p_keys: Vec<PciId>,
    aux_types: Vec<String>,
    ddp_profiles: Vec<String>,
    pub is_rdma: bool,
    pub need_vhost_net: bool,
    pub vdpa_type: Option<VdpaType>,
    pub(super) tors: Vec<String>,
    pf_subnets: Vec<Subnet>,
    gpus: Vec<usize>,
}

impl Selector {
    pub(super) fn validate(&self, key: &str) -> Result<()> {
        ensure!(!self.is_rdma || self.vdpa_type.is_none(), "{key} has both isRdma and vdpaType: remove one");
        ensure!(
            self.ddp_profiles.is_empty(),
            "{key}.ddpProfiles is {:?}, which Railyard does not read: name the PFs that have the profile in pfNames",
            self.ddp_profiles
        );
        Ok(())
    }

    pub fn matches(&self, function: &Function) -> bool {
        self.matches_itself(function) && self.matches_its_pf(function)
    }

    fn matches_itself(&self, function: &Function) -> bool {
        // A rail's PF must not be given to a pod in the moment before its VFs are made.
        let is_meant = function.kind != Kind::WholeNic || (self.tors.is_empty() && self.pf_subnets.is_empty());
        let has_vdpa = |kind| {
            let driver = if kind == VdpaType::Vhost { "vhost" } else { "virtio" };
            function.vdpa.as_ref().is_some_and(|vdpa| vdpa.kind == driver)
        };
        is_meant
            && allows(&self.vendors, function.vendor.as_ref())
            && allows(&self.devices, function.device.as_ref())
            && allows(&self.drivers, function.driver.as_ref())
            && allows(&self.acpi_indexes, function.acpi_index.as_ref())
            && allows(&self.p_keys, function.p_key.as_ref())
            && allows(&self.gpus, function.gpu.as_ref())
            && any_or_none(&self.pci_addresses, |address| DeviceId::from(*address) == function.id)
            && any_or_none(&self.aux_types, |kind| function.id.to_string().rsplit('.').nth(1) == Some(kind))
            && (!self.is_rdma || function.has_rdma)
            && self.vdpa_type.is_none_or(has_vdpa)
    }

    fn matches_its_pf(&self, Function { pf, number, .. }: &Function) -> bool {
        let has_name = |name: &String| pf.wiring.names.iter().any(|own| own.eq_ignore_ascii_case(name));
        let is_in = |Subnet(subnet): &Subnet| pf.wiring.addresses.iter().any(|own| subnet.contains(own.ip()));
        any_or_none(&self.pf_names, |part| has_name(&part.pf) && part.has(*number))
            && any_or_none(&self.root_devices, |part| part.pf == pf.address && part.has(*number))
            && allows_link_type(&self.link_types, pf.is_infiniband)
            && allows(&self.tors, pf.tor.as_ref())
            && any_or_none(&self.pf_subnets, is_in)
    }
}

/// The `selectors` of a `configList` entry.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HcaSelector {
    pub(super) vendors: Vec<PciId>,
    #[serde(rename = "deviceIDs")]
    pub(super) device_ids: Vec<PciId>,
    pub(super) drivers: Vec<String>,
    pub(super) if_names: Vec<String>,
    pub(super) link_types: Vec<LinkType>,
}

impl HcaSelector {
    pub fn matches(&self, hca: &Hca) -> bool {
        allows(&self.vendors, hca.vendor.as_ref())
            && allows(&self.device_ids, hca.device.as_ref())
            && allows(&self.drivers, hca.driver.as_ref())
            && any_or_none(&self.if_names, |name| hca.links.iter().any(|link| link.names().any(|own| own == name)))
            && allows_link_type(&self.link_types, hca.is_infiniband)
    }
}
