//! The states that a port can be in, and the remedy for each.

use crate::report::finding::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    Ok,
    Unprobed,
    Miscabled,
    /// The port is on another leaf than its neighbours' ports, and works there.
    OtherLeaf,
    LeafDown,
    NoCarrier,
    Unreachable,
    SmallMtu,
    Lossy,
    /// The leaf's ports reach each other, and fail to the other leaves.
    Uplink,
    /// Two ports that both work fail to each other.
    Path,
    /// The peers get no reply, and the port's agent has not said so.
    Silent,
    /// The port reaches no peer, and nothing shows that the peers work.
    Unconfirmed,
}

impl State {
    /// The state's name in output and in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Unprobed => "unprobed",
            Self::Miscabled => "miscabled",
            Self::OtherLeaf => "other-leaf",
            Self::LeafDown => "leaf-down",
            Self::NoCarrier => "no-carrier",
            Self::Unreachable => "unreachable",
            Self::SmallMtu => "small-mtu",
            Self::Lossy => "lossy",
            Self::Uplink => "uplink",
            Self::Path => "path",
            Self::Silent => "silent",
            Self::Unconfirmed => "unconfirmed",
        }
    }

    pub fn status(self) -> Status {
        match self {
            Self::Ok => Status::Ok,
            Self::Unprobed => Status::Note,
            Self::OtherLeaf | Self::Path | Self::Silent | Self::Unconfirmed => Status::Warning,
            _ => Status::Fault,
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Ok => "",
            Self::Unprobed => {
                "a probe needs another node on the rail, an address or a ToR for the PF, and the controller"
            }
            Self::Miscabled => "move the cable to its own leaf",
            Self::OtherLeaf => "unless that is meant, move the cable to its own leaf",
            Self::LeafDown => "check the switch",
            Self::NoCarrier => {
                "check the cable and its transceivers, and that both ends are set up"
            }
            Self::Unreachable => "check the switch port's VLAN and filters, and the cable",
            Self::SmallMtu => "give the PF and its switch port the MTU of the rest of the rail",
            Self::Lossy => "read the error counters of both ends, and clean or replace the cable",
            Self::Uplink => "check the leaf's links to the spines, with their routes and their MTU",
            Self::Path => {
                "check the links between the two leaves: `railyard fabric test` shows which pairs fail"
            }
            Self::Silent => "see that the node is up, and that its agent runs",
            Self::Unconfirmed => {
                "see that the peers' agents run, and that the switches pass UDP port 9479"
            }
        }
    }
}
