//! An InfiniBand GUID.

use std::fmt::{self, Display};
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use crate::Mac;
use crate::hex::{parse_hex_groups, write_hex_pairs};

/// Eight bytes, written as `02:40:00:ff:fe:00:00:01`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Guid(pub u64);

impl Guid {
    /// All ones, which takes a VF's GUID away on InfiniBand.
    pub const UNSET: Self = Self(u64::MAX);

    /// What mlx5 derives from an admin MAC.
    pub fn from_admin_mac(Mac([a, b, c, d, e, f]): Mac) -> Self {
        Self(u64::from_be_bytes([a, b, c, 0xff, 0xfe, d, e, f]))
    }

    /// Whether the GUID is a placeholder that identifies no device.
    pub fn is_blank(self) -> bool {
        [Self(0), Self::UNSET, Self::from_admin_mac(Mac::default())].contains(&self)
    }
}

impl FromStr for Guid {
    type Err = Error;

    /// Takes eight pairs, or the four groups of four that sysfs and `rdma` print.
    fn from_str(text: &str) -> Result<Self> {
        let number =
            parse_hex_groups(text, ':', 8, 2).or_else(|| parse_hex_groups(text, ':', 4, 4));
        number
            .map(Self)
            .context("write eight pairs of hex digits, such as 02:40:00:ff:fe:00:00:01")
    }
}

impl TryFrom<String> for Guid {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Guid> for String {
    fn from(guid: Guid) -> Self {
        guid.to_string()
    }
}

impl Display for Guid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_hex_pairs(formatter, &self.0.to_be_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_usual_spellings_give_the_same_guid() {
        for text in ["02:40:00:FF:fe:00:00:01", "0240:00ff:fe00:0001"] {
            assert_eq!(
                text.parse::<Guid>().unwrap().to_string(),
                "02:40:00:ff:fe:00:00:01"
            );
        }
        for text in [
            "",
            "02:40:00:00:00:01",
            "024000fffe000001",
            "+2:40:00:ff:fe:00:00:01",
        ] {
            assert!(text.parse::<Guid>().is_err(), "{text}");
        }
    }
}
