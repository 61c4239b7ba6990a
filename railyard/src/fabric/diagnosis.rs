//! From all nodes' reports to the state of each port. Nothing here does I/O.
//!
//! A report has no time, and outlasts its agent. So a failure counts only where both ends have reported it, and a peer is a
//! witness only if it has repeated the failure's number, which an agent that has stopped cannot do.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use addresses::node::SwitchPort;

use super::cabling::{self, OddLeaf};
use super::report::{NodePort, Outcome};
use super::state::State;
use crate::report::finding::{Finding, Status, Topic, listed};
use crate::report::{group_by, majority};

/// How many other nodes must confirm a port's failure. With one, nothing would tell which end is at fault.
const WITNESSES: usize = 2;
/// What a finding or an event adds to the message of a port that is withheld.
pub const WITHHELD: &str = "; its devices are withheld from new pods";

pub struct Diagnosis<'p, 'a> {
    pub port: &'p NodePort<'a>,
    pub state: State,
    /// A sentence that names the port; empty if the port is fine.
    pub message: String,
    /// Whether the port fails to all of its peers while they reach others, so that its devices should be withheld.
    pub is_isolated: bool,
}

impl Diagnosis<'_, '_> {
    pub fn is_withheld(&self) -> bool {
        self.port
            .report
            .reason_to_withhold(self.port.port)
            .is_some()
    }

    /// None if the port is fine.
    pub fn finding(&self, subject: &str) -> Option<Finding> {
        let withheld = if self.is_withheld() { WITHHELD } else { "" };
        let (status, message) = (self.state.status(), format!("{}{withheld}", self.message));
        let topic = Topic::new(subject, self.state.name());
        (status != Status::Ok).then(|| topic.finding(status, message, self.state.remedy()))
    }
}

/// One diagnosis for each port, in their order.
pub fn diagnose<'p, 'a>(ports: &'p [NodePort<'a>]) -> Vec<Diagnosis<'p, 'a>> {
    let fabric = Fabric::new(ports);
    ports.iter().map(|port| fabric.diagnose(port)).collect()
}

/// A state, and what follows the port's name in its message.
type Verdict = (State, String);

struct Fabric<'p, 'a> {
    by_id: HashMap<&'p str, &'p NodePort<'a>>,
    odd_leaves: HashMap<&'p str, OddLeaf>,
    /// The MTU of most ports of each network, and how many have it.
    usual_mtus: BTreeMap<&'a str, (u32, usize)>,
    faulty_leaves: BTreeMap<&'a str, Verdict>,
}

