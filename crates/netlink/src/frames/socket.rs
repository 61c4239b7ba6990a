//! A packet socket that receives one protocol's frames.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc::{self, c_int, sock_filter};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, recv, send, setsockopt, socket, sockopt,
};

use super::{lldp, probe};
use crate::{Link, socket_option};

const EVERY_ETHER_TYPE: u16 = 3;
const ADDRESS_SIZE: libc::socklen_t = 20;
const _: () = assert!(ADDRESS_SIZE as usize == size_of::<libc::sockaddr_ll>());
const PACKET_IGNORE_OUTGOING: c_int = 23;
/// Holds the probes of half a minute, for a process that gets no processor time meanwhile.
const PROBE_BUFFER: usize = 1 << 20;

// Classic BPF. A jump names how many instructions to skip if the value is equal, and if it is not.
const LOAD_BYTE: u16 = 0x30;
const LOAD_HALF_WORD: u16 = 0x28;
const JUMP_IF_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;
const ACCEPT: sock_filter = instruction(RETURN, u32::MAX, 0, 0);
const DROP: sock_filter = instruction(RETURN, 0, 0, 0);

const fn instruction(code: u16, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code, jt, jf, k }
}

const fn load(code: u16, offset: u32) -> sock_filter {
    instruction(code, offset, 0, 0)
}

const fn skip(value: u16, if_equal: u8, otherwise: u8) -> sock_filter {
    instruction(JUMP_IF_EQUAL, value as u32, if_equal, otherwise)
}

const LLDP_FILTER: &[sock_filter] = &[
    load(LOAD_HALF_WORD, 12),
    skip(lldp::ETHER_TYPE, 0, 1),
    ACCEPT,
    DROP,
];

/// Accepts UDP to the probes' port, over IPv4 without options or IPv6 without extension headers.
const PROBE_FILTER: &[sock_filter] = &[
    load(LOAD_HALF_WORD, 12),
    skip(probe::IPV4, 0, 4),
    load(LOAD_BYTE, 23),
    skip(probe::UDP as u16, 0, 8),
    load(LOAD_HALF_WORD, 36),
    skip(probe::PROBE_PORT, 5, 6),
    skip(probe::IPV6, 0, 5),
    load(LOAD_BYTE, 20),
    skip(probe::UDP as u16, 0, 3),
    load(LOAD_HALF_WORD, 56),
    skip(probe::PROBE_PORT, 0, 1),
    ACCEPT,
    DROP,
];

/// A socket on one link, which never blocks. Other programs still get every frame that it gets.
#[derive(Debug)]
pub struct FrameSocket(OwnedFd);

impl FrameSocket {
    /// Receives the LLDP frames that reach the link.
    pub fn for_lldp(link: &Link) -> Result<Self> {
        let open = || {
            let socket = Self::open(link, LLDP_FILTER)?;
            let mut group = libc::packet_mreq {
                mr_ifindex: link.index.cast_signed(),
                mr_type: libc::PACKET_MR_MULTICAST.try_into()?,
                mr_alen: 6,
                mr_address: [0; 8],
            };
            group.mr_address[..6].copy_from_slice(&lldp::NEAREST_BRIDGE.0);
            socket_option::set(
                &socket,
                libc::SOL_PACKET,
                libc::PACKET_ADD_MEMBERSHIP,
                &group,
            )?;
            anyhow::Ok(socket)
        };
        open().with_context(|| format!("cannot listen for LLDP on {}", link.name))
    }

    /// Receives the probes that reach the link, and their replies.
    pub fn for_probes(link: &Link) -> Result<Self> {
        let socket = Self::open(link, PROBE_FILTER)
            .with_context(|| format!("cannot listen for probes on {}", link.name))?;
        setsockopt(&socket.0, sockopt::RcvBufForce, &PROBE_BUFFER)?;
        Ok(socket)
    }

    /// A socket for one EtherType would miss what Open vSwitch takes, so the socket sees all and the filter chooses.
    fn open(link: &Link, filter: &'static [sock_filter]) -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = Self(socket(AddressFamily::Packet, SockType::Raw, flags, None)?);
        let program = libc::sock_fprog {
            len: filter.len().try_into()?,
            filter: filter.as_ptr().cast_mut(),
        };
        socket_option::set(&socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)?;
        socket_option::set(&socket, libc::SOL_PACKET, PACKET_IGNORE_OUTGOING, &1_i32)?;
        let address = link_address(link.index);
        // SAFETY: the kernel only reads the `ADDRESS_SIZE` bytes of `address`.
        Errno::result(unsafe {
            libc::bind(
                socket.as_raw_fd(),
                (&raw const address).cast(),
                ADDRESS_SIZE,
            )
        })?;
        Ok(socket)
    }

    /// False for good once the socket's link has left the namespace, even if the link comes back.
    pub fn is_on(&self, link: &Link) -> bool {
        // nix's own `getsockname` refuses the address, which the kernel cuts to the length of a MAC.
        let (mut own, mut size) = (link_address(0), ADDRESS_SIZE);
        // SAFETY: the kernel writes at most `size` bytes, which `own` has.
        let status =
            unsafe { libc::getsockname(self.as_raw_fd(), (&raw mut own).cast(), &raw mut size) };
        status == 0 && own.sll_ifindex == link.index.cast_signed()
    }

    /// Whether the kernel has had to drop a frame since the last call, because the socket was not read fast enough.
    pub fn has_overflowed(&self) -> bool {
        // `struct tpacket_stats`: the frames that have come, and those that were dropped.
        let (mut counts, mut size): ([u32; 2], libc::socklen_t) = ([0; 2], 8);
        // SAFETY: the kernel writes at most `size` bytes, which `counts` has.
        let status = unsafe {
            libc::getsockopt(
                self.as_raw_fd(),
                libc::SOL_PACKET,
                libc::PACKET_STATISTICS,
                counts.as_mut_ptr().cast(),
                &raw mut size,
            )
        };
        status == 0 && counts[1] > 0
    }

    /// Sends a frame.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        Ok(send(self.as_raw_fd(), frame, MsgFlags::empty()).map(drop)?)
    }

    /// The next frame, cut to the buffer's length; none if no frame waits.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // A link that is set down leaves one error before the waiting frames.
        let length =
            (0..2).find_map(
                |_| match recv(self.as_raw_fd(), buffer, MsgFlags::empty()) {
                    Err(Errno::ENETDOWN) => None,
                    received => Some(received.ok()),
                },
            )??;
        Some(&buffer[..length])
    }
}

fn link_address(index: u32) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: AddressFamily::Packet as u16,
        sll_protocol: EVERY_ETHER_TYPE.to_be(),
        sll_ifindex: index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}

impl AsRawFd for FrameSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
