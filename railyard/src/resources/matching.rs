//! Which devices a selector takes. Every key must match, by any one of its values.

use topology::DeviceId;

use super::config::selectors::{HcaSelector, LinkType, Part, Selector, Subnet, VdpaType};
use crate::host::hca::Hca;
use crate::host::inventory::{Function, Kind};

fn any_or_none<T>(values: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
}

fn allows<T: PartialEq>(values: &[T], found: Option<&T>) -> bool {
    any_or_none(values, |value| Some(value) == found)
}

fn allows_link_type(types: &[LinkType], is_infiniband: bool) -> bool {
    allows(
        types,
        Some(if is_infiniband {
            &LinkType::Infiniband
        } else {
            &LinkType::Ether
        }),
    )
}

impl<T> Part<T> {
    fn has(&self, number: Option<u32>) -> bool {
        any_or_none(&self.numbers, |range| {
            number.is_some_and(|number| range.contains(&number))
        })
    }
}

impl Selector {
    pub fn matches(&self, function: &Function) -> bool {
        self.matches_itself(function) && self.matches_its_pf(function)
    }

    pub fn takes_tor(&self, tor: Option<&String>, rail: Option<&String>) -> bool {
        allows(&self.tors, tor)
            && any_or_none(&self.rails, |own| rail == Some(&own.trim().to_lowercase()))
    }

    fn matches_itself(&self, function: &Function) -> bool {
        // A rail's PF must not be given to a pod in the moment before its VFs are made.
        let is_meant =
            function.kind != Kind::WholeNic || (!self.needs_tors() && self.pf_subnets.is_empty());
        let has_vdpa = |kind| {
            let driver = if kind == VdpaType::Vhost {
                "vhost"
            } else {
                "virtio"
            };
            function
                .vdpa
                .as_ref()
                .is_some_and(|vdpa| vdpa.kind == driver)
        };
        is_meant
            && allows(&self.vendors, function.vendor.as_ref())
            && allows(&self.devices, function.device.as_ref())
            && allows(&self.drivers, function.driver.as_ref())
            && allows(&self.acpi_indexes, function.acpi_index.as_ref())
            && allows(&self.p_keys, function.p_key.as_ref())
            && allows(&self.gpus, function.gpu.as_ref())
            && any_or_none(&self.pci_addresses, |address| {
                DeviceId::from(*address) == function.id
            })
            && any_or_none(&self.aux_types, |kind| {
                function.id.to_string().rsplit('.').nth(1) == Some(kind)
            })
            && (!self.is_rdma || function.has_rdma)
            && self.vdpa_type.is_none_or(has_vdpa)
    }

    fn matches_its_pf(&self, Function { pf, number, .. }: &Function) -> bool {
        let has_name = |name: &String| {
            pf.last_known
                .names
                .iter()
                .any(|own| own.eq_ignore_ascii_case(name))
        };
        let is_in = |Subnet(subnet): &Subnet| {
            pf.last_known
                .addresses
                .iter()
                .any(|own| subnet.contains(own.ip()))
        };
        any_or_none(&self.pf_names, |part| {
            has_name(&part.pf) && part.has(*number)
        }) && any_or_none(&self.root_devices, |part| {
            part.pf == pf.address && part.has(*number)
        }) && allows_link_type(&self.link_types, pf.is_infiniband)
            && self.takes_tor(pf.tor(), pf.rail())
            && any_or_none(&self.pf_subnets, is_in)
    }
}

impl HcaSelector {
    pub fn matches(&self, hca: &Hca) -> bool {
        allows(&self.vendors, hca.vendor.as_ref())
            && allows(&self.device_ids, hca.device.as_ref())
            && allows(&self.drivers, hca.driver.as_ref())
            && any_or_none(&self.if_names, |name| {
                hca.links
                    .iter()
                    .any(|link| link.names().any(|own| own == name))
            })
            && allows_link_type(&self.link_types, hca.is_infiniband)
    }
}
