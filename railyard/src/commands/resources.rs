//! `railyard resources`.

use anyhow::Result;
use serde::Serialize;

use super::global::Global;
use crate::host::node;
use crate::report::ExitStatus;
use crate::report::finding::Status;
use crate::report::output::table;
use crate::resources::Options;
use crate::resources::config::ResourceName;
use crate::resources::current::Offered;
use crate::resources::offer::Resource;

/// On a node: show the resources that the agent offers, or would with another config, and why any is unhealthy
///
/// It changes nothing, and exits with 3 if a device is unhealthy, an entry of the config is left out, or it selects
/// by ToR and passes over that of a PF.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard resources
  railyard resources --device-config new.json -o json")]
pub struct Command {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    node: node::Options,
}

#[derive(Serialize)]
struct Report {
    name: ResourceName,
    capacity: usize,
    healthy: usize,
    /// PCI addresses, or for a shared resource the names of RDMA devices.
    devices: Vec<String>,
    problems: Vec<String>,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let config = self.options.config(&self.node)?.unwrap_or_default();
        config
            .warnings()
            .for_each(|warning| log::warn!("{warning}"));
        let offered = Offered::observe(&config, &global.cluster, &self.options, &self.node).await?;
        let left_out = offered.left_out();
        left_out.iter().for_each(|it| {
            log::warn!(
                "{}: {}: {}",
                it.subject,
                it.message,
                it.remedy.as_deref().unwrap_or_default()
            )
        });
        let resources = offered.resources;
        let reports: Vec<Report> = resources
            .into_iter()
            .map(|(name, resource)| Report::of(name, &resource))
            .collect();
        global
            .output
            .print(&reports, |reports| Report::as_text(reports))?;
        let is_fine = config.refused.is_empty()
            && left_out.iter().all(|it| it.status != Status::Fault)
            && reports.iter().all(|report| report.problems.is_empty());
        Ok(if is_fine {
            ExitStatus::Fine
        } else {
            ExitStatus::Faults
        })
    }
}

impl Report {
    fn of(name: ResourceName, resource: &Resource) -> Self {
        let devices = resource
            .offers()
            .map(|offer| offer.id.to_string())
            .chain(resource.hcas.clone())
            .collect();
        let (capacity, healthy) = (resource.devices.len(), resource.healthy());
        Self {
            name,
            capacity,
            healthy,
            devices,
            problems: resource.problems(),
        }
    }

    fn as_text(reports: &[Self]) -> String {
        if reports.is_empty() {
            return "No device of this node is in a resource: `railyard topology` shows what it has.".into();
        }
        let row = |it: &Self| {
            [
                it.name.to_string(),
                format!("{} of {}", it.healthy, it.capacity),
                it.devices.join(" "),
            ]
        };
        let problems = reports.iter().flat_map(|it| {
            it.problems
                .iter()
                .map(move |text| format!("\n{}: {text}", it.name))
        });
        table(["RESOURCE", "HEALTHY", "DEVICES"], reports.iter().map(row))
            + &problems.collect::<String>()
    }
}
