//! Watching all nodes' ports: giving each its peers, telling of the faulty ones, and having their devices withheld.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher::Config;

use super::context::Controller;
use crate::cluster::runner::Task;
use crate::cluster::watch::WatchCache;
use crate::fabric::diagnosis::{Diagnosis, WITHHELD, diagnose};
use crate::fabric::report::{self, Assignment, NodePort, NodeReport, Reports};
use crate::fabric::state::State;
use crate::fabric::{peers, withholding};
use crate::report::finding::Status;
use crate::report::samples::Sample;

/// The reports of one fault arrive over a few seconds, and until the last a dead leaf looks like a dead port.
const SETTLE_FOR: Duration = Duration::from_secs(4);
const CONCURRENT_WRITES: usize = 8;
/// A dead leaf is a fault of each of its ports. The metrics have them all.
const MAX_EVENTS_IN_A_RUN: usize = 16;

/// A port's ID, its faulty state, and whether the port is isolated.
type FaultKey = (String, State, bool);

struct Fault {
    since: Instant,
    /// Whether the last event said that the devices are withheld; none before the first.
    posted: Option<bool>,
}

pub struct FabricWatch {
    max_withheld: u8,
    reports: Reports,
    watched: WatchCache<ConfigMap, Arc<NodeReport>>,
    /// The reports of the last run, if that run left nothing to do.
    handled: Option<Vec<Arc<NodeReport>>>,
    faults: HashMap<FaultKey, Fault>,
}

impl FabricWatch {
    pub fn new(controller: &Controller, max_withheld: u8) -> Self {
        let (reports, all) = (
            Reports::new(&controller.lease_client.client),
            Config::default().labels(report::LABEL),
        );
        Self {
            watched: WatchCache::new(reports.0.clone(), all, |object| {
                NodeReport::from_object(object).map(Arc::new)
            }),
            max_withheld,
            reports,
            handled: None,
            faults: HashMap::new(),
        }
    }

    fn track(&mut self, diagnoses: &[Diagnosis]) {
        let mut earlier = std::mem::take(&mut self.faults);
        for diagnosis in diagnoses
            .iter()
            .filter(|diagnosis| diagnosis.state.status() == Status::Fault)
        {
            let fault = earlier.remove(&key(diagnosis)).unwrap_or(Fault {
                since: Instant::now(),
                posted: None,
            });
            self.faults.insert(key(diagnosis), fault);
        }
    }

    fn has_settled(&self, diagnosis: &Diagnosis) -> bool {
        self.faults
            .get(&key(diagnosis))
            .is_some_and(|fault| fault.since.elapsed() >= SETTLE_FOR)
    }

    /// One node's failure must not keep the others from being told.
    async fn write(&self, changes: Vec<(&str, Assignment)>) -> Result<()> {
        let mut writes = stream::iter(&changes)
            .map(|(node, assignment)| self.reports.write_assignment(node, assignment))
            .buffer_unordered(CONCURRENT_WRITES);
        let mut first_failure = Ok(());
        while let Some(written) = writes.next().await {
            first_failure = first_failure.and(written);
        }
        first_failure
    }

    /// Returns whether every fault has had its event.
    async fn post_events(
        &mut self,
        controller: &Controller,
        diagnoses: &[Diagnosis<'_, '_>],
        withheld: &[&Diagnosis<'_, '_>],
    ) -> Result<bool> {
        let withheld: HashSet<&String> = withheld
            .iter()
            .map(|diagnosis| &diagnosis.port.id)
            .collect();
        let is_untold = |diagnosis: &&Diagnosis| {
            let fault = self.faults.get(&key(diagnosis));
            fault.is_some_and(|fault| fault.posted != Some(withheld.contains(&diagnosis.port.id)))
        };
        let untold = Vec::from_iter(
            diagnoses
                .iter()
                .filter(|diagnosis| diagnosis.state.status() == Status::Fault)
                .filter(is_untold),
        );
        let due = Vec::from_iter(
            untold
                .iter()
                .filter(|diagnosis| self.has_settled(diagnosis))
                .take(MAX_EVENTS_IN_A_RUN),
        );
        for diagnosis in &due {
            let is_withheld = withheld.contains(&diagnosis.port.id);
            let (reason, outcome) = if is_withheld {
                ("RailWithheld", WITHHELD)
            } else {
                ("RailFault", "")
            };
            let note = format!(
                "{}{outcome}: {}",
                diagnosis.message,
                diagnosis.state.remedy()
            );
            controller
                .events()
                .warn_node(diagnosis.port.node(), reason, &note)
                .await?;
            log::warn!("{}", note.replace(char::is_control, " "));
            self.faults
                .entry(key(diagnosis))
                .and_modify(|fault| fault.posted = Some(is_withheld));
        }
        Ok(due.len() == untold.len())
    }
}

fn key(diagnosis: &Diagnosis) -> FaultKey {
    (
        diagnosis.port.id.clone(),
        diagnosis.state,
        diagnosis.is_isolated,
    )
}

fn sample(diagnosis: &Diagnosis) -> Sample<6> {
    let port = diagnosis.port.port;
    let (switch, switch_port) = port
        .switch
        .clone()
        .map(|switch| (switch.name, switch.port))
        .unwrap_or_default();
    let labels = [
        ("node", diagnosis.port.node().into()),
        ("rail", port.rail.clone()),
        ("switch", switch),
        ("port", switch_port),
        ("state", diagnosis.state.name().into()),
        ("status", diagnosis.state.status().name().into()),
    ];
    (labels, 1)
}

impl Task<Controller> for FabricWatch {
    const NAME: &str = "fabric";
    const MAX_PAUSE: Duration = Duration::from_secs(2);

    async fn run(&mut self, controller: &Controller) -> Result<()> {
        let reports = self
            .watched
            .read(|all| Vec::from_iter(all.cloned()))
            .await?;
        if self.handled.as_ref().is_some_and(|handled| {
            handled
                .iter()
                .map(Arc::as_ptr)
                .eq(reports.iter().map(Arc::as_ptr))
        }) {
            return Ok(());
        }
        self.handled = None;
        let ports = NodePort::all(reports.iter().map(AsRef::as_ref));
        let diagnoses = diagnose(&ports);
        self.track(&diagnoses);
        let mut withheld = withholding::choose(&diagnoses, self.max_withheld);
        withheld.retain(|diagnosis| diagnosis.is_withheld() || self.has_settled(diagnosis));
        controller
            .port_states
            .replace(diagnoses.iter().map(sample).collect());
        controller.withheld_ports.set(withheld.len().try_into()?);

        let mut assignments = peers::assign(&ports);
        for Diagnosis { port, message, .. } in &withheld {
            assignments
                .entry(port.node())
                .or_default()
                .withheld
                .insert(port.port.pf.clone(), message.clone());
        }
        let changes = reports.iter().filter_map(|report| {
            let wanted = assignments.remove(report.node.as_str()).unwrap_or_default();
            (wanted != report.assignment).then_some((report.node.as_str(), wanted))
        });
        let written = self.write(changes.collect()).await;
        let is_all_told = self.post_events(controller, &diagnoses, &withheld).await;
        if written.and(is_all_told)? {
            self.handled = Some(reports.clone());
        }
        Ok(())
    }
}
