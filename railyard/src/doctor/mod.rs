//! `railyard doctor`.

mod cluster;
mod credential;
pub mod nics;
mod offers;
pub mod pod;
mod tors;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use addresses::store::Location;
use anyhow::{Context, Result, ensure};
use netlink::Rdma;
use nix::unistd::geteuid;
use sandbox::record::Found;
use vf::{HostDevices, JournalStore};

use crate::check::network::Review;
use crate::cluster::leases::LeaseClient;
use crate::commands::global::Global;
use crate::host::module_option::MissedOption;
use crate::host::nics::{GuidHolder, Pf};
use crate::host::{attachments, node, processes};
use crate::report::ExitStatus;
use crate::report::finding::{Finding, Topic};
use crate::resources;
use crate::resources::config::Config;
use crate::resources::current::Offered;
use crate::sweep::Part;

/// The agent's container has no mount of it, but shares the host's processes.
const HOSTS_MODPROBE_DIR: &str = "/proc/1/root/etc/modprobe.d";

/// Say what keeps the cluster, this node or one of its pods from working, and what to do about it
///
/// For a node or a pod, run it as root on the node, or in the node's agent. Without root it judges only the cluster.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard doctor
  railyard doctor --only cluster     from anywhere: whether NADs, device config, PFs and Leases fit together
  railyard doctor --pf ens1f0,ens2f0 --config rails.nad.yaml
  railyard doctor default/worker-0
  kubectl -n railyard exec AGENT_POD -c agent -- railyard doctor default/worker-0")]
pub struct Command {
    /// The pod to examine, in place of the node
    #[arg(value_name = "NAMESPACE/POD", conflicts_with_all = ["pfs", "configs", "only"])]
    pod: Option<pod::Name>,
    /// Judge only this node, or only the cluster
    #[arg(long, ignore_case = true, value_name = "PART")]
    only: Option<Part>,
    /// The PFs that are rails, by link name or PCI address [default: every NIC with SR-IOV or RDMA]
    #[arg(long = "pf", value_name = "NAMES", value_delimiter = ',')]
    pfs: Vec<String>,
    /// A file of networks, as for `railyard check` [default: the cluster's NADs, and the node's CNI configs]
    #[arg(long = "config", value_name = "FILE")]
    configs: Vec<PathBuf>,
    #[command(flatten)]
    resources: resources::Options,
    #[command(flatten)]
    node: node::Options,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        let names_a_part = self.pod.is_some() || !self.pfs.is_empty() || !self.configs.is_empty();
        let only = self
            .only
            .or((!geteuid().is_root() && !names_a_part).then_some(Part::Cluster));
        ensure!(
            geteuid().is_root() || only == Some(Part::Cluster),
            "only root can read the plugins' files and enter a pod's namespace: use sudo"
        );
        let config = self.resources.config(&self.node);
        let bad_config = config
            .as_ref()
            .err()
            .map(|error| Topic::new("device config", "config").fault(error, "correct it"));
        let config = config.unwrap_or_default();
        let findings = match &self.pod {
            Some(name) => pod::examine(global, &self.node, config.as_ref(), name).await?,
            None => self.examine(global, only, config.as_ref()).await?,
        };
        crate::report::finding::conclude(
            findings.into_iter().chain(bad_config).collect(),
            global.output,
        )
    }

    async fn examine(
        &self,
        global: &Global,
        only: Option<Part>,
        config: Option<&Config>,
    ) -> Result<Vec<Finding>> {
        if only == Some(Part::Cluster) {
            let nads = tors::nads(global)
                .await
                .context("cannot judge the cluster (for this node, use sudo)")?;
            let whole =
                cluster::judge(&LeaseClient::connect(&global.cluster).await?, &nads, config)
                    .await?;
            return Ok([tors::networks(&self.configs, &Ok(nads))?.findings, whole].concat());
        }
        if !self.configs.is_empty() {
            return self
                .examine_node(tors::networks(&self.configs, &Ok(Vec::new()))?)
                .await;
        }
        let (nads, files) = (
            tors::nads(global).await,
            tors::files_in(&self.node.config_dir.with_file_name(""))?,
        );
        let mut findings = self.examine_node(tors::networks(&files, &nads)?).await?;
        let unjudged = |subject, error| {
            vec![Topic::new(subject, "whole").note(error, "run this with a kubeconfig")]
        };
        if let Some(config) = config {
            let offered = Offered::by(config, global, &self.resources, &self.node).await;
            findings.extend(offered.map_or_else(
                |error| unjudged("node", error),
                |offered| offered.findings(),
            ));
        }
        if let (Ok(nads), None) = (&nads, only) {
            let whole =
                cluster::judge(&LeaseClient::connect(&global.cluster).await?, nads, config).await;
            findings.extend(whole.unwrap_or_else(|error| unjudged("cluster", error)));
        }
        Ok(findings)
    }

    async fn examine_node(&self, networks: Review) -> Result<Vec<Finding>> {
        let node = &HostDevices::open()?;
        let (pfs, journal_store) = (
            Pf::select(node, &self.pfs)?,
            attachments::journal_store(&self.node),
        );
        let mode = node.host.rdma.as_ref().map(Rdma::mode).transpose()?;
        let mut findings = vec![nics::rdma_mode(
            mode,
            MissedOption::at_this_boot(Path::new(HOSTS_MODPROBE_DIR)),
        )];
        findings.extend(nics::connection_manager(&node.sysfs).filter(|_| node.host.rdma.is_some()));
        findings.extend(processes::memlock_of_runtimes());
        let mut kubeconfigs = BTreeSet::from_iter(
            networks
                .ipams
                .is_empty()
                .then(|| self.node.plugin_kubeconfig()),
        );
        for ipam in &networks.ipams {
            if let Location::Kubeconfig(path) = &ipam.settings.store {
                kubeconfigs.insert(path.clone());
            }
        }
        for kubeconfig in kubeconfigs {
            findings.extend(credential::judge(&kubeconfig).await);
        }
        findings.extend(networks.findings);
        findings.extend(nics::all(
            &pfs,
            !self.pfs.is_empty(),
            &GuidHolder::all(node, &journal_store)?,
        ));
        for pf in &pfs {
            findings.extend(nics::ports(pf, &pf.ports(node)?));
        }
        let gap = nics::uverbs_gap(&node.sysfs)?;
        findings.extend(
            gap.map(|(problem, remedy)| Topic::new("node", "uverbs").warning(problem, remedy)),
        );
        findings.extend(tors::judge(&pfs, &networks.ipams).await);
        findings.extend(leftovers(node, &journal_store).await?);
        Ok(findings)
    }
}

/// The VFs that dead pods still hold.
async fn leftovers(node: &HostDevices, journal_store: &JournalStore) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for entry in journal_store.entries()? {
        if let Found::Whole(journal) = journal_store.read(&entry)?
            && journal.reason_to_keep(node).await?.is_none()
        {
            let message = format!(
                "it has not been given back by {}, which is gone",
                journal.holder()
            );
            findings
                .push(Topic::new(entry.device, "journal").warning(message, "run `railyard sweep`"));
        }
    }
    Ok(findings)
}
