//! `railyard uninstall`.

use std::fs;
use std::path::{Path, PathBuf};

use addresses::node::NodeState;
use addresses::protocol::Allocator;
use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use kube::ResourceExt;
use sandbox::{Liveness, Observer, record};
use tokio::signal::unix::{SignalKind, signal};
use vf::{AllocationCheckpoint, CDI_SPECS, ClaimStore};

use super::global::Global;
use super::install;
use crate::agent::device_plugin::node_files::{HOOK_EXECUTABLE, device_info_file};
use crate::agent::tasks::labels;
use crate::cluster::holders;
use crate::cluster::leases::{LeaseClient, deadline};
use crate::cluster::nad::dra::DRIVER;
use crate::fabric::report::Reports;
use crate::host::executables::{self, EXECUTABLES, UpstreamName};
use crate::host::files::{Content, FileAction, Step};
use crate::host::{attachments, node};
use crate::report::finding::some_of;
use crate::report::{ExitStatus, outcome};
use crate::sweep::{NodeSweep, SweepMode};

const LOCKS: &str = "/run/railyard";

/// Take the plugins, their credential, their state and the Node's labels off this node
///
/// It refuses while a pod is attached or the agent runs. It puts upstream's plugins back, gives back the addresses that
/// devices have kept, and leaves the other Leases.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard uninstall --dry-run
  railyard uninstall --no-cluster     on a machine with the file store")]
