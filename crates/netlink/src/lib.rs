//! Links, addresses, routes, rules and RDMA devices, in any network namespace, and the frames that Railyard exchanges.
//!
//! Calls block: the kernel has answered a netlink request by the time that `send` returns.

mod address;
mod channel;
mod checksum;
mod child;
mod dcb;
mod ethtool;
mod frames;
mod guid;
mod hex;
mod link;
mod mac;
mod namespace;
mod neighbour;
mod peer;
mod protocol;
mod rdma;
mod route;
mod rule;
mod saved;
mod socket;
mod socket_option;
mod sysctl;
mod vf;

pub use address::Address;
pub use channel::{KernelError, Replies, errno_of};
pub use child::ChildKind;
pub use dcb::Dcb;
pub use frames::{FrameSocket, LldpFrame, PROBE_PORT, Probe};
pub use guid::Guid;
pub use link::{Link, LinkChange};
pub use mac::Mac;
pub use namespace::Namespace;
pub use neighbour::{HardwareAddress, NeighbourSocket};
pub use nix::errno::Errno;
pub use peer::PeerId;
pub use protocol::Protocol;
pub use rdma::{Rdma, RdmaDevice, RdmaMode, RdmaPort};
pub use route::{DEFAULT_IPV6_PRIORITY, LOCAL_TABLE, MAIN_TABLE, Route, RouteExtras, RouteKind};
pub use rule::Rule;
pub use saved::{SavedAddress, SavedRule};
pub use socket::Netlink;
pub use sysctl::Sysctl;
pub use vf::{VfLinkState, VfSetting, VlanProtocol};
