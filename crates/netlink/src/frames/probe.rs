//! The UDP packets with which agents test a rail. No router may fragment them, and a reply is as large as its probe.

use std::net::IpAddr;

use super::Header;
use crate::Mac;
use crate::checksum::checksum;

/// The destination port of probes and of replies.
pub const PROBE_PORT: u16 = 9479;
pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
pub const UDP: u8 = 17;

/// The payload starts with this. The last byte is the format's version.
const MAGIC: &[u8; 7] = b"RAILYD\x01";
const DO_NOT_FRAGMENT: u8 = 0x40;
const HOP_LIMIT: u8 = 64;

/// A probe, or the reply to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The sender's MAC and address.
    pub source: (Mac, IpAddr),
    /// The next hop's MAC, and the receiver's address, which is of the sender's family.
    pub destination: (Mac, IpAddr),
    /// Routers choose among equal paths by this port.
    pub source_port: u16,
    /// The size of the IP packet. A packet is never smaller than [`Probe::SMALL`].
    pub size: u16,
    /// What the reply repeats.
    pub id: u64,
    /// In a reply, a number that changes when the replying agent restarts. Zero in a probe.
    pub responder: u64,
}

impl Probe {
    /// The size of a small probe.
    pub const SMALL: u16 = 72;

    /// Whether this is a reply, which is never answered.
    pub fn is_reply(&self) -> bool {
        self.responder != 0
    }

    /// The reply of `responder`, which must not be zero. It goes back through the same neighbour.
    pub fn reply(self, responder: u64) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            responder,
            ..self
        }
    }

    /// The whole frame.
    pub fn to_frame(&self) -> Vec<u8> {
        let size = self.size.max(Self::SMALL);
        let addresses = [octets(self.source.1), octets(self.destination.1)].concat();
        let (ether_type, udp_length, ip_header) = if self.source.1.is_ipv4() {
            let [high, low] = size.to_be_bytes();
            let start = [0x45, 0, high, low, 0, 0, DO_NOT_FRAGMENT, 0, HOP_LIMIT, UDP];
            let sum = checksum(&[&start[..], &addresses].concat()).to_be_bytes();
            (IPV4, size - 20, [&start[..], &sum, &addresses].concat())
        } else {
            let [high, low] = (size - 40).to_be_bytes();
            let start = [0x60, 0, 0, 0, high, low, UDP, HOP_LIMIT];
            (IPV6, size - 40, [&start[..], &addresses].concat())
        };
        let udp_header = [self.source_port, PROBE_PORT, udp_length]
            .map(u16::to_be_bytes)
            .concat();
        let payload = [
            &MAGIC[..],
            &[0],
            &self.id.to_be_bytes(),
            &self.responder.to_be_bytes(),
        ]
        .concat();
        // The padding is zeros, which add nothing to the sum. A sum of zero would mean that there is none.
        let summed = [
            &addresses[..],
            &[0, UDP],
            &udp_length.to_be_bytes(),
            &udp_header,
            &payload,
        ];
        let sum = Some(checksum(&summed.concat()))
            .filter(|sum| *sum != 0)
            .unwrap_or(u16::MAX);
        let header = Header {
            destination: self.destination.0,
            source: self.source.0,
            ether_type,
        };
        let start = [
            &header.to_bytes()[..],
            &ip_header,
            &udp_header,
            &sum.to_be_bytes(),
            &payload,
        ]
        .concat();
        // `resize` would write the padding byte by byte.
        let mut frame = vec![0; Header::LENGTH + usize::from(size)];
        frame[..start.len()].copy_from_slice(&start);
        frame
    }

    /// None for any other frame, and for a fragment. So no frame can cause a reply that is larger than itself.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (header, packet) = Header::split(frame)?;
        let (size, addresses, datagram) = match (header.ether_type, packet) {
            (
                IPV4,
                &[
                    0x45,
                    _,
                    high,
                    low,
                    _,
                    _,
                    DO_NOT_FRAGMENT,
                    0,
                    _,
                    UDP,
                    _,
                    _,
                    ref rest @ ..,
                ],
            ) => {
                let (addresses, datagram) = address_pair::<4>(rest)?;
                (u16::from_be_bytes([high, low]), addresses, datagram)
            }
            (IPV6, &[_, _, _, _, high, low, UDP, _, ref rest @ ..]) => {
                let (addresses, datagram) = address_pair::<16>(rest)?;
                (
                    u16::from_be_bytes([high, low]).checked_add(40)?,
                    addresses,
                    datagram,
                )
            }
            _ => return None,
        };
        let (&[source_high, source_low, high, low, ..], payload) =
            datagram.split_first_chunk::<8>()?;
        let (&id, rest) = payload.strip_prefix(MAGIC)?.get(1..)?.split_first_chunk()?;
        let probe = Self {
            source: (header.source, addresses[0]),
            destination: (header.destination, addresses[1]),
            source_port: u16::from_be_bytes([source_high, source_low]),
            size,
            id: u64::from_be_bytes(id),
            responder: u64::from_be_bytes(*rest.first_chunk()?),
        };
        let is_whole = size >= Self::SMALL && usize::from(size) <= packet.len();
        (is_whole && u16::from_be_bytes([high, low]) == PROBE_PORT).then_some(probe)
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn address_pair<const N: usize>(bytes: &[u8]) -> Option<([IpAddr; 2], &[u8])>
where
    IpAddr: From<[u8; N]>,
{
    let (&source, rest) = bytes.split_first_chunk::<N>()?;
    let (&destination, rest) = rest.split_first_chunk::<N>()?;
    Some(([source.into(), destination.into()], rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_has_its_size_and_parses_only_while_it_is_whole() {
        for (from, to) in [("192.168.8.1", "192.168.8.2"), ("fe80::1", "fe80::2")] {
            for size in [Probe::SMALL, 1501, 9000, u16::MAX] {
                let probe = Probe {
                    source: (Mac([2, 0, 0, 0, 0, 1]), from.parse().unwrap()),
                    destination: (Mac([2, 0, 0, 0, 0, 2]), to.parse().unwrap()),
                    source_port: 50000,
                    size,
                    id: 7,
                    responder: 0,
                };
                let frame = probe.to_frame();
                assert_eq!(frame.len(), 14 + usize::from(size));
                assert_eq!(Probe::parse(&frame), Some(probe));
                assert_eq!(Probe::parse(&frame[..frame.len() - 1]), None);
                let reply = Probe::parse(&probe.reply(5).to_frame()).unwrap();
                assert!(reply.is_reply() && !probe.is_reply());
                assert_eq!(
                    (reply.destination, reply.id, reply.size),
                    (probe.source, 7, size)
                );
            }
        }
    }
}
