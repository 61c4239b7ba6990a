//! Names that Kubernetes takes for a resource or a label. Such names are also safe as part of a file's name.

use std::fmt::{self, Display};

use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

const MAX_NAME: usize = 63;
/// Leaves space in the name of a device-info file, which also holds the resource's name and the device's.
const MAX_PREFIX: usize = 100;

fn is_word(text: &str, inner: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric();
    let has_plain_ends = text.starts_with(is_plain) && text.ends_with(is_plain);
    has_plain_ends
        && text
            .chars()
            .all(|letter| is_plain(letter) || inner.contains(letter))
}

/// What follows the slash; also a label's value.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        ensure!(
            is_word(&text, "-_.") && text.len() <= MAX_NAME,
            "write up to {MAX_NAME} letters and digits, with -, _ or . between them; a domain goes in resourcePrefix"
        );
        Ok(Self(text))
    }
}

impl Name {
    /// The valid name that is nearest to a link's or a ToR's, which must have a letter or a digit.
    pub fn nearest_to(text: &str) -> Option<Self> {
        let plain = |letter: char| {
            if letter.is_ascii_alphanumeric() || "-.".contains(letter) {
                letter
            } else {
                '_'
            }
        };
        let text: String = text.chars().map(plain).take(MAX_NAME).collect();
        text.trim_matches(['-', '_', '.'])
            .to_owned()
            .try_into()
            .ok()
    }
}

/// What comes before the slash.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ResourcePrefix(String);

impl TryFrom<String> for ResourcePrefix {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_domain =
            text.split('.').all(|part| is_word(part, "-")) && text == text.to_ascii_lowercase();
        ensure!(
            is_domain && text.len() <= MAX_PREFIX,
            "write a domain in lower case, of up to {MAX_PREFIX} characters, such as example.com"
        );
        let is_reserved = text.ends_with("kubernetes.io") || text.starts_with("requests.");
        ensure!(
            !is_reserved,
            "Kubernetes keeps that for itself, so use a domain of your own"
        );
        Ok(Self(text))
    }
}

impl ResourcePrefix {
    pub(super) fn from_static(known: &'static str) -> Self {
        Self(known.to_owned())
    }
}

/// What a pod asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ResourceName(String);

impl ResourceName {
    pub fn new(ResourcePrefix(prefix): &ResourcePrefix, Name(name): &Name) -> Self {
        Self(format!("{prefix}/{name}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn without_prefix(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }
}

impl Display for ResourceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
