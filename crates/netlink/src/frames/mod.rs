//! Whole Ethernet frames on one link. They pass the host's routes and firewall by, as a VF's frames do.

mod lldp;
mod probe;
mod socket;

pub use self::lldp::LldpFrame;
pub use self::probe::{PROBE_PORT, Probe};
pub use self::socket::FrameSocket;
use crate::Mac;

/// An Ethernet header.
struct Header {
    destination: Mac,
    source: Mac,
    ether_type: u16,
}

impl Header {
    const LENGTH: usize = 14;

    /// A frame's header, and what follows it.
    fn split(frame: &[u8]) -> Option<(Self, &[u8])> {
        let (&destination, rest) = frame.split_first_chunk()?;
        let (&source, rest) = rest.split_first_chunk()?;
        let (&ether_type, payload) = rest.split_first_chunk()?;
        let header = Self {
            destination: Mac(destination),
            source: Mac(source),
            ether_type: u16::from_be_bytes(ether_type),
        };
        Some((header, payload))
    }

    fn to_bytes(&self) -> Vec<u8> {
        let ether_type = self.ether_type.to_be_bytes();
        [&self.destination.0[..], &self.source.0, &ether_type].concat()
    }
}
