//! Requests and replies on one netlink socket, of any protocol.
//!
//! rtnetlink's `Handle` is not used for the exchange, because it drops replies that it cannot decode, ignores
//! interrupted dumps and a dump's error code, and hides the kernel's explanation. Each would be a wrong answer here.

use std::cell::Cell;
use std::fmt::{self, Display};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, setsockopt, sockopt};
use nix::sys::time::TimeVal;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_ALIGNTO, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
    NlasIterator,
};
use rtnetlink::sys::{Socket, SocketAddr};

const REPLY_TIMEOUT: TimeVal = TimeVal::new(10, 0);
/// The kernel fills a dump's datagrams up to the reader's buffer, and at most to this size.
const DUMP_DATAGRAM: usize = 32 << 10;
const DUMP_TRIES: usize = 20;
const HEADER_LENGTH: usize = 16;
const EXPLANATION_ATTRIBUTE: u16 = 1;

/// The kernel's refusal of a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelError {
    /// The kind of refusal.
    pub errno: Errno,
    /// The kernel's extended error message, if any.
    pub explanation: Option<String>,
}

impl Display for KernelError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} ({:?})",
            self.explanation.as_deref().unwrap_or(self.errno.desc()),
            self.errno
        )
    }
}

impl std::error::Error for KernelError {}

/// The kernel's error number behind an error, if the kernel refused.
pub fn errno_of(error: &anyhow::Error) -> Option<Errno> {
    error
        .downcast_ref::<KernelError>()
        .map(|refusal| refusal.errno)
}

/// Turns one kind of refusal into `None`.
pub(crate) fn none_on_errno<T>(errno: Errno, outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if errno_of(&error) == Some(errno) => Ok(None),
        other => other.map(Some),
    }
}

/// What the kernel has sent in answer to one request.
#[derive(Debug, Default)]
pub struct Replies {
    /// The content of each message.
    pub payloads: Vec<Vec<u8>>,
    interrupted: bool,
}

impl Replies {
    /// Collects a datagram's replies to request number `sequence`. Returns whether the last reply has come.
    pub fn read(&mut self, mut datagram: &[u8], sequence: u32) -> Result<bool> {
        while !datagram.is_empty() {
            let message =
                NetlinkBuffer::new_checked(datagram).context("the kernel's reply is cut short")?;
            let length = (message.length() as usize).next_multiple_of(NLMSG_ALIGNTO.into());
            datagram = datagram.get(length..).unwrap_or_default();
            if message.sequence_number() != sequence {
                continue;
            }
            self.interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
            match message.message_type() {
                NLMSG_ERROR => {
                    return parse_status(message.payload(), HEADER_LENGTH).map(|()| true);
                }
                NLMSG_DONE => return parse_status(message.payload(), 0).map(|()| true),
                _ => self.payloads.push(message.payload().to_vec()),
            }
        }
        Ok(false)
    }
}

/// A netlink socket, which stays in the namespace of the thread that opened it.
#[derive(Debug)]
pub(crate) struct Channel {
    socket: Socket,
    sequence: Cell<u32>,
}

impl Channel {
    pub fn open(protocol: isize) -> Result<Self> {
        let socket = Socket::new(protocol).map_err(|error| KernelError {
            errno: Errno::from_raw(error.raw_os_error().unwrap_or_default()),
            explanation: None,
        })?;
        socket.set_ext_ack(true)?;
        socket.set_cap_ack(true)?;
        socket.set_netlink_get_strict_chk(true)?;
        setsockopt(&socket, sockopt::ReceiveTimeout, &REPLY_TIMEOUT)?;
        Ok(Self {
            socket,
            sequence: Cell::new(0),
        })
    }

    /// Sends one request, and returns the payloads that came before its acknowledgement.
    pub fn request(&self, message: impl NetlinkSerializable, flags: u16) -> Result<Vec<Vec<u8>>> {
        self.send(message, flags | NLM_F_ACK)?;
        Ok(self.receive()?.payloads)
    }

    /// Sends a request that has exactly one reply.
    pub fn get(&self, message: impl NetlinkSerializable) -> Result<Vec<u8>> {
        self.request(message, 0)?
            .pop()
            .context("the kernel's reply is empty")
    }

    /// Returns the payloads of a dump during which nothing changed.
    pub fn dump(&self, message: impl NetlinkSerializable + Clone) -> Result<Vec<Vec<u8>>> {
        for _ in 0..DUMP_TRIES {
            self.send(message.clone(), NLM_F_DUMP)?;
            let replies = self.receive()?;
            if !replies.interrupted {
                return Ok(replies.payloads);
            }
        }
        bail!("the kernel's list changed during each of {DUMP_TRIES} readings: try again")
    }

    fn send(&self, message: impl NetlinkSerializable, flags: u16) -> Result<()> {
        self.sequence.set(self.sequence.get().wrapping_add(1));
        let mut header = NetlinkHeader::default();
        header.flags = flags | NLM_F_REQUEST;
        header.sequence_number = self.sequence.get();
        let mut request = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket
            .send_to(&bytes, &SocketAddr::new(0, 0), 0)
            .context("cannot send to the kernel")?;
        Ok(())
    }

    fn receive(&self) -> Result<Replies> {
        let mut replies = Replies::default();
        while !replies.read(
            &self.next_datagram().context("no reply from the kernel")?,
            self.sequence.get(),
        )? {}
        Ok(replies)
    }

    fn next_datagram(&self) -> std::io::Result<Vec<u8>> {
        let mut no_buffer: &mut [u8] = &mut [];
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC;
        let size = self.socket.recv(&mut no_buffer, flags.bits())?;
        let mut datagram = Vec::with_capacity(size.max(DUMP_DATAGRAM));
        self.socket.recv(&mut datagram, 0)?;
        Ok(datagram)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Reads a closing message: a code, `echoed` bytes of the request, then the kernel's explanation.
fn parse_status(payload: &[u8], echoed: usize) -> Result<()> {
    // RDMA netlink closes a dump with no code at all.
    let Some((code, rest)) = payload.split_first_chunk() else {
        return Ok(());
    };
    let code = i32::from_ne_bytes(*code);
    if code >= 0 {
        return Ok(());
    }
    let mut attributes =
        NlasIterator::new(rest.get(echoed..).unwrap_or_default()).map_while(Result::ok);
    let explanation = attributes.find(|attribute| attribute.kind() == EXPLANATION_ATTRIBUTE);
    let explanation = explanation.map(|attribute| parse_text(attribute.value()));
    Err(KernelError {
        errno: Errno::from_raw(code.saturating_neg()),
        explanation,
    }
    .into())
}

/// A string attribute's text, whatever bytes the kernel let someone put there.
pub(crate) fn parse_text(value: &[u8]) -> String {
    String::from_utf8_lossy(value)
        .trim_end_matches('\0')
        .to_owned()
}
