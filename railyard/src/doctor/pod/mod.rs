//! `railyard doctor NAMESPACE/POD`.

mod addresses;
pub(super) mod counters;
mod device;
mod failed_adds;
mod rdma;
mod routing;
mod unattached;

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use model::{Config, Pod};
use netlink::{Link, Netlink};
use sandbox::{Liveness, Observer};
use topology::DeviceId;
use vf::{DevicePlan, HostDevices};

use super::Inputs;
use crate::check::addressing::IpamConfig;
use crate::doctor::memlock;
use crate::host::attachments::{self, NodeAttachment};
use crate::host::pod_namespace::PodNamespace;
use crate::host::rails::{RdmaLink, addresses_of, natural_order};
use crate::report::finding::{Finding, Topic, listed};

const REPLACE: &str = "delete the pod, so that it is attached anew";

/// A pod, as the command line names it.
#[derive(Clone, Debug)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

impl FromStr for PodName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_name = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter))
        };
        let parts = text
            .split_once('/')
            .filter(|(namespace, name)| is_name(namespace) && is_name(name));
        let (namespace, name) = parts
            .context("write the pod's namespace and name, such as default/worker-0, or job/NAME")?;
        Ok(Self {
            namespace: namespace.into(),
            name: name.into(),
        })
    }
}

impl Display for PodName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

impl PodName {
    /// Whether this machine has attached the pod, or has tried to.
    pub fn is_on(&self, node: &crate::host::node::Options) -> bool {
        let attachments = attachments::all(node).unwrap_or_default();
        attachments
            .iter()
            .any(|attachment| self.matches(attachment.pod.as_ref()))
            || !failed_adds::check(self).is_empty()
    }

    fn matches(&self, pod: Option<&Pod>) -> bool {
        pod.is_some_and(|pod| pod.namespace == self.namespace && pod.name == self.name)
    }
}

/// One attachment whose link exists.
struct PodInterface<'a> {
    node: &'a HostDevices,
    inside: &'a PodNamespace,
    /// The socket in the pod's namespace.
    netlink: &'a Netlink,
    attachment: &'a NodeAttachment,
    link: Link,
    addresses: Vec<IpAddr>,
}

impl PodInterface<'_> {
    fn topic(&self, check: &'static str) -> Topic {
        Topic::new(&self.link.name, check)
    }

    fn plan(&self) -> Option<&DevicePlan> {
        Some(&self.attachment.journal.as_ref()?.plan)
    }

    /// None for a link such as a macvlan.
    fn device(&self) -> Option<DeviceId> {
        match self.plan() {
            Some(plan) => Some(plan.device.clone()),
            None => self.link.device.as_ref()?.parse().ok(),
        }
    }

    /// The IPAM config that ADD was given.
    fn ipam(&self) -> Option<IpamConfig> {
        let saved = &self.attachment.journal.as_ref()?.ipam.as_ref()?.config;
        let config = Config::parse(saved.as_bytes(), "the journal").ok()?;
        IpamConfig::from_config(self.attachment.owner.network.as_str(), &config).ok()?
    }

    fn rail(&self) -> Option<&RdmaLink> {
        self.inside.rail_on(&self.link)
    }

    async fn examine(&self) -> Result<Vec<Finding>> {
        let mut findings = device::check(self)?;
        let (address_findings, pools) = addresses::check(self).await;
        findings.extend(address_findings);
        findings.extend(rdma::check(self)?);
        findings.extend(routing::check(self, &pools)?);
        findings.extend(routing::check_other_racks(self)?);
        findings.push(counters::check(self)?);
        Ok(findings)
    }
}

pub async fn examine(inputs: &Inputs<'_>, name: &PodName) -> Result<Vec<Finding>> {
    let node = &HostDevices::open()?;
    let own = attachments::all(inputs.node)?
        .into_iter()
        .filter(|attachment| name.matches(attachment.pod.as_ref()));
    let observer = Observer::new()?;
    let topic = Topic::new("pod", "sandbox");
    let mut findings = Vec::new();
    let mut is_here = false;
    for (sandbox, mut attachments) in attachments::group_by_sandbox(own) {
        let path = sandbox.path.display();
        attachments.sort_by_key(|attachment| natural_order(attachment.owner.ifname.as_str()));
        match observer.liveness(&sandbox) {
            Liveness::Alive(namespace) => {
                is_here = true;
                findings.push(topic.ok(format!("{name} is in {path}")));
                findings.extend(
                    examine_sandbox(node, &PodNamespace::enter(node, namespace)?, &attachments)
                        .await?,
                );
            }
            Liveness::Gone => {
                let held = listed(
                    attachments
                        .iter()
                        .map(|attachment| &attachment.owner.ifname),
                );
                findings.push(topic.warning(
                    format!("{path} is gone, and still holds {held}"),
                    "run `railyard sweep`",
                ));
            }
            Liveness::Unknown(reason) => {
                is_here = true;
                let remedy = "run this on the node itself, or in its agent";
                findings.push(topic.fault(format!("{path} cannot be entered: {reason}"), remedy));
            }
        }
    }
    let failures = failed_adds::check(name);
    if !is_here && failures.is_empty() {
        findings.extend(unattached::explain(inputs, name).await?);
    }
    Ok([findings, failures].concat())
}

async fn examine_sandbox(
    node: &HostDevices,
    inside: &PodNamespace,
    attachments: &[NodeAttachment],
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for attachment in attachments {
        let netlink = &inside.netns.netlink;
        let ifname = &attachment.owner.ifname;
        let topic = Topic::new(ifname, "vf");
        match (netlink.link_named(ifname.as_str())?, &attachment.journal) {
            (Some(link), _) => {
                let interface = PodInterface {
                    node,
                    inside,
                    netlink,
                    attachment,
                    addresses: addresses_of(netlink, &link)?,
                    link,
                };
                findings.extend(interface.examine().await?);
            }
            (None, Some(journal)) if journal.plan.original.is_userspace() => {
                let message = format!(
                    "{} is driven by the pod's own program, and has no link",
                    journal.plan.device
                );
                findings.push(topic.note(message, "ask that program"));
            }
            (None, _) => findings.push(topic.fault(
                "the pod has no such link: it was renamed or taken away",
                REPLACE,
            )),
        }
    }
    findings.extend(rdma::check_gid_indexes(inside)?);
    findings.extend(routing::check_rail_to_rail(inside)?);
    findings.push(memlock::check_pod(inside.netns.namespace.inode()?));
    Ok(findings)
}
