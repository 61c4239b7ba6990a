//! What `railyard doctor` and `railyard check` found.

use std::process::Command;

use serde_json::Value;

use crate::operator::Run;

/// A report, each finding as `STATUS SUBJECT CHECK` and its text.
#[derive(Debug)]
pub struct Findings(Vec<(String, String)>);

impl Findings {
    /// Runs the command. Asserts that all but `ok` has a remedy, and that the exit status says whether there are faults.
    #[track_caller]
    pub fn from_command(command: &mut Command) -> Self {
        let run = Run::from_command(command.args(["-o", "json"]));
        let report: Value =
            serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("no report: {run:?}"));
        let findings = report["findings"].as_array().unwrap();
        let has_faults = findings.iter().any(|finding| finding["status"] == "fault");
        assert_eq!(run.status, if has_faults { 3 } else { 0 }, "{run:?}");
        let flatten = |finding: &Value| {
            let text = |key: &str| finding[key].as_str().unwrap_or_default();
            assert_eq!(
                text("status") == "ok",
                text("remedy").is_empty(),
                "{finding}"
            );
            (
                ["status", "subject", "check"].map(text).join(" "),
                ["message", "remedy"].map(text).join(" -> "),
            )
        };
        Self(findings.iter().map(flatten).collect())
    }

    /// Asserts a finding, such as `fault rail0 carrier`, with each part in its message or its remedy.
    #[track_caller]
    pub fn has(&self, heading: &str, parts: &[&str]) -> &Self {
        let is_it = |(own, text): &(String, String)| {
            own == heading && parts.iter().all(|part| text.contains(part))
        };
        assert!(
            self.0.iter().any(is_it),
            "no {heading:?} with {parts:?} in:\n{}",
            self.text()
        );
        self
    }

    /// Asserts that these are all the warnings and faults, in any order.
    #[track_caller]
    pub fn only(&self, headings: &[&str]) -> &Self {
        let is_trouble = |own: &&str| own.starts_with("warning ") || own.starts_with("fault ");
        let mut found: Vec<&str> = self
            .0
            .iter()
            .map(|(own, _)| own.as_str())
            .filter(is_trouble)
            .collect();
        let mut expected = headings.to_vec();
        found.sort_unstable();
        expected.sort_unstable();
        assert_eq!(found, expected, "in:\n{}", self.text());
        self
    }

    fn text(&self) -> String {
        self.0
            .iter()
            .map(|(heading, text)| format!("{heading}: {text}\n"))
            .collect()
    }
}
