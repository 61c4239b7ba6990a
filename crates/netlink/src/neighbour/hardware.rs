//! The hardware addresses of Ethernet, and of IPoIB (RFC 4391).

use std::fmt::{self, Display};
use std::net::Ipv6Addr;

use crate::Mac;
use crate::hex::write_hex_pairs;

/// In a multicast GID, this says that the rest is from an IPv6 group's address.
const IPV6_SIGNATURE: [u8; 2] = [0x60, 0x1b];

/// A link-layer address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HardwareAddress {
    /// On Ethernet.
    Ethernet(Mac),
    /// On InfiniBand: a queue pair's number, then a GID.
    Ipoib([u8; 20]),
}

impl HardwareAddress {
    /// The address with these bytes, if there are as many as one of the two kinds has.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes
            .try_into()
            .map(Mac)
            .map(Self::Ethernet)
            .or(bytes.try_into().map(Self::Ipoib))
            .ok()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Ethernet(Mac(bytes)) => bytes,
            Self::Ipoib(bytes) => bytes,
        }
    }

    /// What an ARP packet starts with: the kind of hardware, IPv4, and the lengths of their addresses.
    pub(super) fn arp_preamble(self) -> [u8; 6] {
        match self {
            Self::Ethernet(_) => [0, 1, 8, 0, 6, 4],
            Self::Ipoib(_) => [0, 32, 8, 0, 20, 4],
        }
    }

    /// The bytes before the address in a neighbour discovery option: the kind, the length in 8-byte units, and padding.
    pub(super) fn option_header(self, kind: u8) -> Vec<u8> {
        match self {
            Self::Ethernet(_) => vec![kind, 1],
            Self::Ipoib(_) => vec![kind, 3, 0, 0],
        }
    }

    /// The address of an IPv6 group, on the link that has this broadcast address.
    pub(super) fn for_group(self, group: Ipv6Addr) -> Self {
        let group = group.octets();
        match self {
            Self::Ethernet(_) => Self::Ethernet(Mac([
                0x33, 0x33, group[12], group[13], group[14], group[15],
            ])),
            // The scope and the partition stay those of the broadcast group.
            Self::Ipoib(mut bytes) => {
                bytes[6..8].copy_from_slice(&IPV6_SIGNATURE);
                bytes[10..].copy_from_slice(&group[6..]);
                Self::Ipoib(bytes)
            }
        }
    }
}

impl Display for HardwareAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_hex_pairs(formatter, self.bytes())
    }
}
