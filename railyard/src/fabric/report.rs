//! A node's ports and their peers, in a ConfigMap that its agent and the controller each write a part of.
//!
//! A report holds no time and no count, so a fabric that does not change causes no write.

use std::collections::BTreeMap;
use std::net::IpAddr;

use addresses::node::SwitchPort;
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client};
use netlink::Mac;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::pages;
use crate::report::{group_by, majority};

/// Marks the ConfigMaps that are reports.
pub const LABEL: &str = "railyard.cni/ports";
const FORMAT: &str = "1";
/// Bounds the work that one node's report can cause.
const MAX_PORTS: usize = 64;
/// What the prefix leaves of a name's 253 characters.
const MAX_PLAIN_NODE: usize = 238;

/// A PF that is a rail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub pf: String,
    /// The ToR's rail. It is the PF's name where that is unknown, follows the cable, or is another PF's too.
    pub rail: String,
    /// Where the port is cabled to, or was when it last had carrier.
    pub switch: Option<SwitchPort>,
    pub has_carrier: bool,
    pub mtu: u32,
    /// Whether the agent offers devices that depend on this port alone, and so can withhold them.
    pub has_devices: bool,
    /// None if the port takes no part in the probes.
    pub endpoint: Option<Endpoint>,
    /// By the peer's [`port_id`]. A peer is missing until it has been probed for long enough.
    pub results: BTreeMap<String, Outcome>,
    /// A random number for as long as no peer's result is good. The next such failure gets another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<u32>,
    /// The peers' failures that the agent has been told of. Repeating one shows that the results are newer than it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub known_failures: Vec<u32>,
}

impl Port {
    pub fn reaches_a_peer(&self) -> bool {
        self.results.values().any(|outcome| *outcome == Outcome::Ok)
    }

    /// Whether no full-size probe gets through to any peer.
    pub fn fails_to_all(&self) -> bool {
        !self.results.is_empty() && self.results.values().all(|outcome| outcome.is_total())
    }

    /// The port in a message, such as `gpu-17 rail1 (leaf-b port 9)`.
    pub fn describe(&self, node: &str) -> String {
        match &self.switch {
            Some(SwitchPort { name, port }) => format!("{node} {} ({name} port {port})", self.rail),
            None => format!("{node} {} (switch unknown)", self.rail),
        }
    }
}

pub fn port_id(node: &str, pf: &str) -> String {
    format!("{node}/{pf}")
}

/// How a port sends and receives probes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The PF's link, or the bond, bridge or VLAN above it that has the address.
    pub link: String,
    pub mac: Mac,
    pub address: IpAddr,
    pub gateway: Option<IpAddr>,
    /// What the ports that need no router to reach each other have in common.
    pub segment: String,
    /// What all ports that should reach each other have in common.
    pub network: String,
}

/// What has lately become of the probes to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Ok,
    Lossy,
    /// Only the small ones are answered.
    SmallMtu,
    Unreachable,
}

impl Outcome {
    /// Whether every full-size probe is lost.
    pub fn is_total(self) -> bool {
        matches!(self, Self::SmallMtu | Self::Unreachable)
    }

    /// The verb between a port and its peers.
    pub fn verb(self) -> &'static str {
        match self {
            Self::Ok => "reaches",
            Self::Lossy => "loses some packets to",
            Self::SmallMtu => "gets only small packets through to",
            Self::Unreachable => "cannot reach",
        }
    }
}

/// Another node's port that is to be probed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub id: String,
    pub address: IpAddr,
    /// None behind the gateway.
    pub mac: Option<Mac>,
    pub mtu: u32,
    /// The peer's [`Port::failure`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<u32>,
}

/// The controller's part of a report, by PF.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub peers: BTreeMap<String, Vec<Peer>>,
    /// Why a port's devices are to be withheld, for as long as its agent also finds it failing.
    pub withheld: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeReport {
    pub node: String,
    pub ports: Vec<Port>,
    pub assignment: Assignment,
}

impl NodeReport {
    /// The name of a node's ConfigMap. The chart's policy can check a plain name, but cannot work out a digest.
    pub fn name_for(node: &str) -> String {
        let is_plain = |letter: char| {
            letter.is_ascii_lowercase() || letter.is_ascii_digit() || "-.".contains(letter)
        };
        if node.len() <= MAX_PLAIN_NODE && node.chars().all(is_plain) {
            format!("railyard-ports-{node}")
        } else {
            format!("railyard-ports-{}", sandbox::hex_digest(&[node]))
        }
    }

    /// None for another format, which its agent replaces and all others do without.
    pub fn from_object(object: ConfigMap) -> Option<Self> {
        let mut data = object.data?;
        let assignment = data
            .get("assignment")
            .and_then(|text| serde_json::from_str(text).ok());
        let report = Self {
            node: data.remove("node")?,
            ports: serde_json::from_str(data.get("ports")?).ok()?,
            assignment: assignment.unwrap_or_default(),
        };
        let is_valid = data.get("format")? == FORMAT
            && object.metadata.name? == Self::name_for(&report.node)
            && report.ports.len() <= MAX_PORTS;
        is_valid.then_some(report)
    }

