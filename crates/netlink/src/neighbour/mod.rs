//! Telling a link's neighbours of an address, and asking them for one.

mod packet;

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, SockaddrLike, bind, recvfrom, sendto, socket,
};

use crate::{Link, Mac};
use packet::Packet;

/// A question is sent this many times over the wait, since a link that has just come up may drop the first.
const ROUNDS: u32 = 3;
const EVERY_ETHER_TYPE: u16 = 3;

/// A packet socket on one Ethernet link. It stays in the namespace of the thread that opened it.
///
/// Closing one costs the kernel an RCU grace period, several milliseconds, so open one for all of a link's addresses.
#[derive(Debug)]
pub struct Wire {
    socket: OwnedFd,
    index: u32,
    mac: Mac,
}

impl Wire {
    /// Opens a link of the calling thread's namespace; none if it is not Ethernet.
    pub fn open(link: &Link) -> Result<Option<Self>> {
        let Some(mac) = link.mac() else { return Ok(None) };
        let socket = socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None);
        Ok(Some(Self { socket: socket.context("cannot open a packet socket")?, index: link.index, mac }))
    }

    /// Makes neighbours that know `address` under another MAC update it: a gratuitous ARP, or an unsolicited NA.
    pub fn announce(&self, address: IpAddr) -> Result<()> {
        self.send(&packet::announcement(self.mac, address)).with_context(|| format!("cannot announce {address}"))
    }

    /// Finds who answers for each of `targets`, until all have or `patience` runs out.
    ///
    /// A question comes from the first of `sources` in its family. With none it is a probe for a duplicate.
    pub fn ask(&self, targets: &[IpAddr], sources: &[IpAddr], patience: Duration) -> Result<HashMap<IpAddr, Mac>> {
        bind(self.socket.as_raw_fd(), &self.address(EVERY_ETHER_TYPE, self.mac)?)
            .context("cannot listen on the link")?;
        let mut answers = HashMap::new();
        for _ in 0..ROUNDS {
            for &target in targets.iter().filter(|target| !answers.contains_key(*target)) {
                let source = sources.iter().copied().find(|source| source.is_ipv4() == target.is_ipv4());
                self.send(&packet::question(self.mac, source, target))
                    .with_context(|| format!("cannot ask for {target}"))?;
            }
            let end = Instant::now() + patience / ROUNDS;
            while targets.iter().any(|target| !answers.contains_key(target)) && self.is_readable_before(end)? {
                answers.extend(self.receive_claim()?.filter(|(address, _)| targets.contains(address)));
            }
        }
        Ok(answers)
    }

    fn send(&self, packet: &Packet) -> Result<()> {
        let destination = self.address(packet.ether_type, packet.destination)?;
        sendto(self.socket.as_raw_fd(), &packet.bytes, &destination, MsgFlags::MSG_DONTWAIT)?;
        Ok(())
    }

    fn is_readable_before(&self, end: Instant) -> Result<bool> {
        let Some(left) = end.checked_duration_since(Instant::now()) else { return Ok(false) };
        Ok(poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], PollTimeout::try_from(left)?)? > 0)
    }

    fn receive_claim(&self) -> Result<Option<(IpAddr, Mac)>> {
        let mut bytes = [0; 128];
        let (length, sender) =
            recvfrom::<LinkAddr>(self.socket.as_raw_fd(), &mut bytes).context("cannot read the link")?;
        Ok(sender.and_then(|sender| {
            let mac = sender.addr().map(Mac).filter(|mac| *mac != self.mac)?;
            Some((packet::claimed_address(u16::from_be(sender.protocol()), &bytes[..length])?, mac))
        }))
    }

    fn address(&self, ether_type: u16, Mac([a, b, c, d, e, f]): Mac) -> Result<LinkAddr> {
        let raw = libc::sockaddr_ll {
            sll_family: AddressFamily::Packet as u16,
            sll_protocol: ether_type.to_be(),
            sll_ifindex: self.index.cast_signed(),
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 6,
            sll_addr: [a, b, c, d, e, f, 0, 0],
        };
        // SAFETY: `raw` is a whole `sockaddr_ll`, which the call copies.
        unsafe { LinkAddr::from_raw((&raw const raw).cast(), None) }.context("not a link address")
    }
}
