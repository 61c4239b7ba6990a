//! Trying on one idle VF what Railyard expects of a NIC's driver.

mod behaviours;
mod card;
mod probes;
mod scratch;
mod subject;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use netlink::Guid;

use serde::Serialize;
use tokio::signal::unix::{Signal, SignalKind, signal};
use vf::HostDevices;

use crate::host::{inventory, node};

use crate::host::device_holders::{self, Holders};
use behaviours::Behaviour;
pub use card::Card;
use subject::Subject;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    /// The driver refused it, and Railyard said so and undid the rest.
    Unsupported,
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub behaviour: &'static str,
    pub outcome: Outcome,
    pub detail: String,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub card: Card,
    pub failed: usize,
    pub behaviours: Vec<Row>,
    #[serde(skip)]
    pub is_interrupted: bool,
}

/// The signals that would otherwise end the process with the VF in the scratch namespace.
struct Interrupts(Vec<Signal>);

impl Interrupts {
    fn catch() -> Result<Self> {
        let kinds = [
            SignalKind::interrupt(),
            SignalKind::terminate(),
            SignalKind::hangup(),
        ];
        Ok(Self(
            kinds.into_iter().map(signal).collect::<Result<_, _>>()?,
        ))
    }

    async fn has_come(&mut self) -> bool {
        // The runtime learns of a signal only when it gets a turn.
        tokio::task::yield_now().await;
        self.0
            .iter_mut()
            .any(|signal| signal.recv().now_or_never().is_some())
    }
}

/// Which VF to test, and with what.
pub struct Request {
    /// The PF, by link name or PCI address.
    pub pf: String,
    /// The VF's number; none for the last VF that is idle.
    pub vf: Option<u32>,
    /// The GUID to use on InfiniBand; none for a generated one.
    pub guid: Option<Guid>,
    pub kubelet_dir: PathBuf,
}

/// Tries every behaviour on one VF, and puts the VF back as it was, after a signal too.
pub async fn run(options: &node::Options, request: Request) -> Result<Report> {
    let (node, mut interrupts) = (HostDevices::open()?, Interrupts::catch()?);
    let inventory = inventory::observe(&node)?;
    let nic = inventory.select(&[request.pf])?.remove(0);
    let holders = holders(&request.kubelet_dir).await?;
    let vf = subject::choose(&node, options, &nic, request.vf, &holders).await?;
    let mut subject = Subject::observe(node, options, vf, request.guid).await?;
    let card = Card::new(&subject, nic.pf)?;

    let (mut rows, mut is_interrupted) = (Vec::new(), false);
    for behaviour in Behaviour::ALL {
        is_interrupted = is_interrupted || interrupts.has_come().await;
        rows.push(if is_interrupted {
            Row {
                behaviour: behaviour.name(),
                outcome: Outcome::Skipped,
                detail: "interrupted".into(),
            }
        } else {
            behaviour.run(&mut subject).await
        });
    }
    let put_back = subject.put_back().await.map(|()| String::new());
    rows.push(Row::from_result("the VF is as it was", put_back));
    Ok(Report {
        card,
        failed: rows
            .iter()
            .filter(|row| row.outcome == Outcome::Failed)
            .count(),
        behaviours: rows,
        is_interrupted,
    })
}

async fn holders(kubelet_dir: &Path) -> Result<Holders> {
    if !kubelet_dir.join(kubelet::POD_RESOURCES).exists() {
        log::warn!(
            "no kubelet runs in {}: if this node has one, pass --kubelet-dir",
            kubelet_dir.display()
        );
        return Ok(Holders::new());
    }
    let asked = device_holders::ask_kubelet(kubelet_dir).await;
    asked.context(
        "cannot ask the kubelet which VFs it has given to pods: start it, or remove its socket",
    )
}

impl Row {
    fn from_result(behaviour: &'static str, outcome: Result<String>) -> Self {
        match outcome {
            Ok(detail) => Self {
                behaviour,
                outcome: Outcome::Passed,
                detail,
            },
            Err(error) => Self {
                behaviour,
                outcome: Outcome::Failed,
                detail: format!("{error:#}"),
            },
        }
    }
}
