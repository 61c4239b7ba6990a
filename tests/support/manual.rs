//! The manual's commands, for tests that run them as written.

use std::fs;

use crate::lab;

/// The `sh` blocks under a heading of a page, up to the next heading.
pub fn commands(page: &str, heading: &str) -> Vec<String> {
    let text = fs::read_to_string(lab::repository(page)).unwrap();
    let (_, section) = text
        .split_once(&format!("\n{heading}\n"))
        .unwrap_or_else(|| panic!("{page} lacks {heading}"));
    let section = section.split("\n##").next().unwrap();
    let blocks = section
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().trim().to_owned());
    blocks.collect()
}
