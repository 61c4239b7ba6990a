//! The manual's links lead somewhere, and the messages that it quotes are ones that the executables have.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::lab::{executable, repository};
use support::rig::files_under;

pub fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-");
        words
            .chars()
            .filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter))
            .collect()
    };
    fs::read_to_string(page)
        .unwrap()
        .lines()
        .filter(|line| line.starts_with('#'))
        .map(anchor)
        .collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page() {
    let (docs, readme) = (
        files_under(&repository("docs")),
        fs::read_to_string(repository("README.md")).unwrap(),
    );
    let docs: Vec<PathBuf> = docs
        .into_iter()
        .filter(|file| file.extension().unwrap() == "md")
        .collect();
    for page in &docs {
        assert!(
            readme.contains(&format!("(docs/{})", page.file_name().unwrap().display())),
            "{page:?} is not listed"
        );
    }
    for page in docs
        .into_iter()
        .chain(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(repository))
    {
        let text = fs::read_to_string(&page).unwrap();
        let links = text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let is_there = target.exists()
                && (heading.is_empty() || anchors(&target).iter().any(|anchor| anchor == heading));
            assert!(is_there, "{page:?} links to {link}");
        }
    }
}

/// Comments and tests do not reach an executable, so a message that only they have is not found.
#[test]
fn every_message_in_troubleshooting_is_in_an_executable() {
    let executables = [
        "cni-sbr",
        "cni-sriov-rdma",
        "ipam-whereabouts-rs",
        "railyard",
    ]
    .map(executable);
    let is_shipped = |message: &str| {
        let mut grep = Command::new("grep");
        grep.env("LC_ALL", "C")
            .args(["--quiet", "--fixed-strings", "--", message])
            .args(&executables);
        grep.status().unwrap().success()
    };
    let page = fs::read_to_string(repository("docs/troubleshoot.md")).unwrap();
    let messages: Vec<&str> = page
        .lines()
        .filter_map(|row| row.strip_prefix("| `")?.split('`').next())
        .collect();
    assert!(messages.len() > 20);
    assert_eq!(
        Vec::from_iter(messages.into_iter().filter(|message| !is_shipped(message))),
        [""; 0]
    );
}
