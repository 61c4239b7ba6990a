//! Addresses, ranges and offsets as configs spell them.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use ipnetwork::IpNetwork;
use model::schema::{ADDRESS, CIDR};
use model::subnet_of;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::set::{Span, above, below};

/// Reads an address. As in whereabouts, an IPv4 part with leading zeros is decimal.
pub fn parse_address(text: &str) -> Result<IpAddr> {
    let decimal = |part: &str| part.parse::<u8>().ok().filter(|_| !part.starts_with('+'));
    let parts: Option<Vec<u8>> = text.trim().split('.').map(decimal).collect();
    match parts.and_then(|parts| <[u8; 4]>::try_from(parts).ok()) {
        Some(octets) => Ok(octets.into()),
        None => model::text::parse_ip(text).map(|address| address.to_canonical()),
    }
}

/// Reads an address with its prefix length, and keeps the host bits.
pub fn parse_cidr(text: &str) -> Result<IpNetwork> {
    model::text::parse_cidr_with(text, |address| parse_address(address).ok())
}

impl FromStr for Span {
    type Err = Error;

    /// Reads an address, a CIDR, or `first-last`.
    fn from_str(text: &str) -> Result<Self> {
        let span = match text.split_once('-') {
            Some((first, last)) => parse_address(first)
                .ok()
                .zip(parse_address(last).ok())
                .and_then(|(first, last)| Self::new(first, last)),
            None if text.contains('/') => parse_cidr(text).ok().map(Self::from),
            None => parse_address(text).ok().map(Self::from),
        };
        span.context("write an address, a CIDR such as 192.168.8.0/27, or lowest-highest")
    }
}

macro_rules! string_types {
    ($($name:ident($type:ty) = $parse:expr, $pattern:expr;)*) => {$(
        #[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
        #[serde(try_from = "String")]
        #[schemars(with = "String", extend("pattern" = $pattern))]
        pub struct $name(pub $type);

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                $parse(&text).map(Self)
            }
        }
    )*};
}

string_types! {
    AddressText(IpAddr) = parse_address, ADDRESS;
    Cidr(IpNetwork) = parse_cidr, CIDR;
    Excluded(Span) = str::parse, "^[0-9a-fA-F:./ -]+$";
}

/// `range`: a subnet, or `first-last/prefix`.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", extend("pattern" = format!("^([0-9a-fA-F:. ]+-)?{}", &CIDR[1..])))]
pub struct RangeText {
    pub subnet: IpNetwork,
    pub bounds: Option<(IpAddr, IpAddr)>,
}

impl TryFrom<String> for RangeText {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let Some((first, last)) = text.split_once('-') else {
            return Ok(Self {
                subnet: subnet_of(parse_cidr(&text)?),
                bounds: None,
            });
        };
        let ends = parse_address(first).ok().zip(parse_cidr(last).ok());
        let (first, last) = ends
            .context("write a CIDR, or first-last/prefix, such as 192.168.8.33-192.168.8.254/24")?;
        ensure!(
            last.contains(first),
            "start at an address of {}",
            subnet_of(last)
        );
        Ok(Self {
            subnet: subnet_of(last),
            bounds: Some((first, last.ip())),
        })
    }
}

/// A place in a subnet: 0 is its first address, and -1 its last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "Value", extend("type" = ["integer", "string"]))]
pub struct Offset(i128);

impl Offset {
    /// The address at this offset, if the subnet is large enough.
    pub fn within(self, subnet: IpNetwork) -> Option<IpAddr> {
        let (whole, distance) = (Span::from(subnet), self.0.unsigned_abs());
        let address = if self.0 < 0 {
            below(whole.last(), distance - 1)
        } else {
            above(whole.first(), distance)
        };
        address.filter(|&address| whole.contains(address))
    }
}

impl Display for Offset {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl TryFrom<Value> for Offset {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let number = value.as_str().map_or_else(
            || value.as_number()?.as_i128(),
            |text| text.trim().parse().ok(),
        );
        number.map(Self).context(
            "write an offset in the subnet, such as 33, or -2 for its last address but one",
        )
    }
}

/// One offset, or `"first..last"`.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "Value", extend("type" = ["integer", "string"]))]
pub struct Offsets(pub Offset, pub Offset);

impl TryFrom<Value> for Offsets {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let (first, last) = match value.as_str().and_then(|text| text.split_once("..")) {
            Some((first, last)) => (first.into(), last.into()),
            None => (value.clone(), value),
        };
        let ends = Offset::try_from(first)
            .ok()
            .zip(Offset::try_from(last).ok());
        ends.map(|(first, last)| Self(first, last))
            .context("write an offset, such as 40, or several, as \"40..49\"")
    }
}

/// The gateway of a PF's subnet.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "Value", extend("type" = ["integer", "string"]))]
pub enum PfGateway {
    /// `"pf"`: the PF's own address.
    Pf,
    At(Offset),
}

impl TryFrom<Value> for PfGateway {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        if value
            .as_str()
            .is_some_and(|text| text.eq_ignore_ascii_case("pf"))
        {
            return Ok(Self::Pf);
        }
        value
            .try_into()
            .map(Self::At)
            .ok()
            .context("write an offset, such as 1 or -2, or \"pf\" for the PF's address")
    }
}
