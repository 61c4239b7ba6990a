//! Probing every pair of ports once. Each node's part runs in its agent's container, and the other agents answer.

use std::collections::{BTreeMap, HashMap};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use netlink::{FrameSocket, Netlink, Probe};
use serde::{Deserialize, Serialize};

use super::prober::{self, MAX_FRAME, Prober};
use super::report::{Endpoint, NodePort, Outcome, Peer};
use super::state::State;
use crate::report::finding::{Finding, Status, Topic, some_of};

/// A pair fails only if this many probes are lost.
const TRIES: u32 = 3;
/// Keeps a port's probes below 100 Mbit/s.
const PAUSE: Duration = Duration::from_millis(1);
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// One port's part of the test.
#[derive(Serialize, Deserialize)]
pub struct PortTest {
    endpoint: Endpoint,
    peers: Vec<Peer>,
}

/// The peers that a port does not reach, by their IDs.
pub type Failures = BTreeMap<String, Outcome>;

impl PortTest {
    /// None if no port of `others` is a peer.
    pub fn new(port: &NodePort, others: &[&NodePort]) -> Option<Self> {
        let peers = Vec::from_iter(others.iter().filter_map(|other| port.peer(other)));
        let endpoint = port.port.endpoint.clone().filter(|_| !peers.is_empty())?;
        Some(Self { endpoint, peers })
    }

    pub fn pairs(&self) -> usize {
        self.peers.len()
    }

    /// How long [`PortTest::run`] takes if no peer answers.
    pub fn longest_time(&self) -> Duration {
        let pairs = u32::try_from(self.pairs()).unwrap_or(u32::MAX);
        (PAUSE * pairs + REPLY_TIMEOUT) * TRIES
    }

    /// Runs on the port's node, and blocks.
    pub fn run(&self) -> Result<Failures> {
        let name = &self.endpoint.link;
        let link = Netlink::open()?
            .link_named(name)?
            .with_context(|| format!("the node has no link {name}"))?;
        let socket = FrameSocket::for_probes(&link)?;
        let prober = Prober {
            socket: &socket,
            endpoint: &self.endpoint,
            mtu: link.mtu,
            // A link that is down cannot ask, and then fails to every peer.
            gateway: prober::find_gateway(&link, &self.endpoint).unwrap_or_default(),
        };
        let ids = (prober::first_id() & !1..).step_by(2);
        let mut open: HashMap<u64, (&Peer, Outcome)> = ids
            .zip(self.peers.iter().map(|peer| (peer, Outcome::Unreachable)))
            .collect();
        for _ in 0..TRIES {
            for (id, (peer, _)) in open.clone() {
                prober.send_round(peer, id);
                collect_replies(&socket, &mut open, PAUSE);
            }
            collect_replies(&socket, &mut open, REPLY_TIMEOUT);
        }
        Ok(open
            .into_values()
            .map(|(peer, outcome)| (peer.id.clone(), outcome))
            .collect())
    }
}

/// Removes each peer whose full-size probe is answered, until none is left or the time is up.
fn collect_replies(
    socket: &FrameSocket,
    open: &mut HashMap<u64, (&Peer, Outcome)>,
    time: Duration,
) {
    let (end, mut buffer) = (Instant::now() + time, [0; MAX_FRAME]);
    while !open.is_empty() && Instant::now() < end {
        let Some(frame) = socket.receive(&mut buffer) else {
            sleep(PAUSE);
            continue;
        };
        match Probe::parse(frame).filter(Probe::is_reply) {
            Some(full) if full.id % 2 == 1 => _ = open.remove(&(full.id - 1)),
            Some(small) => {
                _ = open
                    .entry(small.id)
                    .and_modify(|(_, outcome)| *outcome = Outcome::SmallMtu)
            }
            None => {}
        }
    }
}

/// What one port's test has shown.
pub struct Tested<'p, 'a> {
    pub port: &'p NodePort<'a>,
    pub pairs: usize,
    pub failures: Failures,
}

/// A port that fails to all is named once, and not again by each of its peers. Nor is a port of an `absent` node.
pub fn findings(tested: &[Tested], ports: &[NodePort], absent: &[&str]) -> Vec<Finding> {
    let by_id: HashMap<&str, &NodePort> =
        ports.iter().map(|port| (port.id.as_str(), port)).collect();
    let fails_to_all = |test: &Tested| test.failures.len() == test.pairs;
    let isolated: HashMap<&str, bool> = tested
        .iter()
        .map(|test| (test.port.id.as_str(), fails_to_all(test)))
        .collect();
    let mut findings = Vec::new();
    for test in tested {
        let mut by_outcome = BTreeMap::<Outcome, Vec<&NodePort>>::new();
        for (id, outcome) in &test.failures {
            let is_explained = |peer: &&&NodePort| {
                absent.contains(&peer.node()) || isolated.get(id.as_str()) == Some(&true)
            };
            if let Some(peer) = by_id
                .get(id.as_str())
                .filter(|peer| fails_to_all(test) || !is_explained(peer))
            {
                by_outcome.entry(*outcome).or_default().push(peer);
            }
        }
        for (outcome, peers) in by_outcome {
            let (state, whom) = match outcome {
                Outcome::SmallMtu if fails_to_all(test) => {
                    (State::SmallMtu, format!("its {} peers", peers.len()))
                }
                _ if fails_to_all(test) => {
                    (State::Unreachable, format!("its {} peers", peers.len()))
                }
                _ => (
                    State::Path,
                    some_of(peers.iter().map(|peer| peer.describe())),
                ),
            };
            let remedy = match state {
                State::Path => "check those ports, and the links between their leaves and this one",
                _ => state.remedy(),
            };
            let message = format!("{} {} {whom}", test.port.describe(), outcome.verb());
            findings.push(Topic::new(test.port.node(), state.name()).finding(
                Status::Fault,
                message,
                remedy,
            ));
        }
    }
    findings
}
