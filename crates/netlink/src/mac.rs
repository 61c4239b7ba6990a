//! An Ethernet address.

use std::fmt::{self, Display};
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use crate::hex::{parse_hex_groups, write_hex_pairs};

/// Six bytes, written as `02:40:00:00:00:01`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Whether a link may have this address: neither zero nor multicast.
    pub fn is_assignable(self) -> bool {
        self != Self::default() && self.0[0] & 1 == 0
    }
}

impl FromStr for Mac {
    type Err = Error;

    /// Takes the three spellings that Go does: with colons, with hyphens, and `0240.0000.0001`.
    fn from_str(text: &str) -> Result<Self> {
        let number = parse_hex_groups(text, ':', 6, 2)
            .or_else(|| parse_hex_groups(text, '-', 6, 2))
            .or_else(|| parse_hex_groups(text, '.', 3, 4))
            .context("write six pairs of hex digits, such as 02:40:00:00:00:01")?;
        let [_, _, bytes @ ..] = number.to_be_bytes();
        Ok(Self(bytes))
    }
}

impl TryFrom<String> for Mac {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

impl Display for Mac {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_hex_pairs(formatter, &self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_gives_the_same_address() {
        for text in ["02:40:00:0a:00:01", "02-40-00-0A-00-01", "0240.000a.0001"] {
            assert_eq!(
                text.parse::<Mac>().unwrap().to_string(),
                "02:40:00:0a:00:01"
            );
        }
        for text in [
            "",
            "02:40:00:0a:00",
            "02:40:00:0a:00:01:02",
            "+2:40:00:0a:00:01",
            "2:40:0:a:0:1",
        ] {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }
}
