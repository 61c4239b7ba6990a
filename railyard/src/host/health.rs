//! Why a device is unhealthy, and the remedy.

use std::fmt::{self, Display};

use topology::DeviceId;
use vf::Outage;

/// Why a pod should not be given a device now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UnhealthyReason {
    Gone,
    NoDriver,
    RdmaPending,
    LostRdma,
    PfOutage(Outage),
    NoAddress {
        pf: String,
        lost: String,
    },
    /// Holds the PF.
    NoSwitch(String),
    /// Holds what the probes have shown.
    FailsProbes(String),
    ZeroGuid,
    /// Holds the other function that has the GUID.
    SharedGuid(DeviceId),
    UsedByHost,
    /// Holds what the host needs a whole NIC for.
    NeededByHost(String),
    HeldAs {
        resource: String,
        pod: String,
    },
    ServedByDra,
    ExclusiveMode,
    NoActivePort,
}

impl Display for UnhealthyReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::Gone => {
                "it has vanished from the node: see the kernel's log, and the PF's sriov_numvfs"
            }
            Self::NoDriver => "it has no driver: bind it to one",
            Self::RdmaPending => {
                "its PF has RDMA and it has none so far: the agent waits 30 s for that"
            }
            Self::LostRdma => "its RDMA device is gone: see the kernel's log, and rebind it",
            Self::PfOutage(outage) => &outage.to_string(),
            Self::NoAddress { pf, lost } => &format!(
                "its PF {pf} has lost {lost}, which chooses its pods' range: give the PF its address"
            ),
            Self::NoSwitch(pf) => &format!(
                "no switch is heard on its PF {pf}, whose switch chooses its pods' range: see that the switch sends LLDP"
            ),
            Self::FailsProbes(failure) => &format!("{failure}: see `railyard fabric`"),
            Self::ZeroGuid => {
                "its node GUID is zero: if the agent does not fix that, run `railyard prepare`"
            }
            Self::SharedGuid(other) => &format!(
                "it has the node GUID of {other}: if the agent does not fix that, run `railyard prepare`"
            ),
            Self::UsedByHost => {
                "the host uses its link, which has a static address, the default route, a bond or \
                 another link on it: take that away, or leave it out of the device config"
            }
            Self::NeededByHost(need) => {
                &format!("its link {need}: leave it out of the device config")
            }
            Self::HeldAs { resource, pod } => {
                &format!("pod {pod} has it as {resource}: it is free once that ends")
            }
            Self::ServedByDra => "it is given out by DRA: ask for it with a claim",
            Self::ExclusiveMode => {
                "the node is in exclusive RDMA namespace mode, in which no pod sees the host's \
                 HCAs: run `rdma system set netns shared`, or give pods VFs"
            }
            Self::NoActivePort => {
                "none of its HCAs has an active port: check their links and cables"
            }
        };
        formatter.write_str(text)
    }
}
