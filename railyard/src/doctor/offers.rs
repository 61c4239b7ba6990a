//! The resources that the cluster's Nodes offer, against those that its NADs name.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use kube::api::ListParams;

use crate::cluster::nad::{Nad, RESOURCE_ANNOTATION};
use crate::cluster::pages;
use crate::report::finding::{Finding, Topic, some_of};
use crate::resources::config::Config;

pub struct Offers {
    pub nodes: usize,
    /// For each extended resource, the nodes that have it, and whether all of its devices there are healthy.
    resources: BTreeMap<String, Vec<(String, bool)>>,
}

impl Offers {
    pub async fn list(client: &Client) -> Result<Self> {
        let mut offers = Self {
            nodes: 0,
            resources: BTreeMap::new(),
        };
        let note = |node: Node| {
            let (name, status) = (
                node.metadata.name.unwrap_or_default(),
                node.status.unwrap_or_default(),
            );
            let allocatable = status.allocatable.unwrap_or_default();
            // The kubelet keeps a resource that has been withdrawn, at zero.
            for (resource, count) in status
                .capacity
                .into_iter()
                .flatten()
                .filter(|it| it.0.contains('/') && it.1.0 != "0")
            {
                let is_healthy = allocatable.get(&resource) == Some(&count);
                offers
                    .resources
                    .entry(resource)
                    .or_default()
                    .push((name.clone(), is_healthy));
            }
            offers.nodes += 1;
            None::<()>
        };
        pages::list(client, "/api/v1/nodes", ListParams::default(), note).await?;
        Ok(offers)
    }

    /// Finds fault with a NAD whose resource no Node has, or with the device config if that names it too.
    pub fn check(&self, nad: &Nad, config: Option<&Config>) -> Option<Finding> {
        let resource = nad
            .resource
            .as_ref()
            .filter(|it| self.nodes > 0 && !self.resources.contains_key(*it))?;
        let is_configured = config.is_some_and(|config| {
            config
                .listed
                .iter()
                .any(|(name, _)| name.as_str() == resource)
        });
        let message = format!(
            "no Node offers {resource}, which NAD {} names",
            nad.full_name()
        );
        Some(if is_configured {
            let remedy = "run `railyard resources` on a node that should: its selectors take no VF, or the agent is down";
            Topic::new("device config", "resource").fault(message, remedy)
        } else {
            let offered = some_of(self.resources.keys());
            let remedy = format!(
                "correct the NAD's annotation {RESOURCE_ANNOTATION}; the Nodes offer {offered}"
            );
            Topic::new(nad.full_name(), "resource").fault(message, remedy)
        })
    }

    pub fn unhealthy(&self) -> impl Iterator<Item = Finding> {
        self.resources.iter().filter_map(|(resource, nodes)| {
            let ailing: Vec<&String> = nodes
                .iter()
                .filter(|(_, is_healthy)| !is_healthy)
                .map(|(node, _)| node)
                .collect();
            let message = format!("some of its devices are unhealthy on {}", some_of(&ailing));
            (!ailing.is_empty()).then(|| {
                Topic::new(resource, "health").warning(message, "run `railyard resources` there")
            })
        })
    }
}
