//! Collecting the findings of several networks, from files and NADs.

use std::path::PathBuf;

use anyhow::Result;

use super::addressing::IpamConfig;
use super::file::{self, Document};
use super::network::{self, CORRECT_CONFIG};
use super::node_file;
use crate::cluster::nad::Nad;
use crate::report::finding::{Finding, Status, Topic};

/// The result of checking some networks.
#[derive(Default)]
pub struct Review {
    pub findings: Vec<Finding>,
    /// The sections of Railyard's IPAM that are valid.
    pub ipams: Vec<IpamConfig>,
    /// Whether a `type` that is nearly one of Railyard's is a fault, as where a pod of that network does not start.
    pub is_strict: bool,
}

impl Review {
    pub fn from_files(files: &[PathBuf]) -> Result<Self> {
        let mut review = Self::default();
        for path in files {
            review.add_file(&path.to_string_lossy(), &file::read(path)?);
        }
        Ok(review)
    }

    pub fn keep_only_problems(&mut self) {
        self.findings
            .retain(|finding| matches!(finding.status, Status::Warning | Status::Fault));
    }

    fn add_file(&mut self, name: &str, bytes: &[u8]) {
        if let Some(findings) =
            file::lone_object(bytes).and_then(|object| node_file::check(name, &object))
        {
            return self.findings.extend(findings);
        }
        let topic = Topic::new(name, "syntax");
        match file::parse(bytes) {
            Ok(documents) if documents.is_empty() => self.findings.push(topic.fault(
                "it holds no network",
                "name a conflist, a single config or a NetworkAttachmentDefinition",
            )),
            Ok(documents) => {
                for document in documents {
                    match document {
                        Document::Nad(nad) => self.add_nad(&nad),
                        Document::Config(config) => {
                            let label = config["name"].as_str().unwrap_or("(no name)");
                            network::check(self, label, &config, None);
                        }
                    }
                }
            }
            Err(error) => self
                .findings
                .push(topic.fault(error, "correct it, and save it as plain UTF-8")),
        }
    }

    pub fn add_nad(&mut self, nad: &Nad) {
        let topic = Topic::new(nad.full_name(), "config");
        match nad.config() {
            Ok(Some(config)) => network::check(self, &nad.full_name(), &config, Some(nad)),
            Ok(None) => self.findings.push(topic.warning(
                "spec.config is empty, so Multus looks for a file of that network on each node",
                "add spec.config, or check that file",
            )),
            Err(error) => self.findings.push(topic.fault(error, CORRECT_CONFIG)),
        }
    }
}
