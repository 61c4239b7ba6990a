//! Findings, and how they are printed. A warning or a fault cannot be made without its remedy.

use std::fmt::Display;

pub use addresses::some_of;
use anyhow::Result;
use serde::Serialize;

use super::ExitStatus;
use super::output::{Output, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Neither right nor wrong: something to know, or something that was not checked.
    Note,
    /// Some jobs suffer, or will.
    Warning,
    /// Pods cannot start, or their RDMA cannot work.
    Fault,
}

impl Status {
    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Fault => "fault",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub status: Status,
    pub subject: String,
    pub check: &'static str,
    pub message: String,
    pub remedy: Option<String>,
}

/// One check of one thing, such as the carrier of `rail0`.
pub struct Topic {
    subject: String,
    check: &'static str,
}

impl Topic {
    pub fn new(subject: impl Display, check: &'static str) -> Self {
        Self {
            subject: subject.to_string(),
            check,
        }
    }

    pub fn ok(&self, message: impl Display) -> Finding {
        Finding {
            status: Status::Ok,
            subject: self.subject.clone(),
            check: self.check,
            message: format!("{message:#}"),
            remedy: None,
        }
    }

    pub fn note(&self, message: impl Display, remedy: impl Display) -> Finding {
        self.finding(Status::Note, message, remedy)
    }

    pub fn warning(&self, message: impl Display, remedy: impl Display) -> Finding {
        self.finding(Status::Warning, message, remedy)
    }

    pub fn fault(&self, message: impl Display, remedy: impl Display) -> Finding {
        self.finding(Status::Fault, message, remedy)
    }

    pub fn finding(&self, status: Status, message: impl Display, remedy: impl Display) -> Finding {
        Finding {
            status,
            remedy: Some(remedy.to_string()),
            ..self.ok(message)
        }
    }
}

#[derive(Serialize)]
pub struct FindingsReport {
    faults: usize,
    warnings: usize,
    findings: Vec<Finding>,
}

impl FindingsReport {
    pub fn new(findings: Vec<Finding>) -> Self {
        let count = |status| {
            findings
                .iter()
                .filter(|finding| finding.status == status)
                .count()
        };
        Self {
            faults: count(Status::Fault),
            warnings: count(Status::Warning),
            findings,
        }
    }

    pub fn as_text(&self) -> String {
        let summary = format!("Faults: {}. Warnings: {}.", self.faults, self.warnings);
        if self.findings.is_empty() {
            return summary;
        }
        let headers = ["STATUS", "SUBJECT", "CHECK", "FINDING"];
        format!(
            "{}\n\n{summary}",
            table(headers, self.findings.iter().flat_map(rows))
        )
    }

    /// Only a fault changes the exit status.
    pub fn exit_status(&self) -> ExitStatus {
        ExitStatus::from_fault_count(self.faults)
    }
}

/// Prints the findings.
pub fn conclude(findings: Vec<Finding>, output: Output) -> Result<ExitStatus> {
    let report = FindingsReport::new(findings);
    output.print(&report, FindingsReport::as_text)?;
    Ok(report.exit_status())
}

fn rows(finding: &Finding) -> Vec<[String; 4]> {
    let status = match finding.status {
        Status::Ok | Status::Note => finding.status.name().into(),
        Status::Warning | Status::Fault => finding.status.name().to_uppercase(),
    };
    let mut rows = vec![
        [
            status.as_str(),
            &finding.subject,
            finding.check,
            &finding.message,
        ]
        .map(str::to_owned),
    ];
    if let Some(remedy) = &finding.remedy {
        rows.push(["", "", "", &format!("-> {remedy}")].map(str::to_owned));
    }
    rows
}

/// The items with commas between them.
pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() {
        "none".into()
    } else {
        items.join(", ")
    }
}
