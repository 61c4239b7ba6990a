//! A 16-bit ID, as sysfs and the device config write it.

use anyhow::{Context, Error, Result};
use serde::Deserialize;

/// A vendor's or a device's number, or a partition key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct PciId(u16);

impl TryFrom<String> for PciId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let digits = text.trim().to_ascii_lowercase();
        let number = u16::from_str_radix(digits.trim_start_matches("0x"), 16);
        number
            .ok()
            .map(Self)
            .context("write up to four hex digits, such as \"15b3\"")
    }
}
