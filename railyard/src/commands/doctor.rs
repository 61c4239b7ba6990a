//! `railyard doctor`.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use nix::unistd::geteuid;

use super::global::Global;
use super::part::Part;
use crate::doctor::{self, Coverage, Inputs, job, pod};
use crate::host::node;
use crate::report::ExitStatus;
use crate::report::finding::{Topic, conclude};
use crate::resources;

/// Say what keeps the cluster, a job, this node or one of its pods from working, and what to do about it
///
/// For a node or a pod, run it as root on the node, or in the node's agent. Without root it checks only the cluster.
/// For a job, run it anywhere, with the right to `kubectl exec` in the agents.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard doctor
  railyard doctor --only cluster     from anywhere: whether NADs, device config, PFs and Leases fit together
  railyard doctor --pf ens1f0,ens2f0 --config rails.nad.yaml
  railyard doctor job/llama          from anywhere: which of a job's pods differs from the others
  railyard doctor -l app=trainer
  railyard doctor default/worker-0
  kubectl -n railyard exec AGENT_POD -c agent -- railyard doctor default/worker-0")]
pub struct Command {
    /// The pod or the job to examine, in place of the node: NAMESPACE/POD, job/NAME or NAMESPACE/job/NAME
    #[arg(value_name = "POD|JOB", conflicts_with_all = ["pfs", "configs", "only"])]
    subject: Option<Subject>,
    /// Compare the pods that have these labels, in every namespace, as those of a job
    #[arg(short = 'l', long, value_name = "SELECTOR", conflicts_with_all = ["subject", "pfs", "configs", "only"])]
    selector: Option<String>,
    /// Check only this node, or only the cluster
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

#[derive(Clone, Debug)]
enum Subject {
    /// `job/NAME` is also a pod's name, if the cluster has a namespace `job`.
    Pod(pod::PodName),
    JobIn(pod::PodName),
}

impl FromStr for Subject {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once("/job/") {
            Some((namespace, name)) => Ok(Self::JobIn(format!("{namespace}/{name}").parse()?)),
            None => Ok(Self::Pod(text.parse()?)),
        }
    }
}

impl Command {
    /// The pods to compare, if the command line names a job.
    fn job(&self) -> Option<job::Selection> {
        let named = |namespace: Option<&String>, name: &String| job::Selection::Job {
            namespace: namespace.cloned(),
            name: name.clone(),
        };
        match &self.subject {
            Some(Subject::JobIn(job)) => Some(named(Some(&job.namespace), &job.name)),
            Some(Subject::Pod(pod)) if pod.namespace == "job" && !pod.is_on(&self.node) => {
                Some(named(None, &pod.name))
            }
            _ => self.selector.clone().map(job::Selection::Labels),
        }
    }

    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        if let Some(selection) = self.job() {
            return conclude(
                job::examine(&global.cluster.client().await?, &selection).await?,
                global.output,
            );
        }
        let names_a_part =
            self.subject.is_some() || !self.pfs.is_empty() || !self.configs.is_empty();
        let is_root = geteuid().is_root();
        let is_cluster_only = match self.only {
            Some(part) => part == Part::Cluster,
            None => !is_root && !names_a_part,
        };
        ensure!(
            is_root || is_cluster_only,
            "only root can read the plugins' files and enter a pod's namespace: use sudo"
        );
        let config = self.resources.config(&self.node);
        let inputs = &Inputs {
            cluster: &global.cluster,
            node: &self.node,
            resources: &self.resources,
            device_config: config.as_ref().ok().and_then(Option::as_ref),
            pfs: &self.pfs,
            network_files: &self.configs,
        };
        let mut findings = match &self.subject {
            Some(Subject::Pod(name) | Subject::JobIn(name)) => pod::examine(inputs, name).await?,
            None if is_cluster_only => doctor::examine_cluster(inputs).await?,
            None if self.only.is_some() => doctor::examine_node(inputs, Coverage::NodeOnly).await?,
            None => doctor::examine_node(inputs, Coverage::NodeAndCluster).await?,
        };
        if let Err(error) = config {
            findings.push(Topic::new("device config", "config").fault(error, "correct it"));
        }
        conclude(findings, global.output)
    }
}
