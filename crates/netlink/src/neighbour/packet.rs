//! ARP and neighbour discovery packets, from the network header on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::Mac;

pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;

/// Ethernet hardware, IPv4, and the lengths of their addresses.
const ARP_PREAMBLE: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_REQUEST: [u8; 2] = [0, 1];
const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const OVERRIDE: u8 = 0x20;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

pub struct Packet {
    pub ether_type: u16,
    pub destination: Mac,
    pub bytes: Vec<u8>,
}

/// Says that `address` is now at `mac`.
pub fn announcement(mac: Mac, address: IpAddr) -> Packet {
    match address {
        IpAddr::V4(address) => arp_request(mac, address, address),
        IpAddr::V6(address) => {
            let body =
                [&[ADVERTISEMENT, 0, 0, 0, OVERRIDE, 0, 0, 0][..], &address.octets(), &[TARGET_MAC_OPTION, 1], &mac.0];
            icmpv6(address, ALL_NODES, body.concat())
        }
    }
}

/// Asks who has `target`. Without a source of the same family it is a probe, which changes no one's cache.
pub fn question(mac: Mac, source: Option<IpAddr>, target: IpAddr) -> Packet {
    match (source, target) {
        (Some(IpAddr::V4(source)), IpAddr::V4(target)) => arp_request(mac, source, target),
        (_, IpAddr::V4(target)) => arp_request(mac, Ipv4Addr::UNSPECIFIED, target),
        (source, IpAddr::V6(target)) => {
            let group = Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | (target.to_bits() & 0xff_ffff));
            let body = [&[SOLICITATION, 0, 0, 0, 0, 0, 0, 0][..], &target.octets()].concat();
            match source {
                Some(IpAddr::V6(source)) => {
                    icmpv6(source, group, [&body[..], &[SOURCE_MAC_OPTION, 1], &mac.0].concat())
                }
                _ => icmpv6(Ipv6Addr::UNSPECIFIED, group, body),
            }
        }
    }
}

/// The address that a packet says is in use, and at which MAC if it names one. A switch may say so for a host.
pub fn claim(ether_type: u16, bytes: &[u8]) -> Option<(IpAddr, Option<Mac>)> {
    let mac_at = |start: usize| Some(Mac(*bytes.get(start..)?.first_chunk()?));
    match ether_type {
        ARP if bytes.starts_with(&ARP_PREAMBLE) => {
            Some((IpAddr::from(*bytes.get(14..)?.first_chunk::<4>()?), mac_at(8)))
        }
        IPV6 if *bytes.get(6)? == ICMPV6 && *bytes.get(40)? == ADVERTISEMENT => {
            let mac = mac_at(66).filter(|_| bytes[64] == TARGET_MAC_OPTION);
            Some((IpAddr::from(*bytes.get(48..)?.first_chunk::<16>()?), mac))
        }
        _ => None,
    }
}

fn arp_request(mac: Mac, source: Ipv4Addr, target: Ipv4Addr) -> Packet {
    let bytes = [&ARP_PREAMBLE[..], &ARP_REQUEST, &mac.0, &source.octets(), &[0; 6], &target.octets()].concat();
    Packet { ether_type: ARP, destination: Mac([0xff; 6]), bytes }
}

fn icmpv6(source: Ipv6Addr, group: Ipv6Addr, mut body: Vec<u8>) -> Packet {
    let [.., length_high, length_low] = body.len().to_be_bytes();
    let addresses = [source.octets(), group.octets()].concat();
    let sum = checksum(&[&addresses[..], &[length_high, length_low, 0, ICMPV6], &body].concat());
    body[2..4].copy_from_slice(&sum.to_be_bytes());
    // Receivers drop neighbour discovery with any hop limit but 255.
    let header = [0x60, 0, 0, 0, length_high, length_low, ICMPV6, 255];
    let [.., a, b, c, d] = group.octets();
    Packet {
        ether_type: IPV6,
        destination: Mac([0x33, 0x33, a, b, c, d]),
        bytes: [&header[..], &addresses, &body].concat(),
    }
}

fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
    !words.fold(0_u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}
