//! Which of a node's PFs are rails, and how each takes part in the probes. Nothing here does I/O.

use std::net::{IpAddr, Ipv6Addr};

use addresses::node::Switches;
use ipnetwork::IpNetwork;
use model::subnet_of;
use netlink::{Address, Link, Mac};

use crate::fabric::report::Endpoint;
use crate::host::inventory::{Function, Inventory, Pf};
use crate::host::placement::{BySwitch, Placements};
use crate::resources::offer::{Resources, all_offers};

/// What is known of the node.
pub struct RailFacts<'a> {
    pub inventory: &'a Inventory,
    pub tors: &'a Placements,
    pub resources: &'a Resources,
    pub switches: &'a Switches,
}

impl<'a> RailFacts<'a> {
    /// The Ethernet PFs that a network knows, and those with devices for pods that have an address or a switch.
    ///
    /// So a card's spare port is no rail, and nor is the node's own NIC.
    pub fn rails(&self) -> Vec<&'a Pf> {
        let is_shared = |name: &String| {
            self.resources
                .values()
                .any(|resource| resource.hcas.contains(name))
        };
        let has_devices = |pf: &Pf| {
            self.has_functions(pf)
                || self.is_offered(pf)
                || self
                    .functions(pf)
                    .any(|function| function.rdma_name.as_ref().is_some_and(is_shared))
        };
        let is_connected = |pf: &Pf| {
            !pf.last_known.addresses.is_empty() || self.switches.last_heard(&pf.name()).is_some()
        };
        let is_rail = |pf: &&Pf| {
            !pf.is_infiniband
                && (self.tors.contains_key(&pf.address) || (has_devices(pf) && is_connected(pf)))
        };
        self.inventory
            .pfs
            .values()
            .map(AsRef::as_ref)
            .filter(is_rail)
            .collect()
    }

    pub fn has_functions(&self, pf: &Pf) -> bool {
        self.functions(pf).any(|function| function.number.is_some())
    }

    /// A resource of several shared HCAs stays healthy while one of them works.
    pub fn can_withhold(&self, pf: &Pf) -> bool {
        let is_own = |name: &String| {
            self.functions(pf)
                .any(|function| function.rdma_name.as_ref() == Some(name))
        };
        self.is_offered(pf)
            || self
                .resources
                .values()
                .any(|resource| matches!(&resource.hcas[..], [only] if is_own(only)))
    }

    fn is_offered(&self, pf: &Pf) -> bool {
        all_offers(self.resources).any(|offer| offer.pf == pf.address)
    }

    fn functions(&self, pf: &Pf) -> impl Iterator<Item = &'a Function> + use<'a> {
        let address = pf.address;
        self.inventory
            .functions
            .values()
            .filter(move |function| function.pf.address == address)
    }

    /// The name under which a port is compared with other nodes' ports. It must not change with the port's cable.
    pub fn rail_name(&self, pf: &Pf) -> String {
        let is_own = |rail: &&String| {
            self.tors
                .values()
                .filter(|other| other.rail.as_ref() == Some(rail))
                .count()
                == 1
        };
        let placement = self
            .tors
            .get(&pf.address)
            .filter(|placement| placement.by_switch == BySwitch::No);
        let rail = placement
            .and_then(|placement| placement.rail.as_ref())
            .filter(is_own);
        rail.cloned().unwrap_or_else(|| pf.name())
    }

    /// The link for a PF's probes, and its endpoint. None if nothing says which ports the PF should reach.
    pub fn endpoint<'l>(
        &self,
        pf: &Pf,
        links: &'l [Link],
        addresses: &[Address],
    ) -> Option<(&'l Link, Endpoint)> {
        let placement = self.tors.get(&pf.address);
        let subnets = placement.map_or(&[][..], |placement| &placement.routed_subnets);
        let routed = |own: &IpNetwork| {
            subnets
                .iter()
                .find(|routed| routed.subnet.contains(own.ip()))
        };
        let own = pf
            .last_known
            .addresses
            .iter()
            .min_by_key(|own| (routed(own).is_none(), own.is_ipv6()));
        let holder = addresses.iter().find(|held| Some(&held.address) == own);
        let link_at = |index| links.iter().find(|link| Some(link.index) == index);
        let pf_link = links.iter().find(|link| link.name == pf.name())?;
        let bond =
            link_at(pf_link.controller).filter(|upper| upper.kind.as_deref() == Some("bond"));
        let link = link_at(holder.map(|held| held.link))
            .or(bond)
            .unwrap_or(pf_link);
        let tor = placement.and_then(|placement| placement.tor.as_ref());
        let (address, segment) = match (own, tor) {
            (Some(own), Some(tor)) => (own.ip(), format!("{tor} {}", subnet_of(*own))),
            (Some(own), None) => (own.ip(), subnet_of(*own).to_string()),
            (None, tor) => {
                // A port that carries only the pods' VLAN would drop the probes, which have no tag.
                let untagged = placement.filter(|placement| !placement.has_vlan)?;
                // The NADs of two rails may give their ToRs the same name.
                let segment = format!("{} {}", tor?, untagged.nad);
                (link_local(link.mac()?), segment)
            }
        };
        // A PF that is its own pods' router has a way out that no config names.
        let routed = own
            .and_then(routed)
            .filter(|routed| routed.gateway != address);
        let endpoint = Endpoint {
            link: link.name.clone(),
            mac: link.mac()?,
            address,
            gateway: routed.map(|routed| routed.gateway),
            network: routed.map_or(&segment, |routed| &routed.network).clone(),
            segment,
        };
        Some((link, endpoint))
    }
}

/// The address that IPv6 derives from a MAC. A probe needs some address, but the link need not have it.
fn link_local(Mac([a, b, c, d, e, f]): Mac) -> IpAddr {
    Ipv6Addr::from([
        0xfe,
        0x80,
        0,
        0,
        0,
        0,
        0,
        0,
        a ^ 2,
        b,
        c,
        0xff,
        0xfe,
        d,
        e,
        f,
    ])
    .into()
}
