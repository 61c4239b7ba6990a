//! `railyard doctor NAMESPACE/POD`.

mod addresses;
mod device;
mod failed_adds;
mod routing;
mod unattached;

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use model::Pod;
use netlink::Link;
use sandbox::{Liveness, Observer};
use topology::DeviceId;
use vf::HostDevices;

use crate::cluster;
use crate::host::attachments::{self, Attachment};
use crate::host::pod_namespace::PodNamespace;
use crate::host::rails::{Rail, addresses_of, natural_order};
use crate::host::{node, processes};
use crate::report::finding::{Finding, Topic, listed};
use crate::resources::config::Config;

const REPLACE: &str = "delete the pod, so that it is attached anew";

/// A pod, as the command line names it.
#[derive(Clone, Debug)]
pub struct Name {
    namespace: String,
    name: String,
}

impl FromStr for Name {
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
        let (namespace, name) =
            parts.context("write the pod's namespace and name, such as default/worker-0")?;
        Ok(Self {
            namespace: namespace.into(),
            name: name.into(),
        })
    }
}

impl Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

impl Name {
    fn is(&self, pod: Option<&Pod>) -> bool {
        pod.is_some_and(|pod| pod.namespace == self.namespace && pod.name == self.name)
    }
}

/// One attachment whose link exists.
struct Interface<'a> {
    node: &'a HostDevices,
    inside: &'a PodNamespace,
    attachment: &'a Attachment,
    link: Link,
    addresses: Vec<IpAddr>,
}

impl Interface<'_> {
    fn topic(&self, check: &'static str) -> Topic {
        Topic::new(&self.link.name, check)
    }

    /// None for a link such as a macvlan.
    fn device(&self) -> Option<DeviceId> {
        let journalled = self
            .attachment
            .journal
            .as_ref()
            .map(|journal| journal.plan.device.clone());
        journalled.or_else(|| self.link.device.as_ref()?.parse().ok())
    }

    fn rail(&self) -> Option<&Rail> {
        self.inside
            .rails
            .iter()
            .find(|rail| rail.link.index == self.link.index)
    }

    async fn examine(&self) -> Result<Vec<Finding>> {
        let mut findings = self.check_function()?;
        let (of_addresses, gateways) = self.check_addresses().await;
        findings.extend(of_addresses);
        findings.extend(self.check_rdma()?);
        findings.extend(self.check_routing(&gateways)?);
        findings.extend(self.check_other_racks()?);
        findings.push(self.check_counters()?);
        Ok(findings)
    }
}

pub async fn examine(
    cluster: &cluster::Options,
    options: &node::Options,
    config: Option<&Config>,
    name: &Name,
) -> Result<Vec<Finding>> {
    let node = &HostDevices::open()?;
    let own = attachments::all(options)?
        .into_iter()
        .filter(|attachment| name.is(attachment.pod.as_ref()));
    let (observer, topic) = (Observer::new()?, Topic::new("pod", "sandbox"));
    let (mut findings, mut is_here) = (Vec::new(), false);
    for (sandbox, mut attachments) in attachments::by_sandbox(own) {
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
        findings.extend(unattached::explain(cluster, options, config, name).await?);
    }
    Ok([findings, failures].concat())
}

async fn examine_sandbox(
    node: &HostDevices,
    inside: &PodNamespace,
    attachments: &[Attachment],
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for attachment in attachments {
        let (netlink, ifname) = (&inside.side.netlink, &attachment.owner.ifname);
        let topic = Topic::new(ifname, "vf");
        match (netlink.link_named(ifname.as_str())?, &attachment.journal) {
            (Some(link), _) => {
                let interface = Interface {
                    node,
                    inside,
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
    findings.extend(between_rails(inside)?);
    findings.push(processes::memlock_of_pod(inside.side.namespace.inode()?));
    Ok(findings)
}

fn between_rails(inside: &PodNamespace) -> Result<Vec<Finding>> {
    let mut indexes = Vec::new();
    for rail in inside.rails.iter().filter(|rail| rail.is_roce()) {
        if let Some(&address) = addresses_of(&inside.side.netlink, &rail.link)?.first() {
            indexes.extend(
                rail.gid_index(&inside.rdma_sysfs, address)?
                    .map(|index| (&rail.link.name, index)),
            );
        }
    }
    let mut findings = Vec::new();
    if indexes
        .iter()
        .map(|(_, index)| index)
        .collect::<BTreeSet<_>>()
        .len()
        > 1
    {
        findings.push(Topic::new("pod", "gid").warning(
            format!(
                "the GID indexes differ: {}",
                listed(indexes.iter().map(|(name, index)| format!("{name} has {index}")))
            ),
            "do not set one NCCL_IB_GID_INDEX by hand: run `railyard env` in the pod",
        ));
    }
    findings.extend(routing::rail_to_rail(inside)?);
    Ok(findings)
}
