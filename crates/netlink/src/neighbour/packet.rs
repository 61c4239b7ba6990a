//! ARP and neighbour discovery packets, from the network header on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::HardwareAddress;
use crate::checksum::checksum;

const ARP: u16 = 0x0806;
const IPV6: u16 = 0x86dd;

const ARP_REQUEST: [u8; 2] = [0, 1];
const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const OVERRIDE: u8 = 0x20;
const SOURCE_OPTION: u8 = 1;
const TARGET_OPTION: u8 = 2;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

pub struct Packet {
    pub ether_type: u16,
    pub destination: HardwareAddress,
    pub bytes: Vec<u8>,
}

/// A link, as the sender of packets.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    pub own: HardwareAddress,
    pub broadcast: HardwareAddress,
}

impl Sender {
    /// Says that `address` is now at this link.
    pub fn announcement(self, address: IpAddr) -> Packet {
        match address {
            IpAddr::V4(address) => self.arp_request(address, address),
            IpAddr::V6(address) => {
                let header = [ADVERTISEMENT, 0, 0, 0, OVERRIDE, 0, 0, 0];
                self.icmpv6(
                    address,
                    ALL_NODES,
                    [&header[..], &address.octets(), &self.option(TARGET_OPTION)].concat(),
                )
            }
        }
    }

    /// Asks who has `target`. Without a source of the same family the packet is a probe, which changes no cache.
    pub fn question(self, source: Option<IpAddr>, target: IpAddr) -> Packet {
        match (source, target) {
            (Some(IpAddr::V4(source)), IpAddr::V4(target)) => self.arp_request(source, target),
            (_, IpAddr::V4(target)) => self.arp_request(Ipv4Addr::UNSPECIFIED, target),
            (source, IpAddr::V6(target)) => {
                let group =
                    Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | (target.to_bits() & 0xff_ffff));
                let body = [&[SOLICITATION, 0, 0, 0, 0, 0, 0, 0][..], &target.octets()].concat();
                match source {
                    Some(IpAddr::V6(source)) => {
                        self.icmpv6(source, group, [body, self.option(SOURCE_OPTION)].concat())
                    }
                    _ => self.icmpv6(Ipv6Addr::UNSPECIFIED, group, body),
                }
            }
        }
    }

    /// The IP address that a packet reports as in use, with the owner's hardware address if the packet has one.
    /// A switch may send such a packet on a host's behalf.
    pub fn parse_answer(
        self,
        ether_type: u16,
        bytes: &[u8],
    ) -> Option<(IpAddr, Option<HardwareAddress>)> {
        let length = self.own.bytes().len();
        let hardware_in = |rest: &[u8]| HardwareAddress::from_bytes(rest.get(..length)?);
        match ether_type {
            ARP if bytes.starts_with(&self.own.arp_preamble()) => Some((
                IpAddr::from(*bytes.get(8 + length..)?.first_chunk::<4>()?),
                hardware_in(&bytes[8..]),
            )),
            IPV6 if *bytes.get(6)? == ICMPV6 && *bytes.get(40)? == ADVERTISEMENT => {
                let (target, options) = bytes.get(48..)?.split_first_chunk::<16>()?;
                let named = options.strip_prefix(self.own.option_header(TARGET_OPTION).as_slice());
                Some((IpAddr::from(*target), named.and_then(hardware_in)))
            }
            _ => None,
        }
    }

    fn option(self, kind: u8) -> Vec<u8> {
        [&self.own.option_header(kind), self.own.bytes()].concat()
    }

    fn arp_request(self, source: Ipv4Addr, target: Ipv4Addr) -> Packet {
        let own = self.own.bytes();
        let bytes = [
            &self.own.arp_preamble()[..],
            &ARP_REQUEST,
            own,
            &source.octets(),
            &vec![0; own.len()],
            &target.octets(),
        ]
        .concat();
        Packet {
            ether_type: ARP,
            destination: self.broadcast,
            bytes,
        }
    }

    fn icmpv6(self, source: Ipv6Addr, group: Ipv6Addr, mut body: Vec<u8>) -> Packet {
        let [.., length_high, length_low] = body.len().to_be_bytes();
        let addresses = [source.octets(), group.octets()].concat();
        let sum =
            checksum(&[&addresses[..], &[length_high, length_low, 0, ICMPV6], &body].concat());
        body[2..4].copy_from_slice(&sum.to_be_bytes());
        // Receivers drop neighbour discovery with any hop limit but 255.
        let header = [0x60, 0, 0, 0, length_high, length_low, ICMPV6, 255];
        let bytes = [&header[..], &addresses, &body].concat();
        Packet {
            ether_type: IPV6,
            destination: self.broadcast.for_group(group),
            bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: HardwareAddress = HardwareAddress::Ipoib([7; 20]);
    const BROADCAST: [u8; 20] = [
        0, 255, 255, 255, 255, 0x12, 0x40, 0x1b, 0x80, 1, 0, 0, 0, 0, 0, 0, 255, 255, 255, 255,
    ];
    const ON_IPOIB: Sender = Sender {
        own: OWN,
        broadcast: HardwareAddress::Ipoib(BROADCAST),
    };

    #[test]
    fn on_ipoib_an_ipv6_announcement_goes_to_all_nodes_of_the_partition_with_a_padded_option() {
        let address = "fd00::5".parse().unwrap();
        let Packet {
            ether_type,
            destination,
            bytes,
        } = ON_IPOIB.announcement(address);
        let all_nodes = [
            0, 255, 255, 255, 255, 0x12, 0x60, 0x1b, 0x80, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1,
        ];
        assert_eq!(destination.bytes(), all_nodes);
        assert_eq!(
            (bytes[5], &bytes[64..68], &bytes[68..]),
            (48, &[2, 3, 0, 0][..], &[7; 20][..])
        );
        assert_eq!(
            ON_IPOIB.parse_answer(ether_type, &bytes),
            Some((address, Some(OWN)))
        );
    }

    #[test]
    fn on_ipoib_an_ipv4_announcement_is_a_request_for_the_address_itself() {
        let address = "10.0.0.5".parse().unwrap();
        let Packet {
            ether_type,
            destination,
            bytes,
        } = ON_IPOIB.announcement(address);
        assert_eq!((destination.bytes(), bytes.len()), (&BROADCAST[..], 56));
        assert_eq!(
            (&bytes[..8], &bytes[52..]),
            (&[0, 32, 8, 0, 20, 4, 0, 1][..], &[10, 0, 0, 5][..])
        );
        assert_eq!(
            ON_IPOIB.parse_answer(ether_type, &bytes),
            Some((address, Some(OWN)))
        );
    }
}