impl<'p, 'a> Fabric<'p, 'a> {
    fn new(ports: &'p [NodePort<'a>]) -> Self {
        let mut fabric = Self {
            by_id: ports.iter().map(|port| (port.id.as_str(), port)).collect(),
            odd_leaves: cabling::odd_leaves(ports),
            usual_mtus: BTreeMap::new(),
            faulty_leaves: BTreeMap::new(),
        };
        let mut working_networks = BTreeSet::new();
        for (network, own) in group_by(ports, NodePort::network) {
            let usual = majority(own.iter().map(|port| port.port.mtu));
            fabric
                .usual_mtus
                .extend(usual.map(|usual| (network, usual)));
            if own.iter().any(|port| fabric.is_working(port)) {
                working_networks.insert(network);
            }
        }
        for (leaf, own) in group_by(ports, NodePort::leaf) {
            let verdict = fabric
                .dead_leaf(&own, &working_networks)
                .or_else(|| fabric.bad_uplink(&own));
            fabric
                .faulty_leaves
                .extend(verdict.map(|verdict| (leaf, verdict)));
        }
        fabric
    }

    fn diagnose(&self, port: &'p NodePort<'a>) -> Diagnosis<'p, 'a> {
        let of_leaf = port.leaf().and_then(|leaf| self.faulty_leaves.get(leaf));
        let dead_leaf = of_leaf.filter(|(state, _)| *state == State::LeafDown);
        let no_carrier =
            || (!port.port.has_carrier).then(|| (State::NoCarrier, "has no carrier".into()));
        let unprobed = || {
            port.port
                .results
                .is_empty()
                .then(|| (State::Unprobed, "is not probed".into()))
        };
        let verdict = (dead_leaf.cloned())
            .or_else(no_carrier)
            .or_else(|| self.own_failure(port))
            .or_else(|| self.small_mtu(port))
            .or_else(|| {
                self.is_silent(port)
                    .then(|| (State::Silent, "does not answer its peers".into()))
            })
            .or_else(|| of_leaf.cloned())
            .or_else(|| self.bad_path(port))
            .or_else(unprobed);
        let has_fault = verdict
            .as_ref()
            .is_some_and(|(state, _)| state.status() == Status::Fault);
        // A cable that is out is in no wrong leaf, though that was its last.
        let odd_leaf = self
            .odd_leaves
            .get(port.id.as_str())
            .filter(|odd| port.port.has_carrier && (odd.is_wrong || !has_fault));
        let (state, message) = match (odd_leaf.zip(port.port.switch.as_ref()), verdict) {
            (Some((OddLeaf { is_wrong, others }, SwitchPort { name, port: number })), _) => {
                let (node, rail) = (port.node(), &port.port.rail);
                let state = if *is_wrong {
                    State::Miscabled
                } else {
                    State::OtherLeaf
                };
                (
                    state,
                    format!("{node} {rail} is on {name} port {number}, but {others}"),
                )
            }
            (None, Some((state, text))) => (state, format!("{} {text}", port.describe())),
            (None, None) => (State::Ok, String::new()),
        };
        Diagnosis {
            is_isolated: dead_leaf.is_none()
                && port.port.has_devices
                && port.port.fails_to_all()
                && self.witnesses(port) >= WITNESSES,
            port,
            state,
            message,
        }
    }

    /// Each peer of a port, with the port's result for it and its result for the port.
    fn peers(
        &self,
        port: &'p NodePort<'a>,
    ) -> impl Iterator<Item = (&'p NodePort<'a>, Outcome, Outcome)> {
        port.port.results.iter().filter_map(|(id, own)| {
            let peer = *self.by_id.get(id.as_str())?;
            Some((peer, *own, *peer.port.results.get(&port.id)?))
        })
    }

    /// The peers that work, and whose failure to reach the port both ends report.
    fn failed_peers(
        &self,
        port: &'p NodePort<'a>,
    ) -> impl Iterator<Item = (&'p NodePort<'a>, Outcome)> {
        let has_failed = |(peer, own, theirs): &(&NodePort, Outcome, Outcome)| {
            *own != Outcome::Ok && *theirs != Outcome::Ok && peer.port.reaches_a_peer()
        };
        self.peers(port)
            .filter(has_failed)
            .map(|(peer, own, _)| (peer, own))
    }

    fn witnesses(&self, port: &'p NodePort<'a>) -> usize {
        let knows = |peer: &&NodePort| {
            port.port
                .failure
                .is_some_and(|own| peer.port.known_failures.contains(&own))
        };
        let witnesses = self.failed_peers(port).map(|(peer, _)| peer).filter(knows);
        BTreeSet::from_iter(witnesses.map(NodePort::node)).len()
    }

    /// The peers with which both ends report success. One end's result may be that of a node that has died since.
    fn working_peers(&self, port: &'p NodePort<'a>) -> impl Iterator<Item = &'p NodePort<'a>> {
        self.peers(port)
            .filter(|(_, own, theirs)| *own == Outcome::Ok && *theirs == Outcome::Ok)
            .map(|(peer, ..)| peer)
    }

    fn is_working(&self, port: &'p NodePort<'a>) -> bool {
        self.working_peers(port).next().is_some()
    }

    fn is_silent(&self, port: &'p NodePort<'a>) -> bool {
        let unanswered = self
            .peers(port)
            .filter(|(_, own, theirs)| *own == Outcome::Ok && *theirs == Outcome::Unreachable);
        unanswered.count() >= port.port.results.len().clamp(1, WITNESSES)
    }

    fn own_failure(&self, port: &'p NodePort<'a>) -> Option<Verdict> {
        let results = &port.port.results;
        // The mildest result is the port's own doing. A graver one may be a dead peer's.
        let mildest = *results
            .values()
            .min()
            .filter(|mildest| **mildest != Outcome::Ok)?;
        let is_confirmed = self.witnesses(port) >= WITNESSES;
        let is_alike = results.values().all(|outcome| *outcome == mildest);
        let (count, mtu) = (results.len(), port.port.mtu);
        Some(match mildest {
            // Some replies have come, so the peers live and no firewall is in the way.
            Outcome::SmallMtu if is_confirmed || is_alike => (
                State::SmallMtu,
                format!(
                    "passes small packets, but loses all of {mtu} bytes, to each of its {count} peers"
                ),
            ),
            Outcome::Lossy if is_confirmed || is_alike => (
                State::Lossy,
                format!("loses packets to each of its {count} peers"),
            ),
            _ if is_confirmed => (
                State::Unreachable,
                format!("reaches none of its {count} peers, while they reach others"),
            ),
            _ => (
                State::Unconfirmed,
                format!("reaches none of its {count} peers, and nothing shows that they work"),
            ),
        })
    }

    fn small_mtu(&self, port: &NodePort<'a>) -> Option<Verdict> {
        let (own, &(usual, count)) = (port.port.mtu, self.usual_mtus.get(port.network()?)?);
        (own < usual).then(|| {
            (
                State::SmallMtu,
                format!("has MTU {own}, but {count} other ports of its rail have {usual}"),
            )
        })
    }

    fn bad_path(&self, port: &'p NodePort<'a>) -> Option<Verdict> {
        // A silent peer's result is from before it went down.
        let failures = self
            .failed_peers(port)
            .filter(|(peer, _)| !self.is_silent(peer))
            .map(|(peer, outcome)| format!("{} {}", outcome.verb(), peer.describe()));
        let failures = Vec::from_iter(failures);
        (!failures.is_empty()).then(|| {
            (
                State::Path,
                format!("{}, though both ends reach others", listed(failures)),
            )
        })
    }

    /// Where no leaf of a network works, the probes themselves are the likelier fault.
    fn dead_leaf(
        &self,
        ports: &[&'p NodePort<'a>],
        working_networks: &BTreeSet<&str>,
    ) -> Option<Verdict> {
        let is_down = |port: &&&NodePort| {
            let reaches_nobody = port.port.results.values().min() == Some(&Outcome::Unreachable);
            let others_work = port
                .network()
                .is_some_and(|network| working_networks.contains(network));
            !port.port.has_carrier || (reaches_nobody && others_work)
        };
        let (down, all) = (ports.iter().filter(is_down).count(), ports.len());
        let is_dead = down > 1 && 2 * down > all && !ports.iter().any(|port| self.is_working(port));
        is_dead.then(|| {
            (
                State::LeafDown,
                format!("is on a leaf that carries nothing: {down} of its {all} ports are down"),
            )
        })
    }

    fn bad_uplink(&self, ports: &[&'p NodePort<'a>]) -> Option<Verdict> {
        let mut failures = Vec::new();
        for port in ports.iter().filter(|port| port.port.reaches_a_peer()) {
            let is_elsewhere = |peer: &NodePort| peer.leaf() != port.leaf();
            if self.working_peers(port).any(is_elsewhere) {
                return None;
            }
            failures.extend(
                self.failed_peers(port)
                    .filter(|(peer, _)| is_elsewhere(peer))
                    .map(|(_, outcome)| outcome),
            );
        }
        let mildest = failures
            .iter()
            .min()
            .filter(|_| failures.len() >= WITNESSES)?;
        Some((
            State::Uplink,
            format!("is on a leaf that {} the other leaves", mildest.verb()),
        ))
    }
}
