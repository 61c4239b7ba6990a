//! Telling a link's neighbours of an address, and asking them for one.

mod hardware;
mod packet;

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc::{SOL_PACKET, c_int};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{
    AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, SockaddrLike, SockaddrStorage, bind,
    recvfrom, sendto, socket,
};

pub use self::hardware::HardwareAddress;
use self::packet::{Packet, Sender};
use crate::{Link, Mac, socket_option};

/// A question is sent this many times over the wait, since a link that has just come up may drop the first.
const ROUNDS: u32 = 3;
const EVERY_ETHER_TYPE: u16 = 3;
const PACKET_QDISC_BYPASS: c_int = 20;
const MAX_LATE_FRAMES: usize = 256;
const MAX_ANSWERS: usize = 4096;

/// An IP address, and the host that answers for the address.
type Reply = (IpAddr, HardwareAddress);

/// `sockaddr_ll`, whose own last field is too short for IPoIB.
#[repr(C)]
struct LinkAddress {
    family: u16,
    protocol: u16,
    link: i32,
    hardware_type: u16,
    packet_type: u8,
    length: u8,
    address: [u8; 20],
}

/// A packet socket on one Ethernet or IPoIB link, which stays in the namespace of the thread that opened it.
///
/// Closing the socket costs the kernel an RCU grace period, several milliseconds, so open one for all of a link's addresses.
#[derive(Debug)]
pub struct NeighbourSocket {
    socket: OwnedFd,
    index: u32,
    sender: Sender,
}

impl NeighbourSocket {
    /// Opens a link of the calling thread's namespace; none if the link is neither Ethernet nor IPoIB.
    pub fn open(link: &Link) -> Result<Option<Self>> {
        let addresses = HardwareAddress::from_bytes(&link.hardware_address)
            .zip(HardwareAddress::from_bytes(&link.broadcast_address));
        let Some((own, broadcast)) = addresses else {
            return Ok(None);
        };
        let socket = socket(
            AddressFamily::Packet,
            SockType::Datagram,
            SockFlag::SOCK_CLOEXEC,
            None,
        );
        let socket = socket.context("cannot open a packet socket")?;
        // Before Linux 6.8 a link shows carrier while its qdisc still drops everything, so a probe would find nobody.
        socket_option::set(&socket, SOL_PACKET, PACKET_QDISC_BYPASS, &1_i32)?;
        Ok(Some(Self {
            socket,
            index: link.index,
            sender: Sender { own, broadcast },
        }))
    }

    /// Takes the link's present hardware address. An IPoIB link's address changes as the port comes up.
    pub fn refreshed(mut self, link: &Link) -> Self {
        self.sender.own =
            HardwareAddress::from_bytes(&link.hardware_address).unwrap_or(self.sender.own);
        self
    }

    /// Makes neighbours that know `address` elsewhere update it: a gratuitous ARP, or an unsolicited NA.
    pub fn announce(&self, address: IpAddr) -> Result<()> {
        self.send(&self.sender.announcement(address))
            .with_context(|| format!("cannot announce {address}"))
    }

    /// Finds who answers for each of `targets`, until all have or `timeout` runs out.
    ///
    /// A question comes from the first of `sources` in its family. Without a source, a question is a duplicate probe.
    pub fn ask(
        &self,
        targets: &[IpAddr],
        sources: &[IpAddr],
        timeout: Duration,
    ) -> Result<HashMap<IpAddr, HardwareAddress>> {
        let question = |target: IpAddr| {
            let source = sources
                .iter()
                .copied()
                .find(|source| source.is_ipv4() == target.is_ipv4());
            self.sender.question(source, target)
        };
        let have_all = |answers: &[Reply]| {
            targets
                .iter()
                .all(|target| answers.iter().any(|(address, _)| address == target))
        };
        let answers = self.exchange(targets, question, timeout, have_all)?;
        Ok(answers.into_iter().collect())
    }

    /// Probes for duplicates of `targets`, and returns every answer that comes in all of `timeout`.
    pub fn probe(&self, targets: &[IpAddr], timeout: Duration) -> Result<Vec<Reply>> {
        self.exchange(
            targets,
            |target| self.sender.question(None, target),
            timeout,
            |_| false,
        )
    }

