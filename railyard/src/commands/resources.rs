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

/// On a node: show the resources that the agent offers, or would with another config, and why any is unhealthy
///
/// It changes nothing, and exits with 3 if a device is unhealthy, an entry of the config is left out, or it selects
/// by ToR and omits the ToR of a PF.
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

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let config = self.options.config(&self.node)?.unwrap_or_default();
        for warning in config.warnings() {
            log::warn!("{warning}");
        }
        let offered = Offered::observe(&config, &global.cluster, &self.options, &self.node).await?;
        let mut is_fine = config.refused.is_empty();
        for finding in offered.left_out() {
            let remedy = finding.remedy.unwrap_or_default();
            log::warn!("{}: {}: {remedy}", finding.subject, finding.message);
            is_fine &= finding.status != Status::Fault;
        }
        let mut reports = Vec::new();
        for (name, resource) in offered.resources {
            let problems = resource.problems();
            is_fine &= problems.is_empty();
            let functions = resource.offers().map(|offer| offer.id.to_string());
            reports.push(ResourceReport {
                name,
                capacity: resource.devices.len(),
                healthy: resource.healthy(),
                devices: functions.chain(resource.hcas.clone()).collect(),
                problems,
            });
        }
        global.output.print(&reports, |reports| as_text(reports))?;
        Ok(if is_fine {
            ExitStatus::Fine
        } else {
            ExitStatus::Faults
        })
    }
}

#[derive(Serialize)]
struct ResourceReport {
    name: ResourceName,
    capacity: usize,
    healthy: usize,
    /// PCI addresses, or for a shared resource the names of RDMA devices.
    devices: Vec<String>,
    problems: Vec<String>,
}

fn as_text(reports: &[ResourceReport]) -> String {
    if reports.is_empty() {
        return "No device of this node is in a resource: `railyard topology` shows what it has."
            .into();
    }
    let rows = reports.iter().map(|report| {
        [
            report.name.to_string(),
            format!("{} of {}", report.healthy, report.capacity),
            report.devices.join(" "),
        ]
    });
    let mut text = table(["RESOURCE", "HEALTHY", "DEVICES"], rows);
    for report in reports {
        for problem in &report.problems {
            text += &format!("\n{}: {problem}", report.name);
        }
    }
    text
}
