//! Addresses and numbers as configs spell them, with errors that give the remedy.
//!
//! The functions that take a deserializer are for `#[serde(deserialize_with = "...")]`.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Reads a whole number, for a key whose advice must give its own `span` and not that of its type.
pub fn parse_number(value: &Value, span: RangeInclusive<u32>) -> Result<u32> {
    let quotes = if value.is_string() {
        ", without quotes"
    } else {
        ""
    };
    // An f64 prints without a fraction exactly when it has none.
    let number = value
        .as_f64()
        .and_then(|number| number.to_string().parse().ok());
    let remedy = || {
        format!(
            "write a whole number from {} to {}{quotes}",
            span.start(),
            span.end()
        )
    };
    number
        .filter(|number| span.contains(number))
        .with_context(remedy)
}

/// Reads an IPv4 or IPv6 address.
pub fn parse_ip(text: &str) -> Result<IpAddr> {
    text.trim()
        .parse()
        .ok()
        .context("write an IP address, such as 192.168.8.30 or fd00:8::1")
}

/// Reads an address with its prefix length, and keeps the host bits.
pub fn parse_cidr(text: &str) -> Result<IpNetwork> {
    parse_cidr_with(text, |address| address.parse().ok())
}

/// [`parse_cidr`], for another spelling of the address.
pub fn parse_cidr_with(
    text: &str,
    parse_address: impl Fn(&str) -> Option<IpAddr>,
) -> Result<IpNetwork> {
    let parse = || {
        let (address, prefix) = text.trim().split_once('/')?;
        IpNetwork::new(parse_address(address)?, prefix.parse().ok()?).ok()
    };
    parse().context("write an address and a prefix length, such as 192.168.8.0/24 or fd00:8::/64")
}

/// Decodes an address with its prefix length.
pub fn cidr<'de, D: Deserializer<'de>>(deserializer: D) -> Result<IpNetwork, D::Error> {
    parse_cidr(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

/// Decodes an address that may be absent; the field needs `#[serde(default)]` too.
pub fn optional_ip<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<IpAddr>, D::Error> {
    Option::<String>::deserialize(deserializer)?
        .map(|text| parse_ip(&text).map_err(D::Error::custom))
        .transpose()
}
