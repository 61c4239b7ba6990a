//! What a config asks of a device.

use std::fmt::{self, Display};

use anyhow::{Error, Result, ensure};
use netlink::{Guid, Mac, VfLinkState, VfSetting};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use topology::{DeviceId, Partition};

/// How much of a device an attachment takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    /// Only the RDMA device, of a link that an earlier plugin has put in the pod. It is given back first.
    RdmaOnly,
    /// The function: its settings, its link and, if asked, its RDMA device.
    #[default]
    Function,
}

/// What is wanted. What is absent is left alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// How much is taken.
    pub role: Role,
    /// VLAN, rates, spoof check, trust and link state.
    pub settings: Vec<VfSetting>,
    /// The admin MAC and the link's.
    pub mac: Option<Mac>,
    /// The link's MTU.
    pub mtu: Option<u32>,
    /// Whether an MTU above the PF's is left out, as upstream's plugins leave out any.
    pub is_mtu_optional: bool,
    /// Whether an Ethernet link without `mtu` takes its PF's.
    pub inherits_mtu: bool,
    /// On InfiniBand, the node and port GUID.
    pub guid: Option<Guid>,
    /// On InfiniBand, the partition that the port must be in.
    pub partition: Option<Partition>,
    /// Whether the device must be on `vfio-pci`.
    pub needs_vfio: bool,
    /// Whether a PF on `vfio-pci` is accepted, and left alone.
    pub accepts_vfio_pf: bool,
    /// What becomes of the RDMA device.
    pub rdma: RdmaRequest,
}

impl Request {
    /// The link state that is asked for, if any.
    pub fn link_state(&self) -> Option<VfLinkState> {
        link_state_in(&self.settings)
    }

    /// Whether it changes anything that the PF holds for the VF.
    pub(crate) fn has_settings(&self) -> bool {
        !self.settings.is_empty() || self.mac.is_some() || self.guid.is_some()
    }
}

pub(crate) fn link_state_in(settings: &[VfSetting]) -> Option<VfLinkState> {
    settings.iter().find_map(|setting| {
        if let VfSetting::LinkState(state) = setting {
            Some(*state)
        } else {
            None
        }
    })
}

/// What is wanted of the RDMA device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RdmaRequest {
    /// Whether it is needed, and whether it moves.
    pub isolation: Isolation,
    /// Whether a function without one gets a Soft-RoCE device.
    pub is_soft: bool,
    /// Its name while the pod has it.
    pub name: Option<RdmaName>,
    /// RoCE mode, ToS and traffic class.
    pub settings: Vec<RdmaSetting>,
    /// Whether a driver without traffic classes is let off, as upstream's `rdmaQoS` does.
    pub is_traffic_class_optional: bool,
    /// Whether a zero node GUID that cannot be mended is let off. Only the connection manager needs a GUID.
    pub is_guid_optional: bool,
    /// Whether the device may end up with another `uverbsN`.
    pub may_renumber: bool,
}

/// Whether the RDMA device is needed, and whether it moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// It moves, which needs exclusive mode.
    Required,
    /// It moves in exclusive mode, and stays in shared mode.
    #[default]
    Auto,
    /// It is not looked at.
    Off,
    /// It stays, and need not exist; a zero GUID is mended if that can be done. The default of `sriov`.
    #[serde(skip)]
    Stays,
}

/// A default for the RDMA device's traffic. It prints in the words of a config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RdmaSetting {
    /// The RoCE version of connections that rdma_cm makes.
    RoceMode(RoceMode),
    /// The ToS byte of those connections.
    Tos(u8),
    /// The traffic class that the driver forces on all traffic, or none.
    TrafficClass(Option<u8>),
}

/// A version of RoCE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RoceMode {
    /// Straight over Ethernet.
    V1,
    /// Over UDP.
    V2,
}

impl RdmaSetting {
    /// Whether rdma_cm keeps it, which knows a device only by its name.
    pub(crate) fn is_of_rdma_cm(self) -> bool {
        !matches!(self, Self::TrafficClass(_))
    }
}

impl Display for RdmaSetting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RoceMode(RoceMode::V1) => write!(formatter, "rdma.roceMode v1"),
            Self::RoceMode(RoceMode::V2) => write!(formatter, "rdma.roceMode v2"),
            Self::Tos(tos) => write!(formatter, "rdma.tos {tos}"),
            Self::TrafficClass(Some(class)) => write!(formatter, "rdma.trafficClass {class}"),
            Self::TrafficClass(None) => write!(formatter, "no rdma.trafficClass"),
        }
    }
}

/// A name for an RDMA device, in which `{vf}` stands for the function's number. It is safe as one part of a path.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(extend("pattern" = "^[a-zA-Z0-9_.{}-]*$"))]
pub struct RdmaName(String);

impl RdmaName {
    /// Leaves room, within the kernel's 63 bytes, for any number.
    const MAX: usize = 48;
    const NUMBER: &str = "{vf}";
    /// UCX cuts a longer name short, and then does not find the device.
    pub const MAX_FOR_UCX: usize = 15;

    /// Says so if UCX could not open one of the first hundred VFs by this name.
    pub fn warning(&self) -> Option<String> {
        let most = Self::MAX_FOR_UCX;
        (self.with_number("99").len() > most).then(|| {
            format!(
                "UCX cannot open an RDMA device named {:?}: use at most {most} characters, its number included",
                self.0
            )
        })
    }

    /// With a VF's number on its PF, or the number that ends a scalable function's name.
    pub(crate) fn for_function(&self, device: &DeviceId, index: Option<u32>) -> String {
        let last_part = || device.to_string().rsplit('.').take(1).collect();
        self.with_number(&index.map_or_else(last_part, |index| index.to_string()))
    }

    fn with_number(&self, number: &str) -> String {
        self.0.replacen(Self::NUMBER, number, 1)
    }
}

impl TryFrom<String> for RdmaName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let name = Self(text);
        let sample = name.with_number("0");
        ensure!(
            sample.len() <= Self::MAX
                && sample.starts_with(|first: char| first.is_ascii_alphanumeric())
                && sample
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "_.-".contains(letter)),
            "use up to {} letters, digits, '_', '.' and '-', starting with a letter or a digit, such as rail0_{{vf}}",
            Self::MAX
        );
        Ok(name)
    }
}