pub struct Command {
    /// Ask no API server, and leave the Node's labels
    #[arg(long)]
    no_cluster: bool,
    /// Show what would change
    #[arg(long)]
    dry_run: bool,
    /// Do nothing, until told to end. The chart's pods rest so once they have uninstalled
    #[arg(long, hide = true)]
    rest: bool,
    /// The directory that holds the kubelet's device-plugins
    #[arg(long, default_value = kubelet::DIRECTORY, value_name = "DIRECTORY")]
    kubelet_dir: PathBuf,
    #[command(flatten)]
    node: node::Options,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        if self.rest {
            signal(SignalKind::terminate())?.recv().await;
            return Ok(ExitStatus::Fine);
        }
        let _alone = self.ensure_is_idle()?;
        let (name, lease_client) = if self.no_cluster {
            (self.node.name_or_host()?, None)
        } else {
            (
                self.node.name()?,
                Some(LeaseClient::connect(&global.cluster).await?),
            )
        };
        if !self.dry_run {
            self.give_back(&name, lease_client.as_ref()).await?;
        }
        let steps = self.steps()?;
        if let Some(lease_client) = &lease_client
            && let Some(object) = holders::node(&lease_client.client, &name).await?
        {
            let removed = labels::changes(object.labels(), &Default::default());
            for label in removed.keys() {
                log::info!("the label {label} goes from node {name}");
            }
            if !self.dry_run {
                labels::apply(&lease_client.client, &name, removed).await?;
                Reports::new(&lease_client.client).delete(&name).await?;
            }
        }
        install::apply_and_print(&steps, self.dry_run, global.output)
    }

    /// Returns the lock on the data directory, which a running agent would hold.
    fn ensure_is_idle(&self) -> Result<Option<fs::File>> {
        let observer = Observer::new()?;
        let mut pods = Vec::new();
        for attachment in attachments::all(&self.node)? {
            if !matches!(observer.liveness(&attachment.sandbox), Liveness::Gone) {
                pods.push(
                    attachment
                        .pod
                        .map_or(attachment.owner.to_string(), |pod| pod.to_string()),
                );
            }
        }
        // Such a pod cannot end without the agent.
        let claims = ClaimStore::new(&self.node.data_dir).all()?;
        pods.extend(claims.iter().map(|claim| claim.pod.to_string()));
        pods.sort();
        pods.dedup();
        ensure!(
            pods.is_empty(),
            "pods are still attached on this node: delete {} first",
            some_of(pods)
        );
        let directory = fs::File::open(&self.node.data_dir).ok();
        ensure!(
            directory
                .as_ref()
                .is_none_or(|directory| directory.try_lock().is_ok()),
            "the agent runs on this node, and would put its files back: stop it, or set the chart's uninstall=true"
        );
        Ok(directory)
    }

    /// The journals and records of dead pods are all that remembers their VFs and addresses.
    async fn give_back(&self, name: &str, lease_client: Option<&LeaseClient>) -> Result<()> {
        let mut sweep = NodeSweep::new(name, &self.node, SweepMode::Apply);
        sweep.sweep_pods(lease_client).await?;
        // A pod from before a migration has a Lease and no record, as does a pod whose record is lost.
        let blocking = [
            outcome::Action::Failed,
            outcome::Action::Identified,
            outcome::Action::Recorded,
        ];
        if let Some(outcome) = sweep
            .outcomes
            .iter()
            .find(|outcome| blocking.contains(&outcome.action))
        {
            bail!(
                "this node still holds something for a pod ({outcome}): end or fix that, and run this again"
            );
        }
        for outcome in sweep.outcomes {
            log::info!("{outcome}");
        }
        match lease_client {
            Some(lease_client) => self.release_devices(name, lease_client).await,
            None => Ok(()),
        }
    }

    /// Without the node's records, nobody could free these addresses while its Node exists.
    async fn release_devices(&self, name: &str, lease_client: &LeaseClient) -> Result<()> {
        let records = self.node.ipam_records(name)?;
        for record in records.own_devices()? {
            let device = &record.holder.device;
            for reservation in &record.reservations {
                let address = reservation.address_key.address;
                let is_released = Allocator::new(&lease_client.store, &deadline(), &records)
                    .release_from_device(device, &reservation.address_key)
                    .await?;
                ensure!(
                    is_released,
                    "a pod uses {address} on device {device}: delete it first"
                );
                log::info!("gave back {address} of device {device}");
            }
        }
        Ok(())
    }

    /// The credential goes last, so that a run that is cut short can be repeated.
    fn steps(&self) -> Result<Vec<Step>> {
        let node::Options {
            bin_dir,
            config_dir,
            data_dir,
            ..
        } = &self.node;
        let mut steps =
            executables::restore_upstream_steps(UpstreamName::value_variants(), &self.node);
        let mut paths = Vec::from_iter(EXECUTABLES.iter().rev().map(|name| bin_dir.join(name)));
        for (resource, id) in
            AllocationCheckpoint::read(data_dir, &self.kubelet_dir).recorded_devices()
        {
            paths.push(device_info_file(&resource, &id));
        }
        paths.extend(own_files(Path::new(CDI_SPECS), "json")?);
        paths.extend(own_files(&self.kubelet_dir.join(kubelet::PLUGINS), "sock")?);
        paths.push(bin_dir.join(HOOK_EXECUTABLE));
        paths.push(kubelet::driver_socket(&self.kubelet_dir, DRIVER));
        // `dataDir` may be a directory that holds more than Railyard's.
        paths.extend(["ipam", "vf", "resources"].map(|directory| data_dir.join(directory)));
        paths.extend(["ipam", "vf"].map(|directory| Path::new(LOCKS).join(directory)));
        paths.extend([
            Path::new(cni::call_log::PATH).with_file_name(""),
            self.node.upstream_names_file(),
            config_dir.join("railyard.conf"),
            self.node.plugin_kubeconfig(),
            self.node.name_file(),
        ]);
        for path in paths {
            steps.push(Step::plan(path, Content::Nothing));
        }
        for directory in [data_dir, config_dir] {
            steps.push(Step::plan(directory.clone(), Content::NoEmptyDirectory));
        }
        steps.retain(|step| step.action != FileAction::Unchanged);
        Ok(steps)
    }
}

/// Railyard's files in a directory that other programs use too.
fn own_files(directory: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = record::list(directory, extension)?;
    paths.retain(|path| {
        path.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"railyard-"))
    });
    Ok(paths)
}
