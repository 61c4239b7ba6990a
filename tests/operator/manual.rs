//! The manual's links lead somewhere, and the messages that it quotes are ones that the code has.

use std::fs;
use std::path::{Path, PathBuf};

use support::lab::repository;
use support::rig::files_under;

fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter)).collect()
    };
    fs::read_to_string(page).unwrap().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page() {
    let (docs, readme) = (files_under(&repository("docs")), fs::read_to_string(repository("README.md")).unwrap());
    let docs: Vec<PathBuf> = docs.into_iter().filter(|file| file.extension().unwrap() == "md").collect();
    for page in &docs {
        assert!(readme.contains(&format!("(docs/{})", page.file_name().unwrap().display())), "{page:?} is not listed");
    }
    for page in docs.into_iter().chain(["README.md", "CONTRIBUTING.md"].map(repository)) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_there = target.exists() && (heading.is_empty() || anchors(&target).iter().any(|it| it == heading));
            assert!(is_there, "{page:?} links to {link}");
        }
    }
}

#[test]
fn every_message_in_troubleshooting_is_in_the_code() {
    let folders = ["cni-sbr", "cni-sriov-rdma", "crates", "ipam-whereabouts-rs", "railyard"].map(repository);
    let sources =
        folders.iter().flat_map(|folder| files_under(folder)).filter(|file| file.extension() == Some("rs".as_ref()));
    let code: String = sources.map(|file| fs::read_to_string(file).unwrap()).collect();
    // A backslash continues a string on the next line.
    let code: String = code.split("\\\n").map(str::trim_start).collect();
    let page = fs::read_to_string(repository("docs/troubleshooting.md")).unwrap();
    let messages: Vec<&str> = page.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
    assert!(messages.len() > 20);
    assert_eq!(Vec::from_iter(messages.into_iter().filter(|message| !code.contains(message))), [""; 0]);
}