    /// Probes in frames to one host, and returns the targets that it answers for.
    ///
    /// A switch that answers from its own table lets such a frame through (RFC 9161, section 3.3).
    pub fn probe_host(
        &self,
        host: HardwareAddress,
        targets: &[IpAddr],
        timeout: Duration,
    ) -> Result<Vec<IpAddr>> {
        let question = |target| Packet {
            destination: host,
            ..self.sender.question(None, target)
        };
        let answered_by_host = |answers: &[Reply]| -> Vec<IpAddr> {
            answers
                .iter()
                .filter(|answer| answer.1 == host)
                .map(|answer| answer.0)
                .collect()
        };
        let have_all = |answers: &[Reply]| answered_by_host(answers).len() == targets.len();
        let answers = self.exchange(targets, question, timeout, have_all)?;
        Ok(answered_by_host(&answers))
    }

    /// Returns each distinct answer for one of `targets`, once they are `enough` or `timeout` runs out.
    fn exchange(
        &self,
        targets: &[IpAddr],
        question: impl Fn(IpAddr) -> Packet,
        timeout: Duration,
        enough: impl Fn(&[Reply]) -> bool,
    ) -> Result<Vec<Reply>> {
        bind(
            self.socket.as_raw_fd(),
            &self.address(EVERY_ETHER_TYPE, self.sender.own)?,
        )
        .context("cannot listen on the link")?;
        let mut answers = Vec::new();
        for _ in 0..ROUNDS {
            if enough(&answers) {
                break;
            }
            for &target in targets {
                self.send(&question(target))
                    .with_context(|| format!("cannot ask for {target}"))?;
            }
            // Frames that arrived while this process was delayed still count, but a flood must not prolong the loop.
            let end = Instant::now() + timeout / ROUNDS;
            let mut late = 0..MAX_LATE_FRAMES;
            while !enough(&answers)
                && (Instant::now() < end || late.next().is_some())
                && self.is_readable_by(end)?
            {
                if let Some(answer) = self.receive_answer()?
                    && targets.contains(&answer.0)
                    && !answers.contains(&answer)
                    && answers.len() < MAX_ANSWERS
                {
                    answers.push(answer);
                }
            }
        }
        Ok(answers)
    }

    fn send(&self, packet: &Packet) -> Result<()> {
        let destination = self.address(packet.ether_type, packet.destination)?;
        let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        match sendto(socket, &packet.bytes, &destination, flags) {
            // The link has no carrier or a full queue, so the packet is lost like any other.
            Ok(_) | Err(Errno::ENOBUFS) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn is_readable_by(&self, end: Instant) -> Result<bool> {
        let left = end.saturating_duration_since(Instant::now());
        Ok(ppoll(
            &mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)],
            Some(left.into()),
            None,
        )? > 0)
    }

    fn receive_answer(&self) -> Result<Option<Reply>> {
        let mut bytes = [0; 128];
        let (length, sender) = recvfrom::<LinkAddr>(self.socket.as_raw_fd(), &mut bytes)
            .context("cannot read the link")?;
        Ok(sender.and_then(|sender| {
            let (address, named) = self
                .sender
                .parse_answer(u16::from_be(sender.protocol()), &bytes[..length])?;
            // IPoIB does not tell a frame's source.
            let frame_source = if sender.halen() == 6 {
                sender
                    .addr()
                    .map(|bytes| HardwareAddress::Ethernet(Mac(bytes)))
            } else {
                None
            };
            let host = named.or(frame_source)?;
            (host != self.sender.own).then_some((address, host))
        }))
    }

    fn address(&self, ether_type: u16, hardware: HardwareAddress) -> Result<SockaddrStorage> {
        let bytes = hardware.bytes();
        let mut address = [0; 20];
        address[..bytes.len()].copy_from_slice(bytes);
        let raw = LinkAddress {
            family: AddressFamily::Packet as u16,
            protocol: ether_type.to_be(),
            link: self.index.cast_signed(),
            hardware_type: 0,
            packet_type: 0,
            length: bytes.len().try_into()?,
            address,
        };
        let size = size_of::<LinkAddress>().try_into()?;
        // SAFETY: `raw` has `size` bytes and no padding, and the call copies them.
        unsafe { SockaddrStorage::from_raw((&raw const raw).cast(), Some(size)) }
            .context("not a link address")
    }
}
