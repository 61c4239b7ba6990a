//! What this node offers now, as a command finds it. It must agree with the agent.

use anyhow::{Context, Result};
use vf::HostDevices;

use super::config::Config;
use super::offer::{self, Resources};
use super::tors::{self, Tors};
use super::{Options, holders};
use crate::cluster::holders;
use crate::cluster::networks::{self, Nad};
use crate::commands::global::Global;
use crate::host::hca::Hcas;
use crate::host::health::Flaw;
use crate::host::inventory::{Pf, Survey};
use crate::host::{attachments, guids, node};
use crate::report::finding::{Finding, Topic};

pub struct Offered {
    survey: Survey,
    is_by_tor: bool,
    pub resources: Resources,
}

impl Offered {
    pub async fn by(
        config: &Config,
        global: &Global,
        options: &Options,
        node: &node::Options,
    ) -> Result<Self> {
        let (host, mut tors) = (HostDevices::open()?, tors::last_found(&node.data_dir));
        let mut survey = Survey::take(&host, &tors, &Survey::default())?;
        if config.needs_tors() {
            let found = in_cluster(global, node, &survey, &tors).await;
            tors = found.context("the config names ToRs, which the cluster knows")?;
            survey = Survey::take(&host, &tors, &survey)?;
        }
        guids::flag_shared(&mut survey, &host, &attachments::journal_store(node));
        // Only the agent knows for how long a VF has been without.
        survey
            .functions
            .values_mut()
            .for_each(|function| function.flaws.retain(|flaw| *flaw != Flaw::RdmaPending));
        let holders = holders(&options.kubelet_dir).await.unwrap_or_default();
        let resources = offer::resources(config, &survey, &Hcas::observe(&host)?, &holders);
        Ok(Self {
            survey,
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
        offer::left_out(&self.survey, &self.resources)
            .into_iter()
            .map(finding)
            .collect()
    }
}

async fn in_cluster(
    global: &Global,
    node: &node::Options,
    survey: &Survey,
    earlier: &Tors,
) -> Result<Tors> {
    let (client, name) = (global.cluster.client().await?, node.name()?);
    let labels = holders::node(&client, &name)
        .await?
        .and_then(|node| node.metadata.labels)
        .unwrap_or_default();
    Ok(tors::of(
        survey,
        &name,
        &labels,
        &networks::read(&client, Nad::of).await?,
        earlier,
    ))
}
