//! `railyard selftest`.

mod behaviours;
mod card;
mod probes;
mod scratch;
mod subject;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use futures_util::FutureExt;
use netlink::Guid;
use nix::unistd::geteuid;
use serde::Serialize;
use tokio::signal::unix::{Signal, SignalKind, signal};
use vf::HostDevices;

use crate::commands::global::Global;
use crate::host::nics::Pf;
use crate::host::node;
use crate::report::ExitStatus;
use crate::report::output::table;
use crate::resources;
use crate::resources::offer::Holders;
use behaviours::Behaviour;
use card::Card;
use subject::Subject;

/// On a node: try on one idle VF what Railyard expects of a NIC's driver, and print a report for a bug report
///
/// It attaches the VF to a scratch namespace once for each behaviour, and leaves it as it was, after Ctrl-C too. It
/// changes no setting of the PF itself, and touches no VF in use. It exits with 3 if a behaviour fails.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard selftest --pf ens1f0
  railyard selftest --pf ibp59s0 --vf 3 --guid 02:40:00:ff:fe:00:00:01 -o json")]
pub struct Command {
    /// The PF, by link name or PCI address
    #[arg(long, value_name = "NAME")]
    pf: String,
    /// The VF's number on it [default: the last one that is idle]
    #[arg(long, value_name = "NUMBER")]
    vf: Option<u32>,
    /// On InfiniBand, an unused GUID that is in an IPoIB partition [default: a generated one]
    #[arg(long)]
    guid: Option<Guid>,
    /// The folder of the kubelet, which is asked whether a pod has been given the VF
    #[arg(long, default_value = kubelet::FOLDER, value_name = "FOLDER")]
    kubelet_dir: PathBuf,
    #[command(flatten)]
    node: node::Options,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed,
    Failed,
    /// The driver refused it, and Railyard said so and undid the rest.
    Unsupported,
    Skipped,
}

#[derive(Debug, Serialize)]
struct Row {
    behaviour: &'static str,
    outcome: Outcome,
    detail: String,
}

#[derive(Debug, Serialize)]
struct Report {
    card: Card,
    failed: usize,
    behaviours: Vec<Row>,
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

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        ensure!(geteuid().is_root(), "only root can move a VF: use sudo");
        let (node, mut interrupts) = (HostDevices::open()?, Interrupts::catch()?);
        let pf = Pf::select(&node, &[self.pf])?.remove(0);
        let holders = holders(&self.kubelet_dir).await?;
        let vf = subject::choose(&node, &self.node, &pf, self.vf, &holders).await?;
        let mut subject = Subject::observe(node, &self.node, vf, self.guid).await?;
        let card = Card::new(&subject, &pf)?;

        let (mut rows, mut is_interrupted) = (Vec::new(), false);
        for behaviour in Behaviour::ALL {
            is_interrupted = is_interrupted || interrupts.has_come().await;
            rows.push(match is_interrupted {
                true => Row {
                    behaviour: behaviour.name(),
                    outcome: Outcome::Skipped,
                    detail: "interrupted".into(),
                },
                false => behaviour.run(&mut subject).await,
            });
        }
        rows.push(Row::from_result(
            "the VF is as it was",
            subject.put_back().await.map(|()| String::new()),
        ));

        let failed = rows
            .iter()
            .filter(|row| row.outcome == Outcome::Failed)
            .count();
        global.output.print(
            &Report {
                card,
                failed,
                behaviours: rows,
            },
            Report::as_text,
        )?;
        if is_interrupted {
            bail!("interrupted");
        }
        Ok(if failed == 0 {
            ExitStatus::Fine
        } else {
            ExitStatus::Faults
        })
    }
}

async fn holders(kubelet_dir: &Path) -> Result<Holders> {
    if !kubelet_dir.join(kubelet::POD_RESOURCES).exists() {
        log::warn!(
            "no kubelet runs in {}: if this node has one, pass --kubelet-dir",
            kubelet_dir.display()
        );
        return Ok(Holders::new());
    }
    let asked = resources::holders(kubelet_dir).await;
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

impl Report {
    fn as_text(&self) -> String {
        let cells = |row: &Row| {
            let outcome = match row.outcome {
                Outcome::Passed => "passed",
                Outcome::Failed => "FAILED",
                Outcome::Unsupported => "unsupported",
                Outcome::Skipped => "skipped",
            };
            [row.behaviour.into(), outcome.into(), row.detail.clone()]
        };
        let behaviours = table(
            ["BEHAVIOUR", "OUTCOME", "DETAIL"],
            self.behaviours.iter().map(cells),
        );
        format!(
            "{}\n\n{behaviours}\n\nFailed: {}.",
            self.card.as_text(),
            self.failed
        )
    }
}
