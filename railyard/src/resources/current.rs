//! What this node offers now, as a command finds it. The result must agree with the agent's.

use addresses::node::Switches;
use anyhow::{Context, Result};
use vf::HostDevices;

use super::Options;
use super::config::DeviceConfig;
use super::offer::{self, Resources};
use super::tors;
use super::withheld::Withheld;
use crate::cluster;
use crate::cluster::holders;
use crate::cluster::nad::networks;
use crate::host::hca::Hcas;
use crate::host::health::UnhealthyReason;
use crate::host::inventory::{self, Inventory, Kind};
use crate::host::placement::Placements;
use crate::host::{attachments, device_holders, guids, node};
use crate::report::finding::{Finding, Topic};

const IF_A_RAIL: &str =
    "if it is a rail, give it its address in a ToR's subnet, or select it in the device config";

pub struct Offered {
    inventory: Inventory,
    is_by_tor: bool,
    pub resources: Resources,
}

impl Offered {
    pub async fn observe(
        config: &DeviceConfig,
        cluster: &cluster::Options,
        options: &Options,
        node: &node::Options,
    ) -> Result<Self> {
        let host = HostDevices::open()?;
        let tors = tors::last_found(&node.data_dir);
        let mut inventory = inventory::refresh(&Inventory::default(), &host, &tors)?;
        if config.needs_tors() {
            let tors = tors_in_cluster(cluster, node, &inventory, &tors)
                .await
                .context("the config names ToRs, which the cluster knows")?;
            inventory = inventory::refresh(&inventory, &host, &tors)?;
        }
        guids::flag_shared(&mut inventory, &host, &attachments::journal_store(node));
        // Only the agent knows for how long a VF has been without its RDMA device.
        for function in inventory.functions.values_mut() {
            function
                .unhealthy_reasons
                .retain(|reason| *reason != UnhealthyReason::RdmaPending);
        }
        let holders = device_holders::all(&options.kubelet_dir, &node.data_dir)
            .await
            .unwrap_or_default();
        let mut hcas = Hcas::observe(&host)?;
        Withheld::read(&node.data_dir).flag(&mut inventory, &mut hcas);
        let mut resources = offer::resources(config, &inventory, &hcas, &holders);
        super::whole_nics::withhold_needed(&mut resources, &inventory, &host, &node.data_dir)?;
        Ok(Self {
            inventory,
            is_by_tor: config.needs_tors(),
            resources,
        })
    }

    /// Why devices are unhealthy, and which PFs are left out.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (name, resource) in &self.resources {
            for problem in resource.problems() {
                let (message, remedy) = problem
                    .rsplit_once(": ")
                    .unwrap_or((&problem, "see `railyard resources`"));
                findings.push(Topic::new(name, "health").warning(message, remedy));
            }
        }
        findings.extend(self.left_out());
        findings
    }

    /// The PFs whose VFs no pod can get. Such a PF may be meant for something else, unless the config omits its ToR.
    pub fn left_out(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for pf in self.inventory.pfs.values() {
            let has_vfs = self
                .inventory
                .functions
                .values()
                .any(|function| function.kind == Kind::Vf && function.pf.address == pf.address);
            if !has_vfs || offer::all_offers(&self.resources).any(|offer| offer.pf == pf.address) {
                continue;
            }
            let topic = Topic::new(pf.name(), "resource");
            if self.is_by_tor
                && let Some(placement) = &pf.placement
                && let Some(tor) = pf.tor()
            {
                let remedy = format!(
                    "give {tor} its rail in NAD {}, or select {tor} in the device config",
                    placement.nad
                );
                findings.push(topic.fault(
                    format!("its VFs are in no resource, though it is connected to ToR {tor}"),
                    remedy,
                ));
            } else {
                findings.push(topic.note("its VFs are in no resource", IF_A_RAIL));
            }
        }
        findings
    }
}

async fn tors_in_cluster(
    cluster: &cluster::Options,
    node: &node::Options,
    inventory: &Inventory,
    earlier: &Placements,
) -> Result<Placements> {
    let client = cluster.client().await?;
    let name = node.name()?;
    let labels = holders::node(&client, &name)
        .await?
        .and_then(|node| node.metadata.labels)
        .unwrap_or_default();
    Ok(tors::find(
        inventory,
        &name,
        &labels,
        &inventory.heard(&Switches::read(&node.data_dir)?)?,
        &networks::list_by_nad(&client).await?,
        earlier,
    ))
}
