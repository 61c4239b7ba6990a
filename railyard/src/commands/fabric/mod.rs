//! `railyard fabric`.

mod show;
mod test;

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::global::Global;
use crate::fabric::report::{NodeReport, Reports};
use crate::host::rails::natural_order;
use crate::report::ExitStatus;

/// Show each node's rails with their switches and ports, and name those that are miscabled or fail their probes
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard fabric
  railyard fabric --node gpu-17 -o json
  railyard fabric test                    probe every pair of ports once")]
pub struct Command {
    #[command(subcommand)]
    action: Option<Action>,
    /// Only these nodes, which are still compared with all [default: every node]
    #[arg(
        long = "node",
        global = true,
        value_name = "NAMES",
        value_delimiter = ','
    )]
    nodes: Vec<String>,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Probe every pair of ports of each rail once, at the full MTU
    #[command(after_help = "\
Examples:
  railyard fabric test
  railyard fabric test --node gpu-17,gpu-18     from these nodes to all others")]
    Test,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let client = global.cluster.client().await?;
        let mut reports = Reports::new(&client).list().await?;
        reports.retain(|report| !report.ports.is_empty());
        reports.sort_by_cached_key(|report| natural_order(&report.node));
        ensure!(
            !reports.is_empty(),
            "no agent in the namespace {} has reported an Ethernet rail: see `railyard doctor`, or pass -n",
            global.cluster.namespace
        );
        let chosen = self.chosen(&reports)?;
        match self.action {
            None => show::run(&reports, &chosen, global.output),
            Some(Action::Test) => test::run(&client, &reports, &chosen, global.output).await,
        }
    }

    fn chosen<'a>(&self, reports: &'a [NodeReport]) -> Result<BTreeSet<&'a str>> {
        let all = BTreeSet::from_iter(reports.iter().map(|report| report.node.as_str()));
        let find = |name: &String| match all.get(name.trim().to_lowercase().as_str()) {
            Some(node) => Ok(*node),
            None => bail!(
                "--node is {name:?}, which has reported no rail: `railyard fabric` lists the nodes that have"
            ),
        };
        if self.nodes.is_empty() {
            Ok(all)
        } else {
            self.nodes.iter().map(find).collect()
        }
    }
}