    /// Why a port's devices are withheld, if they are.
    pub fn reason_to_withhold(&self, port: &Port) -> Option<&String> {
        self.assignment
            .withheld
            .get(&port.pf)
            .filter(|_| port.fails_to_all())
    }
}

/// The agent's part. The Node owns the object, so that nobody probes a node that has left the cluster.
pub(super) fn agents_part(node: &str, node_uid: &str, ports: &[Port]) -> Value {
    let ports = &ports[..ports.len().min(MAX_PORTS)];
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {
            "name": NodeReport::name_for(node),
            "labels": {LABEL: "true"},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid}],
        },
        "data": {"format": FORMAT, "node": node, "ports": json!(ports).to_string()},
    })
}

/// The reports in the client's namespace.
pub struct Reports(pub Api<ConfigMap>);

impl Reports {
    pub fn new(client: &Client) -> Self {
        Self(Api::default_namespaced(client.clone()))
    }

    pub async fn list(&self) -> Result<Vec<NodeReport>> {
        let (client, all) = (
            self.0.clone().into_client(),
            ListParams::default().labels(LABEL),
        );
        pages::list(&client, self.0.resource_url(), all, NodeReport::from_object).await
    }

    pub async fn write_ports(&self, node: &str, node_uid: &str, ports: &[Port]) -> Result<()> {
        let (name, parameters) = (
            NodeReport::name_for(node),
            PatchParams::apply("railyard-agent").force(),
        );
        let patch = Patch::Apply(agents_part(node, node_uid, ports));
        let written = self.0.patch(&name, &parameters, &patch).await;
        written.map(drop).with_context(|| {
            format!("cannot write the ConfigMap {name} (apply this release's chart)")
        })
    }

    /// Does nothing if the report has gone meanwhile.
    pub async fn write_assignment(&self, node: &str, assignment: &Assignment) -> Result<()> {
        let name = NodeReport::name_for(node);
        let patch = Patch::Merge(json!({"data": {"assignment": json!(assignment).to_string()}}));
        match self.0.patch(&name, &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            written => written
                .map(drop)
                .with_context(|| format!("cannot write the ConfigMap {name}, for node {node}")),
        }
    }

    pub async fn delete(&self, node: &str) -> Result<()> {
        let name = NodeReport::name_for(node);
        match self.0.delete(&name, &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => deleted
                .map(drop)
                .with_context(|| format!("cannot delete the ConfigMap {name}")),
        }
    }
}

/// A port, among all of a cluster's.
#[derive(Clone, Debug)]
pub struct NodePort<'a> {
    pub id: String,
    pub report: &'a NodeReport,
    pub port: &'a Port,
    network: Option<&'a str>,
}

impl<'a> NodePort<'a> {
    pub fn all(reports: impl IntoIterator<Item = &'a NodeReport>) -> Vec<Self> {
        let of_node = |report: &'a NodeReport| {
            report.ports.iter().map(move |port| Self {
                id: port_id(&report.node, &port.pf),
                report,
                port,
                network: port.endpoint.as_ref().map(|own| own.network.as_str()),
            })
        };
        let mut ports = Vec::from_iter(reports.into_iter().flat_map(of_node));
        // An agent may know its network only by its PF's name, which another kind of server gives to another rail.
        let place = |port: &Self| port.leaf().zip(port.segment());
        let usual_network = |(place, own): (_, Vec<&Self>)| {
            let (network, _) = majority(own.iter().map(|port| port.network))?;
            Some((Some(place), network))
        };
        let by_place = group_by(&ports, place).into_iter();
        let usual = BTreeMap::from_iter(by_place.filter_map(usual_network));
        for port in &mut ports {
            port.network = *usual.get(&place(port)).unwrap_or(&port.network);
        }
        ports
    }

    pub fn node(&self) -> &'a str {
        &self.report.node
    }

    pub fn describe(&self) -> String {
        self.port.describe(self.node())
    }

    /// The network that most ports of this one's segment and leaf have reported, or else its own.
    pub fn network(&self) -> Option<&'a str> {
        self.network
    }

    pub fn segment(&self) -> Option<&'a str> {
        Some(&self.port.endpoint.as_ref()?.segment)
    }

    /// The port's switch. Without LLDP, each segment is taken for one.
    pub fn leaf(&self) -> Option<&'a str> {
        let switch = self.port.switch.as_ref().map(|switch| switch.name.as_str());
        switch.or(self.segment())
    }

    /// How this port probes `other`; none if it is not to.
    pub fn peer(&self, other: &Self) -> Option<Peer> {
        let (own, theirs) = (self.port.endpoint.as_ref()?, other.port.endpoint.as_ref()?);
        let is_on_link = own.segment == theirs.segment;
        let is_reachable = self.network == other.network
            && own.address.is_ipv4() == theirs.address.is_ipv4()
            && (is_on_link || own.gateway.and(theirs.gateway).is_some());
        (is_reachable && self.node() != other.node()).then(|| Peer {
            id: other.id.clone(),
            address: theirs.address,
            mac: is_on_link.then_some(theirs.mac),
            mtu: other.port.mtu,
            failure: other.port.failure,
        })
    }
}
