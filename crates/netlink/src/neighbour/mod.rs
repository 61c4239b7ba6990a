//! Telling a link's neighbours of an address, and asking them for one.

mod packet;

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::libc;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{
    AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, SockaddrLike, bind, recvfrom, sendto, socket,
};

use crate::{Link, Mac};
use packet::Packet;

/// A question is sent this many times over the wait, since a link that has just come up may drop the first.
const ROUNDS: u32 = 3;
const EVERY_ETHER_TYPE: u16 = 3;
const MOST_LATE_FRAMES: usize = 256;
const MOST_ANSWERS: usize = 4096;

fn have_all(answers: &[(IpAddr, Mac)], targets: &[IpAddr]) -> bool {
    targets.iter().all(|target| answers.iter().any(|(address, _)| address == target))
}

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
        let question = |target: IpAddr| {
            let source = sources.iter().copied().find(|source| source.is_ipv4() == target.is_ipv4());
            packet::question(self.mac, source, target)
        };
        let answers = self.exchange(targets, question, patience, |answers| have_all(answers, targets))?;
        Ok(answers.into_iter().collect())
    }

    /// Probes for duplicates of `targets`, and returns every answer that comes in all of `patience`.
    pub fn probe(&self, targets: &[IpAddr], patience: Duration) -> Result<Vec<(IpAddr, Mac)>> {
        self.exchange(targets, |target| packet::question(self.mac, None, target), patience, |_| false)
    }

    /// Probes in frames to one MAC, and returns the targets that it answers for.
    ///
    /// A switch that answers from its own table lets such a frame through (RFC 9161, section 3.3).
    pub fn probe_host(&self, host: Mac, targets: &[IpAddr], patience: Duration) -> Result<Vec<IpAddr>> {
        let question = |target| Packet { destination: host, ..packet::question(self.mac, None, target) };
        let its_own =
            |answers: &[(IpAddr, Mac)]| Vec::from_iter(answers.iter().filter(|it| it.1 == host).map(|it| it.0));
        Ok(its_own(&self.exchange(targets, question, patience, |answers| its_own(answers).len() == targets.len())?))
    }

    /// Returns each distinct answer for one of `targets`, once they are `enough` or `patience` runs out.
    fn exchange(
        &self,
        targets: &[IpAddr],
        question: impl Fn(IpAddr) -> Packet,
        patience: Duration,
        enough: impl Fn(&[(IpAddr, Mac)]) -> bool,
    ) -> Result<Vec<(IpAddr, Mac)>> {
        bind(self.socket.as_raw_fd(), &self.address(EVERY_ETHER_TYPE, self.mac)?)
            .context("cannot listen on the link")?;
        let mut answers = Vec::new();
        for _ in 0..ROUNDS {
            if enough(&answers) {
                break;
            }
            for &target in targets {
                self.send(&question(target)).with_context(|| format!("cannot ask for {target}"))?;
            }
            // What has come while this process was held up still counts, but a flood must not keep it here.
            let (end, mut late) = (Instant::now() + patience / ROUNDS, 0..MOST_LATE_FRAMES);
            while !enough(&answers) && (Instant::now() < end || late.next().is_some()) && self.is_readable_by(end)? {
                let answer = self.receive_claim()?.filter(|answer| targets.contains(&answer.0));
                answers.extend(answer.filter(|answer| !answers.contains(answer) && answers.len() < MOST_ANSWERS));
            }
        }
        Ok(answers)
    }

    fn send(&self, packet: &Packet) -> Result<()> {
        let destination = self.address(packet.ether_type, packet.destination)?;
        sendto(self.socket.as_raw_fd(), &packet.bytes, &destination, MsgFlags::MSG_DONTWAIT)?;
        Ok(())
    }

    fn is_readable_by(&self, end: Instant) -> Result<bool> {
        let left = end.saturating_duration_since(Instant::now());
        Ok(ppoll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], Some(left.into()), None)? > 0)
    }

    fn receive_claim(&self) -> Result<Option<(IpAddr, Mac)>> {
        let mut bytes = [0; 128];
        let (length, sender) =
            recvfrom::<LinkAddr>(self.socket.as_raw_fd(), &mut bytes).context("cannot read the link")?;
        Ok(sender.and_then(|sender| {
            let (address, named) = packet::claim(u16::from_be(sender.protocol()), &bytes[..length])?;
            Some((address, named.or(sender.addr().map(Mac)).filter(|mac| *mac != self.mac)?))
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
