//! One port's part in the probes: answering those of other nodes, and probing its own peers round after round.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use netlink::{FrameSocket, Link, Mac, PROBE_PORT, Probe};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinHandle, spawn_blocking};
use tokio::time::{Instant, sleep_until};

use super::history::History;
use super::prober::{self, MAX_FRAME, Prober};
use super::report::{Endpoint, Outcome, Peer};

/// Any pod on the rail can send probes, so at most this many frames are read in each [`BATCH_TIME`].
const BATCH: usize = 100;
const BATCH_TIME: Duration = Duration::from_millis(50);
const MIN_GATEWAY_PAUSE: Duration = Duration::from_secs(4);

/// By the peer's ID.
type Histories = BTreeMap<String, History>;

/// Answers probes for as long as it lives, on the runtime that started it.
pub struct Monitor {
    endpoint: Endpoint,
    socket: Arc<AsyncFd<FrameSocket>>,
    listener: AbortHandle,
    histories: Arc<Mutex<Histories>>,
    next_id: u64,
    gateway: Gateway,
    /// The kernel gets the probes too. Without a socket for them it would answer each with an ICMP error.
    sink: Option<UdpSocket>,
}

impl Monitor {
    /// `responder` is this process's number in replies.
    pub fn start(link: &Link, endpoint: Endpoint, responder: u64) -> Result<Self> {
        let socket = FrameSocket::for_probes(link)?;
        // SAFETY: a `FrameSocket` owns its descriptor, and neither closes nor replaces it before it is dropped.
        let socket =
            Arc::new(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?);
        let histories = Arc::default();
        let listener = Listener {
            socket: Arc::clone(&socket),
            histories: Arc::clone(&histories),
            mac: endpoint.mac,
            responder,
        };
        Ok(Self {
            listener: tokio::spawn(listener.listen()).abort_handle(),
            endpoint,
            socket,
            histories,
            next_id: prober::first_id(),
            gateway: Gateway::default(),
            sink: None,
        })
    }

    pub fn serves(&self, link: &Link, endpoint: &Endpoint) -> bool {
        self.endpoint == *endpoint && self.socket.get_ref().is_on(link)
    }

    /// Judges the earlier rounds and sends the next. A peer that is new starts from its result in `reported`.
    pub async fn round(
        &mut self,
        link: &Link,
        peers: &[Peer],
        reported: &BTreeMap<String, Outcome>,
    ) -> BTreeMap<String, Outcome> {
        self.empty_sink(link);
        let mut histories = self.histories.lock().await;
        histories.retain(|id, _| peers.iter().any(|peer| peer.id == *id));
        // Otherwise a pod could have a port withheld by flooding it.
        if self.socket.get_ref().has_overflowed() {
            histories.values_mut().for_each(History::forget_last_round);
        }
        let has_missed = |peer: &Peer| {
            histories
                .get(&peer.id)
                .is_none_or(History::missed_last_round)
        };
        let is_in_doubt = peers
            .iter()
            .any(|peer| peer.mac.is_none() && has_missed(peer));
        self.gateway.update(link, &self.endpoint, is_in_doubt).await;
        let prober = Prober {
            socket: self.socket.get_ref(),
            endpoint: &self.endpoint,
            mtu: link.mtu,
            gateway: self.gateway.mac,
        };
        let mut results = BTreeMap::new();
        for peer in peers {
            let history = histories
                .entry(peer.id.clone())
                .or_insert_with(|| History::resume(reported.get(&peer.id).copied()));
            results.extend(history.judge().map(|outcome| (peer.id.clone(), outcome)));
            if peer.mac.is_some() || self.gateway.was_asked {
                history.begin_round(self.next_id);
                prober.send_round(peer, self.next_id);
                self.next_id += 2;
            }
        }
        results
    }

    /// The address may be missing for a while, or the port another program's. Either way the kernel sends no error.
    fn empty_sink(&mut self, link: &Link) {
        if self.sink.is_none() {
            let address: SocketAddr = match self.endpoint.address {
                IpAddr::V6(own) => SocketAddrV6::new(own, PROBE_PORT, 0, link.index).into(),
                own => (own, PROBE_PORT).into(),
            };
            self.sink = UdpSocket::bind(address)
                .ok()
                .filter(|sink| sink.set_nonblocking(true).is_ok());
        }
        if let Some(sink) = &self.sink {
            _ = (0..BATCH).try_for_each(|_| sink.recv(&mut [0]).map(drop));
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

/// The router's MAC, which is asked for on another thread so that no reply waits for it.
#[derive(Default)]
struct Gateway {
    mac: Option<Mac>,
    was_asked: bool,
    question: Option<JoinHandle<Result<Option<Mac>>>>,
    next_question: Option<Instant>,
}

impl Gateway {
    async fn update(&mut self, link: &Link, endpoint: &Endpoint, is_in_doubt: bool) {
        if let Some(question) = self.question.take_if(|question| question.is_finished()) {
            self.was_asked = true;
            if let Ok(Ok(Some(mac))) = question.await {
                self.mac = Some(mac);
            }
        }
        let now = Instant::now();
        if is_in_doubt && self.question.is_none() && self.next_question.is_none_or(|due| due <= now)
        {
            let (link, endpoint) = (link.clone(), endpoint.clone());
            self.question = Some(spawn_blocking(move || {
                prober::find_gateway(&link, &endpoint)
            }));
            self.next_question = Some(now + MIN_GATEWAY_PAUSE);
        }
    }
}

struct Listener {
    socket: Arc<AsyncFd<FrameSocket>>,
    histories: Arc<Mutex<Histories>>,
    mac: Mac,
    responder: u64,
}

impl Listener {
    async fn listen(self) {
        let (mut left, mut batch_end) = (BATCH, Instant::now() + BATCH_TIME);
        while let Ok(mut ready) = self.socket.readable().await {
            left -= self.read(left, &mut *self.histories.lock().await);
            if left > 0 {
                ready.clear_ready();
            } else {
                sleep_until(batch_end).await;
                (left, batch_end) = (BATCH, Instant::now() + BATCH_TIME);
            }
        }
    }

    /// Returns how many frames were waiting, up to `limit`.
    fn read(&self, limit: usize, histories: &mut Histories) -> usize {
        let (socket, mut buffer) = (self.socket.get_ref(), [0; MAX_FRAME]);
        for count in 0..limit {
            let Some(frame) = socket.receive(&mut buffer) else {
                return count;
            };
            match Probe::parse(frame).filter(|probe| probe.destination.0 == self.mac) {
                Some(reply) if reply.is_reply() => histories
                    .values_mut()
                    .for_each(|history| history.note(&reply)),
                Some(probe) if probe.source.0.is_assignable() => {
                    _ = socket.send(&probe.reply(self.responder).to_frame())
                }
                _ => {}
            }
        }
        limit
    }
}
