//! `railyard prepare`.

mod mode;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use model::wait;
use nix::unistd::geteuid;
use serde::Serialize;
use topology::DeviceId;
use vf::{
    DeviceLock, GuidRepair, HostDevices, InfinibandGuids, JournalStore, UverbsNumber,
    is_userspace_driver,
};

use super::global::Global;
use crate::doctor::nics;
use crate::host::guids::{self, GuidHolder};
use crate::host::inventory::{self, Function, Nic, Pf};
use crate::host::vf_usage::{self, LinkUp};
use crate::host::{attachments, node};
use crate::report::ExitStatus;
use crate::report::output::table;

const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
/// The wait for a new VF's RDMA device, after the VF's link. Some drivers give VFs no RDMA device.
const RDMA_TIMEOUT: Duration = Duration::from_secs(3);

/// On a node: make its VFs, give each a node GUID of its own, and set the RDMA namespace mode
///
/// The command never touches a VF in use, and is safe to repeat. VFs and their GUIDs last until the next boot.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard prepare --pf ens1f0,ens2f0 --vfs 4 --exclusive now --dry-run
  railyard prepare                        only fix zero and shared GUIDs
  railyard prepare --exclusive next-boot")]
pub struct Command {
    /// The PFs, by link name or PCI address [default: all]
    #[arg(long = "pf", value_name = "NAMES", value_delimiter = ',')]
    pfs: Vec<String>,
    /// The number of VFs on each PF. Changing the number replaces all of a PF's VFs
    #[arg(long, value_name = "NUMBER", requires = "pfs")]
    vfs: Option<u32>,
    /// Give InfiniBand VFs GUIDs too. The subnet manager puts such a port only into a partition that takes all
    #[arg(long)]
    generate_guids: bool,
    /// When to switch to exclusive RDMA namespace mode
    #[arg(long, value_name = "WHEN", ignore_case = true)]
    exclusive: Option<When>,
    /// The directory for the RDMA core's module option
    #[arg(long, default_value = "/etc/modprobe.d", value_name = "DIRECTORY")]
    modprobe_dir: PathBuf,
    /// Show what would change
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    node: node::Options,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        ensure!(
            geteuid().is_root(),
            "only root can see which VFs are in use, and change them: use sudo"
        );
        let infiniband = if self.generate_guids {
            InfinibandGuids::Generate
        } else {
            InfinibandGuids::Keep
        };
        let journal_store = attachments::journal_store(&self.node);
        let preparer = Preparer {
            node: HostDevices::open()?,
            journal_store,
            infiniband,
            dry_run: self.dry_run,
        };
        let inventory = inventory::observe(&preparer.node)?;
        let selected = inventory.select(&self.pfs)?;
        let mut steps = Vec::new();
        if self.exclusive.is_some() {
            steps.push(mode::at_next_boot(&self.modprobe_dir, self.dry_run));
        }
        if self.exclusive == Some(When::Now) {
            steps.push(mode::now(self.dry_run));
        }
        for nic in &selected {
            steps.extend(preparer.prepare(nic, self.vfs).await?);
        }
        if let Some((problem, remedy)) = nics::uverbs_gap(&preparer.node.sysfs)? {
            steps.push(GoalReport::new(
                "node",
                "no gap among the uverbs files".into(),
                Err(anyhow!("{problem}: {remedy}")),
            ));
        }
        ensure!(
            !steps.is_empty(),
            "no PF has VFs: pass --pf and --vfs to make some"
        );
        global.output.print(&steps, |steps| {
            table(
                ["SUBJECT", "GOAL", "OUTCOME"],
                steps.iter().map(|step| step.row(self.dry_run)),
            )
        })?;
        let refused = steps
            .iter()
            .filter(|step| step.outcome == GoalOutcome::Refused);
        Ok(ExitStatus::from_fault_count(refused.count()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum When {
    /// Now and at every boot. The node must have no pods
    Now,
    /// From the next boot on
    NextBoot,
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum GoalOutcome {
    Changed,
    Unchanged,
    Refused,
}

/// One thing that was asked for, and what came of it.
#[derive(Serialize)]
struct GoalReport {
    subject: String,
    goal: String,
    outcome: GoalOutcome,
    /// Why the goal was refused or left undone, and what to do.
    reason: Option<String>,
}

impl GoalReport {
    fn new(subject: impl ToString, goal: String, outcome: Result<GoalOutcome>) -> Self {
        let reason = outcome.as_ref().err().map(|error| format!("{error:#}"));
        Self {
            subject: subject.to_string(),
            goal,
            outcome: outcome.unwrap_or(GoalOutcome::Refused),
            reason,
        }
    }

    /// A goal that is not `prepare`'s to reach.
    fn left_undone(subject: impl ToString, goal: String, reason: String) -> Self {
        Self {
            reason: Some(reason),
            ..Self::new(subject, goal, Ok(GoalOutcome::Unchanged))
        }
    }

    fn row(&self, dry_run: bool) -> [String; 3] {
        let outcome = match self.outcome {
            GoalOutcome::Changed if dry_run => "changed (dry run)",
            GoalOutcome::Changed => "changed",
            GoalOutcome::Unchanged => "unchanged",
            GoalOutcome::Refused => "refused",
        };
        let outcome = match &self.reason {
            Some(reason) => format!("{outcome}: {reason}"),
            None => outcome.into(),
        };
        [self.subject.clone(), self.goal.clone(), outcome]
    }
}

struct Preparer {
    node: HostDevices,
    journal_store: JournalStore,
    infiniband: InfinibandGuids,
    dry_run: bool,
}

impl Preparer {
    async fn prepare(&self, nic: &Nic<'_>, count: Option<u32>) -> Result<Vec<GoalReport>> {
        let mut steps = Vec::new();
        for Function { id, .. } in &nic.vfs {
            if vf::idle::unfinished_change(&self.journal_store, id)?.is_some() {
                let finished = if self.dry_run {
                    Ok(())
                } else {
                    vf::idle::finish_change(&self.node, &self.journal_store, id).await
                };
                let goal = "an interrupted rebind finished".into();
                steps.push(GoalReport::new(
                    id,
                    goal,
                    finished.map(|()| GoalOutcome::Changed),
                ));
            }
        }
        let mut are_new = false;
        if let Some(count) = count {
            let step = GoalReport::new(
                nic.pf.name(),
                format!("{count} VFs"),
                self.set_count(nic, count).await,
            );
            are_new = step.outcome == GoalOutcome::Changed;
            steps.push(step);
        }
        // The VFs that a dry run would make have no GUIDs to check.
        if !(are_new && self.dry_run) {
            let link_up = if are_new {
                LinkUp::MeansNothing
            } else {
                LinkUp::MeansInUse
            };
            let inventory = inventory::observe(&self.node)?;
            let Nic { pf, vfs } = inventory.nic(nic.pf.address)?;
            for vf in vfs {
                steps.push(self.give_guid(pf, vf, link_up).await?);
            }
        }
        Ok(steps)
    }

    async fn set_count(&self, Nic { pf, vfs }: &Nic<'_>, count: u32) -> Result<GoalOutcome> {
        ensure!(
            count <= pf.max_vfs,
            "it can have {} VFs: ask for fewer, or raise that in its firmware",
            pf.max_vfs
        );
        if usize::try_from(count)? == vfs.len() {
            return Ok(GoalOutcome::Unchanged);
        }
        let mut locks = Vec::new();
        for vf in vfs {
            locks.push(
                self.lock_idle(&vf.id, LinkUp::MeansInUse)
                    .await
                    .context("a new number would replace all of its VFs")?,
            );
        }
        if !self.dry_run {
            let _numbers = vf::lock_uverbs_numbers().await?;
            log::info!("making {count} VFs on {}", pf.name());
            if let Err(error) = self.node.sysfs.recreate_vfs(pf.address, count) {
                match &pf.link {
                    Some(link) if !link.is_up => bail!(
                        "{error:#}, and some drivers make none while the PF is down: run \
                         `ip link set {} up` first",
                        link.name
                    ),
                    _ => bail!("{error:#}: see the kernel's log"),
                }
            }
            let all = |holds: fn(&Function) -> bool| {
                let inventory = inventory::observe(&self.node)?;
                let is_ready = |vf: &&Function| {
                    vf.driver.is_none() || is_userspace_driver(vf.driver.as_deref()) || holds(vf)
                };
                Ok(inventory
                    .nic(pf.address)?
                    .vfs
                    .iter()
                    .all(is_ready)
                    .then_some(()))
            };
            let have_links = wait::until(PROBE_TIMEOUT, || all(|vf| vf.link.is_some())).await?;
            have_links.context("their links are missing: see the kernel's log")?;
            if pf.has_rdma {
                wait::until(RDMA_TIMEOUT, || all(|vf| vf.rdma_name.is_some())).await?;
            }
        }
        Ok(GoalOutcome::Changed)
    }

    async fn give_guid(&self, pf: &Pf, vf: &Function, link_up: LinkUp) -> Result<GoalReport> {
        let id = &vf.id;
        let goal = "a node GUID of its own".to_owned();
        if !self.node.sysfs.has_rdma(id) {
            let lacking = if vf.driver.is_none() {
                "driver"
            } else {
                "RDMA device"
            };
            return Ok(GoalReport::left_undone(
                id,
                goal,
                format!("it has no {lacking}"),
            ));
        }
        let Some(problem) = guids::problem(vf, &GuidHolder::all(&self.node, &self.journal_store)?)
        else {
            return Ok(GoalReport::new(id, goal, Ok(GoalOutcome::Unchanged)));
        };
        let Some(link) = &pf.link else {
            let error = anyhow!("its PF has no link: bind that to its network driver");
            return Ok(GoalReport::new(id, goal, Err(error)));
        };
        let Some(repair) = GuidRepair::for_pf(link, pf.address, self.infiniband) else {
            return Ok(GoalReport::left_undone(
                id,
                goal,
                format!("{problem}: {}", nics::infiniband_guid_remedy(&link.name)),
            ));
        };
        let repaired = async {
            let lock = self.lock_idle(id, link_up).await.context(problem.clone())?;
            if !self.dry_run {
                log::info!("rebinding {id}, since {problem}");
                vf::idle::repair_guid(
                    &self.node,
                    &self.journal_store,
                    &lock,
                    repair,
                    UverbsNumber::Keep,
                )
                .await?;
            }
            Ok(GoalOutcome::Changed)
        };
        Ok(GoalReport::new(id, goal, repaired.await))
    }

    /// Keeps every ADD away from a VF, and then proves the VF idle.
    async fn lock_idle(&self, id: &DeviceId, link_up: LinkUp) -> Result<DeviceLock> {
        let lock = DeviceLock::acquire(id).await?;
        vf_usage::ensure_idle(&self.node, &self.journal_store, id, link_up)?;
        Ok(lock)
    }
}
