//! What a PF holds for one of its VFs.

use std::fmt::{self, Display};
use std::mem::discriminant;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Guid, Mac};

/// One of a VF's settings on its PF. `Display` uses the config's key names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum VfSetting {
    /// The admin MAC; zero leaves the choice to the VF.
    Mac(Mac),
    /// The tag that the PF puts on the VF's frames.
    Vlan {
        /// 0 for no tag.
        id: u16,
        /// The tag's priority.
        qos: u8,
        /// The kind of tag.
        protocol: VlanProtocol,
    },
    /// Transmit rates in Mbit/s; 0 for none.
    Rate {
        /// What the VF is guaranteed.
        min: u32,
        /// What the VF is limited to.
        max: u32,
    },
    /// Whether frames from another source MAC are dropped.
    SpoofCheck(bool),
    /// Whether the VF may change its MAC and listen to everything.
    Trust(bool),
    /// Where the VF's carrier comes from.
    LinkState(VfLinkState),
    /// On InfiniBand, the node GUID from the next bind on.
    NodeGuid(Guid),
    /// On InfiniBand, the port GUID from the next bind on.
    PortGuid(Guid),
}

impl VfSetting {
    /// The value that `settings` has for this kind of setting.
    pub fn counterpart_in(self, settings: &[Self]) -> Option<Self> {
        settings
            .iter()
            .copied()
            .find(|other| discriminant(other) == discriminant(&self))
    }
}

impl Display for VfSetting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let switch = |is_on: &bool| if *is_on { "on" } else { "off" };
        match self {
            Self::Mac(mac) => write!(formatter, "mac {mac}"),
            Self::Vlan { id, qos, protocol } => {
                let protocol = if *protocol == VlanProtocol::Dot1Q {
                    "802.1q"
                } else {
                    "802.1ad"
                };
                write!(formatter, "vlan {id}, vlanQoS {qos}, vlanProto {protocol}")
            }
            Self::Rate { min, max } => write!(formatter, "min_tx_rate {min}, max_tx_rate {max}"),
            Self::SpoofCheck(is_on) => write!(formatter, "spoofchk {}", switch(is_on)),
            Self::Trust(is_on) => write!(formatter, "trust {}", switch(is_on)),
            Self::LinkState(state) => write!(
                formatter,
                "link_state {}",
                format!("{state:?}").to_lowercase()
            ),
            Self::NodeGuid(guid) => write!(formatter, "node GUID {guid}"),
            Self::PortGuid(guid) => write!(formatter, "port GUID {guid}"),
        }
    }
}

/// A kind of VLAN tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum VlanProtocol {
    /// An ordinary tag.
    #[default]
    #[serde(rename = "802.1q")]
    Dot1Q,
    /// An outer tag, for Q-in-Q.
    #[serde(rename = "802.1ad")]
    Dot1Ad,
}

impl VlanProtocol {
    /// The protocol with this EtherType. Drivers that know only one kind of tag report 0.
    pub fn from_ether_type(ether_type: u16) -> Self {
        if ether_type == 0x88a8 {
            Self::Dot1Ad
        } else {
            Self::Dot1Q
        }
    }
}

/// Where a VF's carrier comes from, in the order of the kernel's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum VfLinkState {
    /// The VF has carrier when its PF does.
    Auto,
    /// The VF always has carrier.
    Enable,
    /// The VF never has carrier.
    Disable,
}

impl VfLinkState {
    /// The state with the kernel's number.
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::Auto, Self::Enable, Self::Disable]
            .get(number as usize)
            .copied()
    }
}
