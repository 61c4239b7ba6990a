//! Sends a datagram, has it answered, and reads from the wire which links the two used.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use support::{Netns, unique};

use crate::tap::Tap;

const RESEND_AFTER: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(20);

/// What a socket is bound to.
#[derive(Clone, Copy, Debug)]
pub enum Binding<'a> {
    Nothing,
    Address(IpAddr),
    Link(&'a str),
    /// As RoCE is: a GID is an address on a link.
    Both(IpAddr, &'a str),
}

/// One end of an exchange.
pub struct End<'a> {
    socket: UdpSocket,
    tap: Tap<'a>,
}

/// The links that one end used, each list without repeats.
#[derive(Debug, Default)]
pub struct Seen {
    pub sent_by: Vec<String>,
    pub received_by: Vec<String>,
    /// The destination MAC of the last frame that it sent.
    pub sent_to: String,
}

/// What each end saw, and the source address that the server read.
#[derive(Debug)]
pub struct Exchange {
    pub client: Seen,
    pub server: Seen,
    pub source: IpAddr,
}

impl Seen {
    /// `OUT/IN`, such as `net1/net1`.
    pub fn links(&self) -> String {
        format!("{}/{}", self.sent_by.join("+"), self.received_by.join("+"))
    }
}

impl<'a> End<'a> {
    pub fn open(netns: &'a Netns, binding: Binding<'_>, peer: IpAddr) -> Self {
        let any = if peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let (address, link) = match binding {
            Binding::Nothing => (any, None),
            Binding::Address(address) => (address, None),
            Binding::Link(link) => (any, Some(link)),
            Binding::Both(address, link) => (address, Some(link)),
        };
        netns.enter(|| {
            let socket = UdpSocket::bind((address, 0)).unwrap();
            socket.set_read_timeout(Some(RESEND_AFTER)).unwrap();
            if let Some(link) = link {
                setsockopt(&socket, sockopt::BindToDevice, &OsString::from(link)).unwrap();
            }
            Self {
                socket,
                tap: Tap::open(netns),
            }
        })
    }

    /// Whether the kernel refuses to send there, and nothing has left by any link.
    pub fn is_refused(&self, to: IpAddr) -> bool {
        let token = unique("<refused") + ">";
        self.socket.send_to(token.as_bytes(), (to, 9)).is_err()
            && self.seen(&token, &token).sent_by.is_empty()
    }

    fn receive(&self) -> Option<SocketAddr> {
        self.socket
            .recv_from(&mut [0; 64])
            .ok()
            .map(|(_, from)| from)
    }

    fn seen(&self, sent: &str, received: &str) -> Seen {
        let mut seen = Seen::default();
        for frame in self.tap.frames() {
            if frame.is_outgoing && frame.bytes.ends_with(sent.as_bytes()) {
                seen.sent_to = frame.destination_mac();
                seen.sent_by.push(frame.link);
            } else if !frame.is_outgoing && frame.bytes.ends_with(received.as_bytes()) {
                seen.received_by.push(frame.link);
            }
        }
        seen.sent_by.dedup();
        seen.received_by.dedup();
        seen
    }
}

/// An exchange with a server that is bound to its address, as an accepted TCP connection is.
#[track_caller]
pub fn exchange(client: &Netns, binding: Binding<'_>, server: &Netns, to: IpAddr) -> Exchange {
    between(
        &End::open(client, binding, to),
        &End::open(server, Binding::Address(to), to),
    )
}

/// Asks again until it is answered, since a new link takes a moment to carry frames.
#[track_caller]
pub fn between(client: &End<'_>, server: &End<'_>) -> Exchange {
    let (question, answer) = (unique("<question") + ">", unique("<answer") + ">");
    let (to, deadline) = (
        server.socket.local_addr().unwrap(),
        Instant::now() + TIMEOUT,
    );
    let seen = || {
        (
            client.seen(&question, &answer),
            server.seen(&answer, &question),
        )
    };
    while Instant::now() < deadline {
        client.socket.send_to(question.as_bytes(), to).unwrap();
        let Some(from) = server.receive() else {
            continue;
        };
        server.socket.send_to(answer.as_bytes(), from).unwrap();
        if client.receive().is_some() {
            let (client, server) = seen();
            return Exchange {
                client,
                server,
                source: from.ip(),
            };
        }
    }
    panic!(
        "no answer from {to}; the client and the server saw {:?}",
        seen()
    );
}
