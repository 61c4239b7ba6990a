//! `railyard selftest`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use netlink::Guid;
use nix::unistd::geteuid;

use super::global::Global;
use crate::host::node;
use crate::report::ExitStatus;
use crate::report::output::table;
use crate::selftest::{self, BehaviourResult, Hardware, TestOutcome, TestReport, TestRequest};

/// On a node: try on one idle VF what Railyard expects of a NIC's driver, and print a report for a bug report
///
/// The command attaches the VF to a scratch namespace once for each behaviour, and leaves the VF as it was, after
/// Ctrl-C too. No setting of the PF itself changes, and no VF in use is touched. Exits with 3 if a behaviour fails.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard selftest --pf ens1f0
  railyard selftest --pf ibp59s0 --vf 3 --guid 02:40:00:ff:fe:00:00:01 -o json")]
pub struct Command {
    /// The PF, by link name or PCI address
    #[arg(long, value_name = "NAME")]
    pf: String,
    /// The VF's number on the PF [default: the last one that is idle]
    #[arg(long, value_name = "NUMBER")]
    vf: Option<u32>,
    /// On InfiniBand, an unused GUID that is in an IPoIB partition [default: a generated one]
    #[arg(long)]
    guid: Option<Guid>,
    /// The directory of the kubelet, which is asked whether a pod has been given the VF
    #[arg(long, default_value = kubelet::DIRECTORY, value_name = "DIRECTORY")]
    kubelet_dir: PathBuf,
    #[command(flatten)]
    node: node::Options,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<ExitStatus> {
        ensure!(geteuid().is_root(), "only root can move a VF: use sudo");
        let request = TestRequest {
            pf: self.pf,
            vf: self.vf,
            guid: self.guid,
            kubelet_dir: self.kubelet_dir,
        };
        let report = selftest::run(&self.node, request).await?;
        global.output.print(&report, as_text)?;
        ensure!(!report.is_interrupted, "interrupted");
        Ok(if report.failed == 0 {
            ExitStatus::Fine
        } else {
            ExitStatus::Faults
        })
    }
}

fn as_text(report: &TestReport) -> String {
    let cells = |row: &BehaviourResult| {
        let outcome = match row.outcome {
            TestOutcome::Passed => "passed",
            TestOutcome::Failed => "FAILED",
            TestOutcome::Unsupported => "unsupported",
            TestOutcome::Skipped => "skipped",
        };
        [row.behaviour.into(), outcome.into(), row.detail.clone()]
    };
    let behaviours = table(
        ["BEHAVIOUR", "OUTCOME", "DETAIL"],
        report.behaviours.iter().map(cells),
    );
    format!(
        "{}\n\n{behaviours}\n\nFailed: {}.",
        hardware_as_text(&report.hardware),
        report.failed
    )
}

fn hardware_as_text(hardware: &Hardware) -> String {
    let known = |value: Option<&str>| value.unwrap_or("unknown").to_owned();
    let version = hardware
        .driver_version
        .as_ref()
        .map(|version| format!(" {version}"))
        .unwrap_or_default();
    let rows = [
        ("Kernel", hardware.kernel.clone()),
        (
            "PF",
            format!("{}, {}, {}", hardware.pf, hardware.pci_id, hardware.mode),
        ),
        ("Driver", known(hardware.driver.as_deref()) + &version),
        ("Firmware", known(hardware.firmware.as_deref())),
        (
            "VF",
            format!(
                "{}, on {}",
                hardware.vf,
                known(hardware.vf_driver.as_deref())
            ),
        ),
        ("RDMA mode", known(hardware.rdma_mode)),
    ];
    table(
        ["Railyard", hardware.railyard],
        rows.map(|(name, value)| [name.to_owned(), value]),
    )
}
