//! The frames that pass a namespace's links.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::libc;
use nix::net::if_::if_indextoname;
use nix::sys::socket::{
    AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, recvfrom, socket,
};
use support::Netns;

pub struct Tap<'a> {
    netns: &'a Netns,
    socket: OwnedFd,
}

/// A frame that a link sent, or that came for its own MAC.
pub struct Frame {
    pub link: String,
    pub is_outgoing: bool,
    pub bytes: Vec<u8>,
}

impl Frame {
    pub fn destination_mac(&self) -> String {
        self.bytes[..6]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<Vec<_>>()
            .join(":")
    }
}

impl<'a> Tap<'a> {
    pub fn open(netns: &'a Netns) -> Self {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = netns.enter(|| {
            socket(
                AddressFamily::Packet,
                SockType::Raw,
                flags,
                SockProtocol::EthAll,
            )
        });
        Self {
            netns,
            socket: socket.unwrap(),
        }
    }

    /// The frames since the last call.
    pub fn frames(&self) -> Vec<Frame> {
        self.netns.enter(|| {
            let (mut frames, mut buffer) = (Vec::new(), [0; 2048]);
            while let Ok((length, Some(from))) =
                recvfrom::<LinkAddr>(self.socket.as_raw_fd(), &mut buffer)
            {
                let is_outgoing = from.pkttype() == libc::PACKET_OUTGOING;
                if is_outgoing || from.pkttype() == libc::PACKET_HOST {
                    let link = if_indextoname(from.ifindex().try_into().unwrap())
                        .unwrap()
                        .into_string()
                        .unwrap();
                    frames.push(Frame {
                        link,
                        is_outgoing,
                        bytes: buffer[..length].to_vec(),
                    });
                }
            }
            frames
        })
    }
}
