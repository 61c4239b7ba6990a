//! Keeping the cluster's copy of the node's ports true, and learning their peers from it.

use std::future::pending;
use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher::Config;
use tokio::sync::watch::Receiver;

use crate::agent::context::Agent;
use crate::cluster::runner::Task;
use crate::cluster::watch::WatchCache;
use crate::fabric::report::{NodeReport, Port, Reports};

pub struct PortReport {
    reports: Reports,
    stored: WatchCache<ConfigMap, NodeReport>,
    /// The stored report at the last run.
    seen: Option<NodeReport>,
    ports: Receiver<Option<Vec<Port>>>,
}

impl PortReport {
    pub fn new(agent: &Agent) -> Self {
        let reports = Reports::new(&agent.client);
        let only_own = format!("metadata.name={}", NodeReport::name_for(&agent.node_name));
        let only_own = Config::default().fields(&only_own).any_semantic();
        Self {
            stored: WatchCache::new(reports.0.clone(), only_own, NodeReport::from_object),
            reports,
            seen: None,
            ports: agent.shared.ports.subscribe(),
        }
    }
}

impl Task<Agent> for PortReport {
    const NAME: &str = "port-report";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let shared = &agent.shared;
        // In an outage the probes go on with the last peers. An agent that may not read its report withholds nothing.
        let without_report = |_: &_| {
            shared
                .report
                .send_modify(|report| _ = report.get_or_insert_default())
        };
        self.seen = self
            .stored
            .read(|own| own.next().cloned())
            .await
            .inspect_err(without_report)?;
        let stored = Arc::new(self.seen.clone().unwrap_or_default());
        shared.report.send_replace(Some(Arc::clone(&stored)));
        let ports = self
            .ports
            .borrow_and_update()
            .clone()
            .filter(|ports| *ports != stored.ports);
        let uid = shared
            .own_node
            .borrow()
            .as_ref()
            .and_then(|node| node.uid.clone());
        match ports.zip(uid) {
            Some((ports, uid)) => {
                self.reports
                    .write_ports(&agent.node_name, &uid, &ports)
                    .await
            }
            None => Ok(()),
        }
    }

    async fn until_due(&mut self, _: &Agent) {
        tokio::select! {
            true = self.stored.until(|own| own.next() != self.seen.as_ref()) => {}
            Ok(()) = self.ports.changed() => {}
            else => pending().await,
        }
    }
}
