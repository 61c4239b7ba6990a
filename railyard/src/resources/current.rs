//! What this node offers now, as a command finds it. It must agree with the agent.

use anyhow::{Context, Result};
use vf::HostDevices;

use super::Options;
use super::config::Config;
use super::offer::{self, Resources};
use super::tors;
use crate::cluster;
use crate::cluster::holders;
use crate::cluster::nad::networks;
use crate::host::hca::Hcas;
use crate::host::health::UnhealthyReason;
use crate::host::inventory::{self, Inventory, Pf};
use crate::host::placement::Tors;
use crate::host::{attachments, device_holders, guids, node};
use crate::report::finding::{Finding, Topic};

pub struct Offered {
    inventory: Inventory,
    is_by_tor: bool,
    pub resources: Resources,
}

impl Offered {
    pub async fn observe(
        config: &Config,
        cluster: &cluster::Options,
        options: &Options,
        node: &node::Options,
    ) -> Result<Self> {
        let (host, mut tors) = (HostDevices::open()?, tors::last_found(&node.data_dir));
        let mut inventory = inventory::refresh(&Inventory::default(), &host, &tors)?;
        if config.needs_tors() {
            let found = in_cluster(cluster, node, &inventory, &tors).await;
            tors = found.context("the config names ToRs, which the cluster knows")?;
            inventory = inventory::refresh(&inventory, &host, &tors)?;
        }
        guids::flag_shared(&mut inventory, &host, &attachments::journal_store(node));
        // Only the agent knows for how long a VF has been without.
        inventory.functions.values_mut().for_each(|function| {
            function
                .unhealthy_reasons
                .retain(|unhealthy_reason| *unhealthy_reason != UnhealthyReason::RdmaPending)
        });
        let holders = device_holders::ask_kubelet(&options.kubelet_dir)
            .await
            .unwrap_or_default();
        let resources = offer::resources(config, &inventory, &Hcas::observe(&host)?, &holders);
        Ok(Self {
            inventory,
            is_by_tor: config.needs_tors(),
            resources,
        })
    }

    /// Why devices are unhealthy, and which PFs are left out.
    pub fn findings(&self) -> Vec<Finding> {
        let problems = self
            .resources
            .iter()
            .flat_map(|(name, it)| it.problems().into_iter().map(move |text| (name, text)));
        let finding = |(name, text): (_, String)| {
            let (message, remedy) = text
                .rsplit_once(": ")
                .unwrap_or((&text, "see `railyard resources`"));
            Topic::new(name, "health").warning(message, remedy)
        };
        problems.map(finding).chain(self.left_out()).collect()
    }

    /// The PFs whose VFs no pod can get. Unless the config passes over its ToR, one may be meant for something else.
    pub fn left_out(&self) -> Vec<Finding> {
        let finding = |pf: &Pf| {
            let topic = Topic::new(pf.name(), "resource");
            match pf.placement.as_ref().zip(pf.tor()).filter(|_| self.is_by_tor) {
                Some((placement, tor)) => topic.fault(
                    format!("its VFs are in no resource, though it hangs from ToR {tor}"),
                    format!("give {tor} its rail in NAD {}, or select {tor} in the device config", placement.nad),
                ),
                None => topic.note(
                    "its VFs are in no resource",
                    "if it is a rail, give it its address in a ToR's subnet, or select it in the device config",
                ),
            }
        };
        offer::left_out(&self.inventory, &self.resources)
            .into_iter()
            .map(finding)
            .collect()
    }
}

async fn in_cluster(
    cluster: &cluster::Options,
    node: &node::Options,
    inventory: &Inventory,
    earlier: &Tors,
) -> Result<Tors> {
    let (client, name) = (cluster.client().await?, node.name()?);
    let labels = holders::node(&client, &name)
        .await?
        .and_then(|node| node.metadata.labels)
        .unwrap_or_default();
    Ok(tors::find(
        inventory,
        &name,
        &labels,
        &networks::list_by_nad(&client).await?,
        earlier,
    ))
}
