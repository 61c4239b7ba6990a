//! Which ToR and rail each PF belongs to. `resources::tors` derives this from the cluster's networks.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use topology::PciAddress;

/// The PFs that a network knows.
pub type Placements = BTreeMap<PciAddress, Placement>;

/// Where a network places a PF.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The NAD of the network.
    pub nad: String,
    /// None with `pf_subnet`.
    pub tor: Option<String>,
    pub rail: Option<String>,
    /// The PF's addresses, if no network recognizes the PF without them.
    #[serde(rename = "needs")]
    pub required_addresses: Vec<IpNetwork>,
    #[serde(skip)]
    pub routed_subnets: Vec<RoutedSubnet>,
    /// Whether the network's pods send in a VLAN.
    #[serde(skip)]
    pub has_vlan: bool,
    #[serde(skip)]
    pub by_switch: BySwitch,
}

/// A subnet of a PF's pods, from which they get routes to the rest of their rail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoutedSubnet {
    pub subnet: IpNetwork,
    pub gateway: IpAddr,
    /// The same for all subnets that those routes connect.
    pub network: String,
}

/// Whether the PF's switch has chosen its ToR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BySwitch {
    #[default]
    No,
    Heard,
    /// It once has, and is not heard now, so the IPAM refuses the PF's pods.
    Awaited,
}

impl Placement {
    /// Whether a PF with these addresses has no address in any family of `required_addresses`.
    pub fn is_lost_among(&self, addresses: &[IpNetwork]) -> bool {
        let lacks = |needed: &IpNetwork| {
            addresses
                .iter()
                .all(|own| own.is_ipv4() != needed.is_ipv4())
        };
        !self.required_addresses.is_empty() && self.required_addresses.iter().all(lacks)
    }
}
