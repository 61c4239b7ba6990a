//! `railyard doctor`.

pub mod attachments;
mod credential;
pub mod inventory;
pub mod nics;
pub mod pod;
pub mod processes;
pub mod report;
pub mod runtime;
mod tors;

use std::collections::BTreeSet;
use std::path::PathBuf;

use addresses::store::Location;
use anyhow::{Result, ensure};
use netlink::Rdma;
use nix::unistd::geteuid;
use sandbox::record::Found;
use vf::{Ledger, Node};

use crate::cli::Global;
use crate::{Verdict, node};
use inventory::Pf;
use report::{Finding, Topic};

/// On a node: say what keeps it, or one of its pods, from working, and what to do about it
///
/// Run it as root on the node, or in the node's agent.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard doctor
  railyard doctor --pf ens1f0,ens2f0 --config rails.nad.yaml
  railyard doctor default/worker-0
  kubectl -n railyard exec AGENT_POD -c agent -- railyard doctor default/worker-0")]
pub struct Command {
    /// The pod to examine, in place of the node
    #[arg(value_name = "NAMESPACE/POD", conflicts_with_all = ["pfs", "configs"])]
    pod: Option<pod::Name>,
    /// The PFs that are rails, by link name or PCI address [default: every NIC with SR-IOV or RDMA]
    #[arg(long = "pf", value_name = "NAMES", value_delimiter = ',')]
    pfs: Vec<String>,
    /// A file of networks, as for `railyard check` [default: the cluster's NADs, and the node's CNI configs]
    #[arg(long = "config", value_name = "FILE")]
    configs: Vec<PathBuf>,
    #[command(flatten)]
    node: node::Options,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Verdict> {
        ensure!(geteuid().is_root(), "only root can read the plugins' files and enter a pod's namespace: use sudo");
        let node = Node::open()?;
        let findings = match &self.pod {
            Some(name) => pod::examine(global, &self.node, &node, name).await?,
            None => self.examine_node(global, &node).await?,
        };
        report::conclude(findings, global.output)
    }

    async fn examine_node(&self, global: &Global, node: &Node) -> Result<Vec<Finding>> {
        let (pfs, ledger) = (Pf::select(node, &self.pfs)?, attachments::ledger(&self.node));
        let networks = tors::networks(global, &self.configs, &self.node.config_dir.with_file_name("")).await?;
        let mut findings = vec![nics::rdma_mode(node.host.rdma.as_ref().map(Rdma::mode).transpose()?)];
        findings.extend(nics::connection_manager(&node.sysfs).filter(|_| node.host.rdma.is_some()));
        findings.extend(processes::memlock_of_runtimes());
        let mut kubeconfigs = BTreeSet::from_iter(networks.ipams.is_empty().then(|| self.node.plugin_kubeconfig()));
        for ipam in &networks.ipams {
            if let Location::Kubeconfig(path) = &ipam.settings.store {
                kubeconfigs.insert(path.clone());
            }
        }
        for kubeconfig in kubeconfigs {
            findings.extend(credential::judge(&kubeconfig).await);
        }
        findings.extend(networks.findings);
        findings.extend(nics::all(&pfs, !self.pfs.is_empty(), &inventory::rdma_devices(node, &ledger)?));
        let gap = nics::uverbs_gap(&node.sysfs)?;
        findings.extend(gap.map(|(problem, remedy)| Topic::new("node", "uverbs").warning(problem, remedy)));
        findings.extend(tors::judge(&pfs, &networks.ipams).await);
        findings.extend(leftovers(node, &ledger).await?);
        Ok(findings)
    }
}

/// The VFs that dead pods still hold.
async fn leftovers(node: &Node, ledger: &Ledger) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for entry in ledger.entries()? {
        if let Found::Whole(journal) = ledger.read(&entry)?
            && journal.reason_to_keep(node).await?.is_none()
        {
            let message = format!("it has not been given back by {}, which is gone", journal.holder());
            findings.push(Topic::new(entry.device, "journal").warning(message, "run `railyard sweep`"));
        }
    }
    Ok(findings)
}
