//! Which ToR and rail each PF belongs to. `resources::tors` finds that from the cluster's networks.

use std::collections::BTreeMap;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use topology::PciAddress;

/// The PFs that a network knows.
pub type Tors = BTreeMap<PciAddress, Placement>;

/// Where a network places a PF.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// Its NAD.
    pub nad: String,
    /// None with `pf_subnet`.
    pub tor: Option<String>,
    pub rail: Option<String>,
    /// The PF's addresses, if no network knows it without them.
    pub needs: Vec<IpNetwork>,
}

impl Placement {
    /// Whether a PF with these addresses has none in the families that it needs.
    pub fn is_lost_among(&self, addresses: &[IpNetwork]) -> bool {
        let lacks = |needed: &IpNetwork| {
            addresses
                .iter()
                .all(|own| own.is_ipv4() != needed.is_ipv4())
        };
        !self.needs.is_empty() && self.needs.iter().all(lacks)
    }
}
